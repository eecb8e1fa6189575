"""textenv benchmark ALGO... --suite tiny|cpu|gpu|FILE.yaml --seeds N --out DIR: compares algorithms over seeds.

ALGO is one of ours, sb3:NAME, file.py:Class, or a name that the suite defines. Any other flag, such as
--total_timesteps, is a setting of `textenv train` for every run. The same command goes on after an interruption.
"""

import dataclasses
import hashlib
import json
import math
import multiprocessing
import os
import re
import threading
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from textenv import distributed
from textenv.cli.parser import CommandLine, quiet_libraries
from textenv.cli.suite import Suite, write_tiny_model
from textenv.cli.train import train_agent
from textenv.config.keys import redact
from textenv.config.options import Option
from textenv.config.terminal import escaped, say, tell
from textenv.errors import CheckFailed, InputError, Interrupted, require
from textenv.evaluation.episodes import json_object
from textenv.evaluation.report import benchmark as report
from textenv.evaluation.run_log import PAGE, RunLog
from textenv.rollouts.metrics import shortened
from textenv.runs.config import Config
from textenv.runs.folder import RunFolder
from textenv.runs.record import differences_since
from textenv.runs.run import MACHINE_SETTINGS, Run
from textenv.runs.signals import unwinding_on_sigterm
from textenv.training.budget import BUDGETS
from textenv.training.files import write_folder

RESULTS = "results.json"
FORMAT_VERSION = 1
LONGEST_ERROR = 600
OPTIONS = {
    "suite": Option(str, "tiny", "tiny, cpu, gpu, or a YAML file of your own"),
    "seeds": Option(int, 3, "runs of each algorithm on each task", {"ge": 1, "le": 1000}),
    "out": Option(str, None, "the folder for the runs, results.json and report.html"),
}


@dataclasses.dataclass
class Trial:
    """One run of the benchmark."""

    task: str
    algorithm: str
    config: Config
    folder: RunFolder
    error: str | None = None

    def __str__(self) -> str:
        return f"{self.algorithm} on {self.task}, seed {self.config['seed']}"

    @property
    def is_finished(self) -> bool:
        return "run" in self.folder.exported_state()


def run(arguments: Sequence[str]) -> None:
    line = CommandLine.of(arguments, OPTIONS, __doc__)
    own, others = (line, line) if line.wants_help else line.split()
    options = own.read()
    algorithms = list({name.lower(): name for name in line.positionals(1, math.inf)}.values())
    require(options["out"], "Say where the benchmark goes: --out DIR.")
    require(not others.flags.keys() & {"algo", "seed"}, "Name the algorithms first, and give --seeds N.")
    distributed.start()
    require(distributed.size() == 1, "A benchmark runs in one process. Start it without torchrun.")
    out = RunFolder(Path(options["out"]).resolve())
    _check_is_ours(out)

    suite, tiny_model = Suite.read(options["suite"], others.flags), out.path / "tiny-model"
    plans = {
        (task, name): suite.config(task, name, others, tiny_model)
        for task in suite.tasks
        for name in algorithms
    }
    # Seed by seed, so that a benchmark that is cut short has still compared every algorithm.
    trials = [
        Trial(
            task,
            name,
            plan | {"seed": seed},
            RunFolder(out.path / _slug(task) / _slug(name.lower()) / f"seed-{seed}"),
        )
        for seed in range(options["seeds"])
        for (task, name), plan in plans.items()
        if isinstance(plan, dict)
    ]
    require(trials, f"The suite runs none of these algorithms: {next(iter(plans.values()))}")
    for trial in filter(lambda each: each.is_finished, trials):
        _check_is_unchanged(trial)

    def write_results() -> dict[str, Any]:
        results = {
            "benchmark_format": FORMAT_VERSION,
            "suite": suite.path.stem,
            "description": suite.description,
        }
        results |= {"tasks": {task: _task_results(task, plans, trials, out.path) for task in suite.tasks}}
        out.write(out.path / RESULTS, json.dumps(results, indent=1))
        out.write(out.path / PAGE, report.page(results))
        return results

    quiet_libraries()
    results = write_results()
    if not tiny_model.exists() and any(trial.config["model"] == str(tiny_model) for trial in trials):
        write_folder(tiny_model, write_tiny_model)
    for number, trial in enumerate(trials, 1):
        say(f"[{number}/{len(trials)}] {trial}{': finished earlier' if trial.is_finished else ''}")
        if not trial.is_finished:
            trial.error = _train_in_a_process(trial)
            results = write_results()
    print(escaped(report.as_text(results)))
    say(f"\nResults: {out.path / RESULTS}\nReport:  {out.path / PAGE}")
    if failed := sum(not trial.is_finished for trial in trials):
        raise CheckFailed(f"{failed} of {len(trials)} runs failed. The same command tries them again.")


