"""textenv report RUN: builds a run's report.html again, and prints its verdict."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

from textenv.cli.config import Config, read_file
from textenv.cli.parser import Parser
from textenv.cli.terminal import escaped, say
from textenv.envs.entry_point import task_class
from textenv.errors import require
from textenv.evaluation.callback import title_of, write_page
from textenv.evaluation.episodes import EpisodeFile
from textenv.evaluation.report import Progress, Result, run_page
from textenv.evaluation.report.curves import TIME_PARTS, time_shares
from textenv.evaluation.report.verdict import verdict_on
from textenv.evaluation.run import EPISODES, EVALUATION, PAGE, PROGRESS, Run, Setup
from textenv.rollouts.health import Expectations


def run(arguments: Sequence[str]) -> None:
    parser = Parser("textenv report", __doc__)
    parser.add_argument(
        "run", help="a run folder: of `textenv train`, finished or not, or of a Report callback"
    )
    folder = Path(parser.parse(arguments)["run"])
    require(
        (folder / PROGRESS).is_file(), f"{folder} is not the folder of a training run: it has no {PROGRESS}."
    )
    found = Run.read(folder, setup_of(folder))
    require(
        found.rollouts or found.result, f"{folder} has not finished a rollout, so there is nothing to report."
    )
    write_page(folder, found)
    print(escaped("\n".join(summary(found))))
    say(f"\nReport: {folder / PAGE}")


def headline(folder: Path) -> str:
    return f"{verdict_on(Run.read(folder, setup_of(folder))).headline}."


def summary(found: Run) -> list[str]:
    verdict = verdict_on(found)
    alarms = [
        f"{each}{'' if each.cleared is None else f' (Over by rollout {each.cleared}.)'}"
        for each in found.alarms
    ]
    lists = {
        "warning": [*alarms, *found.result.get("warnings", ())],
        "improved": verdict.improved,
        "got worse": verdict.worse,
        "try": verdict.to_try,
    }
    shares = ", ".join(f"{TIME_PARTS[part]} {share:.1%}" for part, share in time_shares(found).items())
    lines = [f"  {kind}: {sentence}" for kind, sentences in lists.items() for sentence in sentences]
    return [f"{verdict.headline}.", *lines, *([f"  time: {shares}"] if shares else [])]


def setup_of(folder: Path) -> Setup:
    """Nothing that the run's settings name is imported."""
    stored = Setup.read(folder)
    if not (folder / "config.yaml").is_file():
        return stored or Setup(folder.name)
    config = read_file(folder / "config.yaml")
    command = config.get("command", "train")
    require(command == "train", f"{folder} is a run of `textenv {command}`. Only `train` has a report.")
    return dataclasses.replace(
        stored or _of_an_earlier_release(config), title=title_of(config), settings=config
    )


def evaluation_files(
    config: Config, result: Result, progress: Progress, trained: Path | None
) -> dict[str, str]:
    """The texts of eval.json and report.html. `trained` is the folder of the run that was measured."""
    setup = dataclasses.replace(
        setup_of(trained) if trained else Setup(), title=title_of(config), settings=config
    )
    measured = Run(setup, progress, result, EpisodeFile(trained / EPISODES) if trained else None)
    return {PAGE: run_page(measured), EVALUATION: json.dumps(result, indent=1)}


def _of_an_earlier_release(config: Config) -> Setup:
    env = config["env"]
    weights = env.get("scorer_weights")
    task = task_class(env["id"])
    expected = Expectations(task.open_ended, has_endings=task.is_chat or bool(env.get("stop_strings")))
    return Setup(weights=weights if isinstance(weights, dict) else {}, expected=expected)
