"""textenv check MODEL: tests whether a model is handled right, and estimates the memory that training it needs."""

from collections.abc import Sequence

from textenv.cli.parser import Parser, quiet_libraries
from textenv.errors import CheckFailed, require_count, require_positive
from textenv.evaluation.model_check import ModelCheck
from textenv.evaluation.report import as_text_table
from textenv.lm import memory
from textenv.lm.adapters import LoRA
from textenv.lm.model import LanguageModel
from textenv.lm.network import Precision
from textenv.lm.storage import Weights

GIB = 2**30
SIZES = ("micro_batch_size", "n_envs", "max_prompt_tokens", "max_new_tokens")
VERDICTS = {True: "ok", False: "FAILED", None: ""}
MEMORY_PARTS = (
    "Weights",
    "Gradients, Adam and reference",
    "Activations",
    "Logits",
    "Weights repacked for a CPU",
    "Decoding: KV cache and cast weights",
)


def run(arguments: Sequence[str]) -> None:
    parser = Parser("textenv check", __doc__)
    parser.add_argument("model", type=str, help="a hub name or a folder")
    parser.option("tokenizer", str | None, None, "by default the model's own")
    parser.optional_group("lora", LoRA, "check and estimate with an adapter, as in --lora.rank 8.")
    parser.option("trainable_blocks", int | None, None, "and with only this many top blocks trained")
    parser.option("weights", Weights, "fp32", "how frozen weights and the reference are held")
    parser.option("precision", Precision, "fp32", "of the arithmetic in the blocks")
    parser.option("activation_checkpointing", bool, False, "run each block again in the backward pass")
    parser.option(
        "round_trips", bool, True, "save, export and load again, which needs room for two more copies"
    )
    parser.option("device", str, "auto", "'auto' takes a GPU if there is one")
    parser.option("micro_batch_size", int, 16, "episodes in a forward pass, for the estimate")
    parser.option("n_envs", int, 32, "episodes that are decoded together, for the estimate")
    parser.option("max_prompt_tokens", int, 64, "for the estimate")
    parser.option("max_new_tokens", int, 64, "for the estimate")
    parser.option("memory", float | None, None, "GiB that the run must fit in; by default the device's")
    options = parser.parse(arguments)
    sizes = {name: options.pop(name) for name in SIZES}
    require_count(**sizes)
    limit = options.pop("memory")
    require_positive(memory=limit)

    quiet_libraries()
    blocks = options["trainable_blocks"]
    # One block is enough for the tests, and spares a large model a second copy as its reference.
    if not (options["lora"] or blocks):
        options["trainable_blocks"] = 1
    check = ModelCheck(**options)
    findings = list(check.findings())
    print(as_text_table([[each.name, VERDICTS[each.passed], each.detail] for each in findings]))

    check.lm.train_only(blocks)
    room = memory.capacity(check.lm.device) if limit is None else limit * GIB
    _show_memory(check.lm, room, *sizes.values())
    if failed := [each.name for each in findings if each.passed is False]:
        raise CheckFailed(f"Training this model would go wrong. Failed: {'; '.join(failed)}.")


def _show_memory(
    lm: LanguageModel, room: float | None, batch: int, rows: int, prompt: int, completion: int
) -> None:
    tokens = prompt + completion
    needed = memory.estimate(lm, batch * tokens, batch * completion, rows * tokens)
    parts = [*zip(MEMORY_PARTS, needed, strict=True), ("Total at the peak", needed.peak)]
    print(f"\nEstimated memory for episodes of {prompt} + {completion} tokens, libraries aside")
    print(f"{rows} are decoded together, and then {batch} at a time are in the update")
    print(as_text_table([[label, _gib(size)] for label, size in parts]))
    if savings := list(memory.savings(lm, batch, rows, prompt, completion)):
        print("\nThe total with each of these options, and those above it")
        print(as_text_table([[option, _gib(size)] for option, size in savings]))
    if room is None:
        return
    fitting = [count for count, (_, size) in enumerate([("", needed.peak), *savings]) if size <= room]
    advice = "That is too little even so. Lower n_envs or the token limits, or shard over several GPUs."
    if fitting:
        options = [option for option, _ in savings[: fitting[0]]]
        if "--weights nf4" in options:
            options = [option for option in options if option != "--weights bf16"]
        advice = f"To fit in that, add: {' '.join(options)}" if options else "The run fits as it is."
    print(f"\nThere are {_gib(room).strip()}. {advice}")


def _gib(size: float) -> str:
    return f"{size / GIB:6.2f} GiB"
