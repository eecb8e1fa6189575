"""textenv eval RUN|RECIPE|FILE.yaml: measures a run before and after training, or else --model alone."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from textenv.cli import config as configs
from textenv.cli.building import Builder
from textenv.cli.moved_base import loadable
from textenv.cli.parser import Parser, quiet_libraries
from textenv.cli.record import Record, differences
from textenv.cli.run_folder import RunFolder, evaluation_files
from textenv.cli.terminal import escaped, say
from textenv.cli.watchdog import watched
from textenv.data.inline import written_in_yaml
from textenv.evaluation.report import as_text_table, cautions, figures
from textenv.lm.model import LanguageModel


def run(arguments: Sequence[str]) -> None:
    parser = Parser("textenv eval", __doc__)
    parser.option("out", str | None, None, "a new folder for eval.json and report.html")
    source, arguments = configs.split_source(arguments)
    config = configs.parse(parser, source, arguments)
    out = config.pop("out")
    if out:
        RunFolder(Path(out)).check_free()
    measured = RunFolder(Path(source or ""))
    is_run = source not in configs.RECIPES and measured.config.is_file()
    export = measured.trained_model() if is_run else None
    progress = measured.exported_progress() if is_run else []
    state = measured.exported_state() if is_run else {}
    changes = _changes_since(state["run"], config, measured.path) if "run" in state else []

    quiet_libraries()
    builder = Builder(config)
    with nullcontext() if is_run else written_in_yaml():
        evaluator = builder.evaluator()
    device = config["agent"]["device"]
    models = [LanguageModel.for_reading(config["model"], builder.tokenizer, device)]
    if export:
        with loadable(export, config["model"]) as trained:
            models.append(LanguageModel.for_reading(trained, builder.tokenizer, device))
    evaluator.task.check_fits(models[0].room_for_prompt(evaluator.task.rules.max_new_tokens))
    say(f"Evaluating on {len(evaluator.prompts)} prompts")
    with watched():
        result = evaluator.compare(*models)
    result["warnings"] += [*(measured.cautions() if is_run else []), *changes]
    if state:
        result["state"] = {name: state[name] for name in ("tokens", "trained_tokens")}
    show(result)
    if out:
        folder = RunFolder(Path(out))
        with folder.claimed():
            folder.write(folder.config, configs.dump(config, folder.path))
            for name, text in evaluation_files(title_of(config), result, progress).items():
                folder.write(folder.path / name, text)


def _changes_since(stored: dict[str, Any], config: configs.Config, folder: Path) -> list[str]:
    """The files, and the settings that bear on the figures, that are not those that the run was trained with."""
    old = Record.stored(stored, folder)
    old.config = configs.with_defaults(old.config)
    found = differences(old, Record.of(config, folder))
    settings = [each for each in found.settings if each.startswith(("model=", "env.", "wrappers"))]
    inputs = [f"The run was trained with {each}." for each in (*settings, *found.inputs)]
    return [*old.changes, *inputs, *(f"{note} since the run was trained." for note in found.notes)]


def title_of(config: configs.Config) -> str:
    return f"{config['model']} on {config['env']['id']}"


def show(result: dict[str, Any]) -> None:
    print(escaped(as_text_table(figures(result))))
    for warning in cautions(result):
        say(f"warning: {warning}")
