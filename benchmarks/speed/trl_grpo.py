"""A workload in TRL's GRPO, in the release that the dev extra installs."""

import itertools
import tempfile
from typing import Any

import peers
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer
from workload import MINIBATCH, Turns


def add_positions(_: Any, __: Any, inputs: dict[str, Any]) -> None:
    """The trainer pads on the left and gives no positions, which makes GPT-2's log-probs wrong."""
    if inputs.get("position_ids") is None:
        inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)


def end_at(model: Any, lengths: list[int], stop_id: int) -> None:
    """Allows a row to stop only at its own length, and then nothing else."""
    generate = model.generate
    waiting = itertools.cycle(lengths)

    def with_lengths(input_ids: torch.Tensor, **options: Any) -> Any:
        ends = torch.tensor([[next(waiting)] for _ in input_ids], device=input_ids.device)

        def masked(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            is_due = ends == ids.shape[1] - input_ids.shape[1] + 1
            is_stop = torch.arange(scores.shape[1], device=scores.device) == stop_id
            return scores.masked_fill(is_due != is_stop, -torch.inf)

        return generate(input_ids=input_ids, logits_processor=[masked], **options)

    model.generate = with_lengths


def main(folder: str) -> None:
    turns = Turns()
    work = turns.work
    settings = peers.trainer_settings(work, folder) | {"per_device_train_batch_size": MINIBATCH}
    settings |= work.trl or {}
    dtype = torch.bfloat16 if settings["bf16"] else torch.float32
    model = AutoModelForCausalLM.from_pretrained(work.model, dtype=dtype)
    score = peers.load_scorer(work)
    peers.freeze(model, work)
    config = GRPOConfig(
        **settings,
        gradient_accumulation_steps=work.episodes // settings["per_device_train_batch_size"],
        num_generations=work.group_size,
        max_completion_length=work.new_tokens,
        beta=work.kl_coef,
        disable_dropout=True,
        shuffle_dataset=False,
        max_steps=len(work.batches),
        logging_steps=1,
    )

    def reward(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
        return score(prompts, completions)

    def results(logs: dict[str, float]) -> dict[str, Any]:
        length = logs["completions/mean_length"]
        return {"tokens": round(length * work.episodes), "kl": logs.get("kl", 0.0) * length}

    trainer = GRPOTrainer(
        model,
        reward,
        config,
        Dataset.from_dict({"prompt": [prompt for batch in work.batches for prompt in batch]}),
        processing_class=peers.load_tokenizer(work),
        callbacks=[peers.TakingTurns(turns, results)],
        peft_config=work.lora_rank
        and LoraConfig(r=work.lora_rank, lora_alpha=16, target_modules="all-linear"),
    )
    for network in filter(None, [model, trainer.ref_model]):
        network.base_model.register_forward_pre_hook(add_positions, with_kwargs=True)
    if work.lengths:
        end_at(trainer.model, work.lengths, peers.load_tokenizer(work).eos_token_id)
    trainer.train()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