def _check_is_ours(out: RunFolder) -> None:
    stored = json_object((out.path / RESULTS).read_bytes()) if (out.path / RESULTS).is_file() else {}
    if "benchmark_format" not in stored:
        out.check_free()
    is_known = stored.get("benchmark_format", FORMAT_VERSION) in range(FORMAT_VERSION + 1)
    require(is_known, f"{out.path / RESULTS} has a newer format. Upgrade textenv.")


def _check_is_unchanged(trial: Trial) -> None:
    """Refuses to set a finished run beside others that would have other settings, data or code."""
    stored = trial.folder.exported_state()["run"]
    found = differences_since(stored, trial.config, trial.folder.path, MACHINE_SETTINGS)[1]
    changes = [*found.settings, *found.inputs, *found.notes]
    advice = "Choose another --out, or remove the folders that are to be run again."
    require(not changes, f"{trial.folder.path} was run differently: {'; '.join(changes)}. {advice}")


def _slug(name: str) -> str:
    """Returns a folder's name that no other name has, whatever the file system."""
    plain = re.sub("[^a-z0-9_]+", "-", name.lower()).strip("-")[-40:]
    return name if plain == name != "" else f"{plain}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:6]}"


def _task_results(
    task: str, plans: dict[tuple[str, str], Config | str], trials: Sequence[Trial], out: Path
) -> dict[str, Any]:
    own = {name: plan for (other, name), plan in plans.items() if other == task}
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name, plan in own.items() if isinstance(plan, dict)}
    about = {}
    for trial in filter(lambda each: each.task == task, trials):
        config, folder = trial.config, trial.folder.path
        about = {name: config[name] for name in ("model", *BUDGETS) if config[name]} | {
            "env": config["env"]["id"]
        }
        entry = {"seed": config["seed"], "folder": folder.relative_to(out).as_posix(), "error": trial.error}
        runs[trial.algorithm].append(
            entry | (report.run_results(RunLog.read(folder)) if trial.is_finished else {})
        )
    not_run = {name: plan for name, plan in own.items() if isinstance(plan, str)}
    return redact(about) | report.task_results(runs) | {"not_run": not_run}


def _train_in_a_process(trial: Trial) -> str | None:
    """Returns why the run failed, if it did. A crash or a leak of memory stays within its process."""
    context: Any = multiprocessing.get_context("spawn" if os.name == "nt" else "forkserver")
    context.set_forkserver_preload([__name__])  # Then no run waits for torch's import.
    errors, sender = context.Pipe(duplex=False)
    process = context.Process(target=_train, args=(trial.config, trial.folder.path, sender))
    with unwinding_on_sigterm():
        process.start()
        try:
            process.join()
        finally:
            process.terminate()  # If the benchmark was interrupted, the run saves.
            process.join()
    if trial.is_finished:
        return None
    error = errors.recv() if errors.poll() else f"Its process ended with status {process.exitcode}."
    say(f"error: {trial} failed: {error}")
    return error


def _train(config: Config, folder: Path, errors: Any) -> None:
    def end_with_parent(parent: Any = multiprocessing.parent_process()) -> None:  # noqa: B008
        parent.join()
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    warnings.showwarning = lambda message, *_: tell(f"\nwarning: {message}")
    quiet_libraries()
    try:
        with Run.open(folder, config, resume=True, accept_changes=False) as opened:
            train_agent(opened)
    except (Interrupted, KeyboardInterrupt):
        errors.send("It was interrupted.")
    except Exception as error:
        if not (is_plain := isinstance(error, InputError)):
            tell(traceback.format_exc())
        errors.send(
            shortened(redact(str(error) if is_plain else f"{type(error).__name__}: {error}"), LONGEST_ERROR)
        )
