"""textenv check MODEL|RECIPE|FILE.yaml: tests whether a model is handled right, and estimates its memory.

With an env of turns, from the file or from flags such as --env.environment and --env.tools, it tries that too.
"""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from textenv.cli import config as configs
from textenv.cli.building import Builder, has_reward
from textenv.cli.parser import Parser, flag_names, quiet_libraries, wants_help
from textenv.cli.terminal import escaped
from textenv.cli.watchdog import watched
from textenv.envs.entry_point import task_class
from textenv.envs.turns_task import TurnsTask
from textenv.errors import CheckFailed, require, require_count, require_positive
from textenv.evaluation.model_check import Finding, ModelCheck
from textenv.evaluation.report import as_text_table
from textenv.evaluation.turn_check import EPISODES, TurnCheck
from textenv.lm import memory
from textenv.lm.adapters import LoRA
from textenv.lm.model import LanguageModel
from textenv.lm.network import Precision
from textenv.lm.storage import Weights

GIB = 2**30
SIZES = ("micro_batch_size", "n_envs", "max_prompt_tokens", "max_new_tokens")
VERDICTS = {True: "ok", False: "FAILED", None: ""}
# Options of this command that a config has under `agent`.
_AGENT_OPTIONS = ("lora", "trainable_blocks", "precision", "weights", "activation_checkpointing", "device")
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
    parser.add_argument("model", type=str, help="a hub name, a model folder, a recipe or a YAML file")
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
    parser.option("call_tools", bool, True, "with tools: call each once, with made-up arguments")
    options, config = _read(parser, arguments)
    call_tools = options.pop("call_tools")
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
    _show(findings)
    if config and _has_turns(config):
        print("\nTurns")
        of_turns = _try_turns(config, check, call_tools)
        _show(of_turns)
        findings += of_turns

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


def _read(parser: Parser, arguments: Sequence[str]) -> tuple[dict[str, Any], configs.Config | None]:
    """This command's options, and a run's settings if a config or an env is named."""
    source, _ = configs.split_source(arguments)
    own, flags = configs.split_flags(arguments, parser.option_names)
    # A run folder stands for the model that it has exported, as it does wherever a model is named.
    is_config = source is not None and configs.is_config(source) and not Path(source).is_dir()
    if wants_help(arguments) or not (is_config or any(name.startswith("env.") for name in flag_names(flags))):
        require(
            "call_tools" not in flag_names(own), "--call_tools needs tools: name a YAML file, or --env.tools."
        )
        return parser.parse(arguments), None
    model = parser.parse(own)["model"]
    if not is_config:
        flags = [f"--model={model}", "--env.id=TextGen-Turns-v0", *flags]
    used = ("model", "prompts", "env", "wrappers")
    config = configs.parse_for_playing("check", source if is_config else None, flags, used)
    settings = {name: config["agent"][name] for name in _AGENT_OPTIONS if name in config["agent"]}
    options = parser.parse(own, settings | {"tokenizer": config["env"]["tokenizer"]})
    config["env"]["tokenizer"] = options["tokenizer"]
    return options | {"model": config["model"]}, config


def _has_turns(config: configs.Config) -> bool:
    return issubclass(task_class(config["env"]["id"]), TurnsTask)


def _try_turns(config: configs.Config, check: ModelCheck, call_tools: bool) -> list[Finding]:
    config["env"]["on_error"] = "stop"
    with watched(), Builder(config) as builder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The chat template rewrites")  # It has a line of its own.
        task = builder.task(config["env"]["split"])
        assert isinstance(task, TurnsTask)
        findings = list(TurnCheck(check, task, builder.envs(task, EPISODES), call_tools).findings())
    if not (has_reward(task) or config["wrappers"]):
        findings.append(Finding("Reward", None, "warning: there is none. To train, set env.scorer."))
    return findings


def _show(findings: Sequence[Finding]) -> None:
    rows = []
    for finding in findings:
        first, *others = finding.detail.split("\n")
        rows += [[finding.name, VERDICTS[finding.passed], first], *(["", "", line] for line in others)]
    print(escaped(as_text_table(rows)))
