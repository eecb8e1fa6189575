"""textenv eval RUN|CHECKPOINT|RECIPE|FILE.yaml: measures a run before and after training, or else --model alone."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from textenv.agents import saved_policy
from textenv.agents.policy import Policy
from textenv.cli import config as configs
from textenv.cli import opening
from textenv.cli.building import Builder
from textenv.cli.parser import CommandLine, quiet_libraries
from textenv.config.keys import redact
from textenv.config.options import Option
from textenv.config.terminal import escaped, say
from textenv.errors import InputError
from textenv.evaluation.report import as_text_table, cautions, figures
from textenv.evaluation.report.page import evaluation_files
from textenv.evaluation.run_log import STEP, RunLog
from textenv.lm.model import LanguageModel
from textenv.recipes import RECIPES
from textenv.runs.config import Config, dump
from textenv.runs.folder import RunFolder
from textenv.runs.record import differences_since

OPTIONS = {"out": Option(str, None, "a new folder for eval.json, samples.jsonl and report.html")}


def run(arguments: Sequence[str]) -> None:
    line = CommandLine.of(arguments, OPTIONS, __doc__)
    source = next(iter(line.positionals(0 if line.wants_help else 1, 1)), "")
    saved = None
    state: dict[str, Any] = {}
    if opening.is_checkpoint(source):
        with saved_policy.read(saved := source) as contents:
            training = contents.values["training"]
        state = training["notes"] | dict.fromkeys(["tokens", "trained_tokens"], training["num_timesteps"])
        if (around := opening.run_of(saved)) is None:
            raise InputError(
                f"{saved} is not in a run folder. Name its task: textenv eval FILE.yaml --model {saved}"
            )
        source = str(around.path)
    config = configs.parse(source, line)
    if out := config.pop("out"):
        RunFolder(Path(out)).check_free()
    folder = RunFolder(Path(source).absolute())
    is_run = source not in RECIPES and folder.config.is_file()
    warnings = []
    if is_run and not saved:
        state, warnings = folder.exported_state(), folder.cautions()
    if "run" in state:
        warnings += _changes_since(state["run"], config, folder.path)

    quiet_libraries()
    device, weights = config["agent"]["device"], config["agent"]["weights"]
    trained = []
    if saved:
        trained.append(Policy.load(saved, device, weights=weights).lm)
    elif is_run:
        trained.append(opening.load_export(folder, config, device))
    result, samples = _measure(config, trained)
    result["warnings"] += warnings
    if state:
        result["state"] = {name: state[name] for name in ("tokens", "trained_tokens")}
    show(result)
    if out:
        log = RunLog.read(folder.path if is_run else Path(out), redact(config))
        end = state.get("trained_tokens", float("inf"))
        log = dataclasses.replace(
            log, result=result, progress=[row for row in log.progress if row.get(STEP, 0) <= end]
        )
        target = RunFolder(Path(out))
        with target.locked():
            target.check_free()
            target.write(target.config, dump(redact(config), target.path))
            for name, text in evaluation_files(log, samples).items():
                target.write(target.path / name, text)


def show(result: Mapping[str, Any]) -> None:
    print(escaped(as_text_table(figures(result))))
    for warning in cautions(result):
        say(f"warning: {warning}")


def _measure(config: Config, trained: Sequence[LanguageModel]) -> tuple[dict[str, Any], str]:
    """Compares the config's model with the trained one, if any. Returns eval.json's contents, and the samples."""
    name, device, weights = config["model"], config["agent"]["device"], config["agent"]["weights"]
    start = Policy.load(name, device, weights=weights).lm if opening.is_checkpoint(name) else None
    if start:
        config = config | {"model": start.model, "env": config["env"] | {"tokenizer": start.tokenizer}}
        config["env"]["stop_tokens"] = [*config["env"]["stop_tokens"], *start.stop_ids]
    with Builder(config) as builder:
        evaluator = builder.evaluator()
        start = start or LanguageModel.for_reading(name, builder.tokenizer, device, weights)
        evaluator.task.check_fits(start.room_for_prompt(evaluator.task.rules.max_new_tokens))
        say(f"Evaluating on {len(evaluator.prompts)} prompts")
        return evaluator.compare(start, *trained), evaluator.samples_text


def _changes_since(stored: dict[str, Any], config: Config, folder: Path) -> list[str]:
    """Describes the files, and the settings that bear on the figures, that differ from those of training."""
    old, found = differences_since(stored, config, folder)
    settings = [each for each in found.settings if each.startswith(("model=", "env.", "wrappers"))]
    inputs = [f"The run was trained with {each}." for each in (*settings, *found.inputs)]
    return [*old.changes, *inputs, *(f"{note} since the run was trained." for note in found.notes)]
