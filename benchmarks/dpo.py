"""Times an epoch of DPO against TRL's, on a file of preference pairs such as Anthropic's HH.

Both sides get the same model, token ids and batch size. A time covers the reference's pass and the epoch, and leaves
out loading and tokenising. Without --model, the model is a small random Llama with a tokenizer fitted to the file.
"""

import argparse
import tempfile
import time
from typing import Any

import torch
import transformers as tf
from datasets import Dataset
from tokenizers import ByteLevelBPETokenizer
from trl import DPOConfig, DPOTrainer

from textenv.data import Pair, load_pairs
from textenv.supervised import DPO

BATCH_SIZE = 8
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
# Settings that may make TRL faster on a CPU. A case joins them with "+".
TRL_SETTINGS: dict[str, dict[str, Any]] = {
    "fp32": {},
    "bf16": {"bf16": True},
    "grouped": {"train_sampling_strategy": "group_by_length", "remove_unused_columns": False},
    "precomputed": {"precompute_ref_log_probs": True},
    "micro": {"per_device_train_batch_size": 2, "gradient_accumulation_steps": BATCH_SIZE // 2},
}
TRL_CASES = ["fp32", "precomputed", "micro", "grouped", "bf16", "bf16+grouped", "bf16+grouped+precomputed"]


class PretokenizedTrainer(DPOTrainer):
    def _prepare_dataset(self, dataset: Dataset, *_: Any) -> Dataset:
        return dataset


def write_small_model(pairs: list[Pair], folder: str) -> None:
    """Its head is a quarter of its arithmetic, about as in SmolLM2-135M."""
    core = ByteLevelBPETokenizer()
    texts = [text for pair in pairs for text in (pair.chosen, pair.rejected)]
    core.train_from_iterator(texts, vocab_size=1024, special_tokens=["<end>"], show_progress=False)
    tf.PreTrainedTokenizerFast(
        tokenizer_object=core._tokenizer, eos_token="<end>", pad_token="<end>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = tf.LlamaConfig.from_dict(sizes | {"vocab_size": 1024, "bos_token_id": None, "eos_token_id": 0})
    torch.manual_seed(0)
    tf.LlamaForCausalLM(config).save_pretrained(folder)


def rows_for_trl(ours: DPO) -> Dataset:
    rows = []
    for [chosen], [rejected], _ in ours.examples:
        assert chosen.prompt == rejected.prompt
        ids = {
            "prompt_ids": chosen.prompt,
            "chosen_ids": chosen.completion,
            "rejected_ids": rejected.completion,
        }
        rows.append(ids | {"length": max(len(chosen.ids), len(rejected.ids))})
    # Sorted, so that a precomputed reference has no padding either. The trainer shuffles.
    return Dataset.from_list(sorted(rows, key=lambda row: row["length"]))


def time_trl(model: str, rows: Dataset, case: str, folder: str) -> float:
    settings = {"bf16": False, "per_device_train_batch_size": BATCH_SIZE}
    for name in case.split("+"):
        settings |= TRL_SETTINGS[name]
    config = DPOConfig(
        folder,
        use_cpu=True,
        activation_checkpointing=False,
        num_train_epochs=1,
        max_length=None,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        **settings,
    )
    policy, reference = (tf.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32) for _ in "12")
    tokenizer = tf.AutoTokenizer.from_pretrained(model)
    start = time.perf_counter()
    trainer = PretokenizedTrainer(policy, reference, config, train_dataset=rows, processing_class=tokenizer)
    if not config.precompute_ref_log_probs:  # Otherwise the constructor has run the reference.
        start = time.perf_counter()
    trainer.remove_callback(tf.PrinterCallback)
    trainer.train()
    return time.perf_counter() - start


def main(folder: str) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--model", help="a chat model's name or folder")
    parser.add_argument("--pairs", type=int, help="use only the first so many")
    parser.add_argument("--max_tokens", type=int, default=256)
    parser.add_argument("--ours", nargs="*", default=["fp32", "bf16"], help="precisions")
    parser.add_argument("--trl", nargs="*", default=TRL_CASES)
    arguments = parser.parse_args()
    tf.logging.disable_progress_bar()
    pairs = load_pairs(arguments.file).items
    model = arguments.model or folder
    if not arguments.model:
        write_small_model(pairs, folder)
    options = {"max_tokens": arguments.max_tokens, "batch_size": BATCH_SIZE, "test_share": 0, "device": "cpu"}
    print(f"{torch.get_num_threads()} threads")
    for precision in arguments.ours:
        ours = DPO(model, pairs[: arguments.pairs], precision=precision, seed=0, **options)
        start = time.perf_counter()
        ours.learn()
        print(f"textenv {precision}: {time.perf_counter() - start:.1f} s. {ours.data_summary}", flush=True)
    rows = rows_for_trl(ours)
    del ours
    for case in arguments.trl:
        print(f"TRL {case}: {time_trl(model, rows, case, folder):.1f} s", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
