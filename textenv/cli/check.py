"""textenv check MODEL: tests whether a model is handled right, and estimates the memory that training it needs."""

from collections.abc import Sequence

from textenv.cli.parser import Parser, quiet_libraries
from textenv.errors import CheckFailed, require
from textenv.evaluation.model_check import ModelCheck
from textenv.evaluation.report import as_text_table
from textenv.lm import memory
from textenv.lm.adapters import LoRA
from textenv.lm.network import Precision

VERDICTS = {True: "ok", False: "FAILED", None: ""}
MEMORY_PARTS = (
    "Weights",
    "Gradients, Adam and reference",
    "Activations",
    "Logits",
    "Weights repacked for a CPU",
)


def run(arguments: Sequence[str]) -> None:
    parser = Parser("textenv check", __doc__)
    parser.add_argument("model", type=str, help="a hub name or a folder")
    parser.option("tokenizer", str | None, None, "by default the model's own")
    parser.optional_group("lora", LoRA, "check and estimate with an adapter, as in --lora.rank 8.")
    parser.option("trainable_blocks", int | None, None, "and with only this many top blocks trained")
    parser.option("precision", Precision, "fp32", "of the arithmetic in the blocks")
    parser.option("activation_checkpointing", bool, False, "run each block again in the backward pass")
    parser.option(
        "round_trips", bool, True, "save, export and load again, which needs room for two more copies"
    )
    parser.option("device", str, "auto", "'auto' takes a GPU if there is one")
    parser.option("micro_batch_size", int, 16, "episodes in a forward pass, for the estimate")
    parser.option("max_prompt_tokens", int, 64, "for the estimate")
    parser.option("max_new_tokens", int, 64, "for the estimate")
    options = parser.parse(arguments)
    sizes = [options.pop(name) for name in ("micro_batch_size", "max_prompt_tokens", "max_new_tokens")]
    require(min(sizes) >= 1, "micro_batch_size, max_prompt_tokens and max_new_tokens must be at least 1.")
    episodes, prompt, completion = sizes

    quiet_libraries()
    blocks = options["trainable_blocks"]
    # One block is enough for the tests, and spares a large model a second copy as its reference.
    if not (options["lora"] or blocks):
        options["trainable_blocks"] = 1
    check = ModelCheck(**options)
    findings = list(check.findings())
    print(as_text_table([[each.name, VERDICTS[each.passed], each.detail] for each in findings]))

    check.lm.train_only(blocks)
    needed = memory.estimate(check.lm, episodes * (prompt + completion), episodes * completion)
    parts = [*zip(MEMORY_PARTS, needed, strict=True), ("Total", sum(needed))]
    batch = f"{episodes} episodes of {prompt} + {completion} tokens"
    print(f"\nEstimated memory of an update on {batch}, libraries aside")
    print(as_text_table([[label, f"{size / 2**30:6.2f} GiB"] for label, size in parts]))
    if failed := [each.name for each in findings if each.passed is False]:
        raise CheckFailed(f"Training this model would go wrong. Failed: {'; '.join(failed)}.")
