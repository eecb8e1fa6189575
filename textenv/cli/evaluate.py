"""textenv eval RUN|CHECKPOINT|RECIPE|FILE.yaml: measures a run before and after training, or else --model alone."""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

from textenv.cli import config as configs
from textenv.cli import opening
from textenv.cli.building import Builder
from textenv.cli.moved_base import loadable
from textenv.cli.options import parser_of
from textenv.cli.parser import quiet_libraries
from textenv.cli.record import Record, differences
from textenv.cli.report import evaluation_files
from textenv.cli.run_folder import RunFolder
from textenv.cli.terminal import escaped, say
from textenv.cli.watchdog import watched
from textenv.data.inline import written_in_yaml
from textenv.errors import InputError
from textenv.evaluation.progress import STEP
from textenv.evaluation.report import as_text_table, cautions, figures
from textenv.lm.model import LanguageModel


def run(arguments: Sequence[str]) -> None:
    source, arguments = configs.split_source(arguments)
    saved = None
    if source and opening.is_checkpoint(source):
        saved, source = source, _run_around(source)
    config = configs.parse(parser_of("eval"), source, arguments)
    out = config.pop("out")
    if out:
        RunFolder(Path(out)).check_free()
    measured = RunFolder(Path(source or ""))
    is_run = source not in configs.RECIPES and measured.config.is_file()
    state: dict[str, Any] = {}
    progress = []
    if saved:
        training = opening.values_of(saved)["training"]
        state = training.get("notes", {}) | dict.fromkeys(
            ["tokens", "trained_tokens"], training["num_timesteps"]
        )
        progress = [row for row in measured.progress() if row.get(STEP, 0) <= state["tokens"]]
    elif is_run:
        measured.trained_model()
        progress = measured.exported_progress()
        state = measured.exported_state()
    changes = _changes_since(state["run"], config, measured.path) if "run" in state else []

    quiet_libraries()
    name, device = config["model"], config["agent"]["device"]
    weights = config["agent"]["weights"]
    with ExitStack() as opened:
        with opening.exported(name) if opening.is_checkpoint(name) else nullcontext(name) as start:
            builder = opened.enter_context(Builder(config | {"model": str(start)}))
            with nullcontext() if is_run else written_in_yaml():
                evaluator = builder.evaluator()
            models = [LanguageModel.for_reading(start, builder.tokenizer, device, weights)]
        if is_run:
            with opening.exported(saved) if saved else loadable(measured.model, name) as trained:
                held = opening.weights_for(trained, weights)
                models.append(LanguageModel.for_reading(trained, builder.tokenizer, device, held))
        evaluator.task.check_fits(models[0].room_for_prompt(evaluator.task.rules.max_new_tokens))
        say(f"Evaluating on {len(evaluator.prompts)} prompts")
        with watched():
            result = evaluator.compare(*models)
    result["warnings"] += [*(measured.cautions() if is_run and not saved else []), *changes]
    if state:
        result["state"] = {name: state[name] for name in ("tokens", "trained_tokens")}
    show(result)
    if out:
        folder = RunFolder(Path(out))
        with folder.claimed():
            folder.write(folder.config, configs.dump(config, folder.path))
            files = evaluation_files(config, result, progress, measured.path if is_run else None)
            for name, text in files.items():
                folder.write(folder.path / name, text)


def _run_around(path: str) -> str:
    opening.values_of(path)
    if folder := opening.run_of(path):
        return str(folder.path)
    raise InputError(
        f"{path} is not in a run folder, so name its task: textenv eval FILE.yaml --model {path}"
    )


def _changes_since(stored: dict[str, Any], config: configs.Config, folder: Path) -> list[str]:
    """The files, and the settings that bear on the figures, that are not those that the run was trained with."""
    old = Record.stored(stored, folder)
    old.config = configs.with_defaults(old.config)
    found = differences(old, Record.of(config, folder))
    settings = [each for each in found.settings if each.startswith(("model=", "env.", "wrappers"))]
    inputs = [f"The run was trained with {each}." for each in (*settings, *found.inputs)]
    return [*old.changes, *inputs, *(f"{note} since the run was trained." for note in found.notes)]


def show(result: dict[str, Any]) -> None:
    print(escaped(as_text_table(figures(result))))
    for warning in cautions(result):
        say(f"warning: {warning}")
