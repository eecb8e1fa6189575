"""textenv benchmark ALGO... --suite tiny|cpu|gpu|FILE.yaml --seeds N --out DIR: compares algorithms over seeds.

ALGO is one of ours, sb3:NAME, file.py:Class, or a name that the suite defines. Any other flag, such as
--total_timesteps, is a setting of `textenv train` for every run. The same command goes on after an interruption.
"""

import dataclasses
import hashlib
import itertools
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
from textenv.cli.suite import TINY_MODEL, Suite, write_tiny_model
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
    """One run of the benchmark. It has `results` once it has finished."""

    task: str
    algorithm: str
    config: Config
    folder: Path
    error: str | None = None
    results: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.algorithm} on {self.task}, seed {self.config['seed']}"

    def read(self) -> None:
        """Reads the results, if there are any. It refuses those of other settings, data or code."""
        if stored := RunFolder(self.folder).exported_state().get("run"):
            _, found = differences_since(stored, self.config, self.folder, MACHINE_SETTINGS)
            changes = "; ".join([*found.settings, *found.inputs, *found.notes])
            advice = "Choose another --out, or remove the folders that are to be run again."
            require(not changes, f"{self.folder} was run differently: {changes}. {advice}")
            self.results = report.run_results(RunLog.read(self.folder))


class Benchmark:
    """Plans the runs. Building it checks every setting, and writes nothing."""

    def __init__(
        self, suite: Suite, algorithms: Sequence[str], seeds: int, out: Path, line: CommandLine
    ) -> None:
        self.suite = suite
        self.out = RunFolder(out)
        self.tiny_model = out / "tiny.model"
        self.trials: list[Trial] = []
        self.not_run: dict[str, dict[str, str]] = {task: {} for task in suite.tasks}
        for task, name in itertools.product(suite.tasks, algorithms):
            plan = suite.config(task, name, line, self.tiny_model)
            if isinstance(plan, str):
                self.not_run[task][name] = plan
                continue
            folder = out / _slug(task) / _slug(name.lower())
            self.trials += [Trial(task, name, plan | {"seed": n}, folder / f"seed-{n}") for n in range(seeds)]
        require(self.trials, f"The suite runs none of these algorithms: {self.not_run}")
        # Seed by seed, so that a benchmark that is cut short has still compared every algorithm.
        self.trials.sort(key=lambda trial: trial.config["seed"])
        for trial in self.trials:
            trial.read()

    def run(self) -> dict[str, Any]:
        """Trains the runs that have not finished, and returns the contents of results.json."""
        results = self._write_results()
        if not self.tiny_model.exists() and any(self._model_of(each) == TINY_MODEL for each in self.trials):
            write_folder(self.tiny_model, write_tiny_model)
        for number, trial in enumerate(self.trials, 1):
            say(f"[{number}/{len(self.trials)}] {trial}{': finished earlier' if trial.results else ''}")
            if not trial.results:
                ending = _train_in_a_process(trial)
                trial.read()
                if not trial.results:
                    trial.error = ending
                    say(f"error: {trial} failed: {ending}")
                results = self._write_results()
        return results

    def _model_of(self, trial: Trial) -> str:
        return TINY_MODEL if trial.config["model"] == str(self.tiny_model) else trial.config["model"]

    def _write_results(self) -> dict[str, Any]:
        results = {
            "benchmark_format": FORMAT_VERSION,
            "suite": self.suite.path.stem,
            "description": self.suite.description,
            "tasks": {task: self._task_results(task) for task in self.suite.tasks},
        }
        self.out.write(self.out.path / RESULTS, json.dumps(results, indent=1))
        self.out.write(self.out.path / PAGE, report.page(results))
        return results

    def _task_results(self, task: str) -> dict[str, Any]:
        runs: dict[str, list[dict[str, Any]]] = {}
        about = {}
        for trial in filter(lambda each: each.task == task, self.trials):
            config, folder = trial.config, trial.folder.relative_to(self.out.path).as_posix()
            about = {"model": self._model_of(trial), "env": config["env"]["id"]}
            about |= {name: config[name] for name in BUDGETS if config[name]}
            entry = {"seed": config["seed"], "folder": folder, "error": trial.error}
            runs.setdefault(trial.algorithm, []).append(entry | trial.results)
        return about | report.task_results(runs) | {"not_run": self.not_run[task]}


def run(arguments: Sequence[str]) -> None:
    line = CommandLine.of(arguments, OPTIONS, __doc__)
    own, others = (line, line) if line.wants_help else line.split()
    options = own.read()
    algorithms = list({name.lower(): name for name in line.positionals(1, math.inf)}.values())
    require(options["out"], "Say where the benchmark goes: --out DIR.")
    require(not others.flags.keys() & {"algo", "seed"}, "Name the algorithms first, and give --seeds N.")
    distributed.start()
    require(distributed.size() == 1, "A benchmark runs in one process. Start it without torchrun.")
    out = Path(options["out"]).resolve()
    _check_is_free(out)
    quiet_libraries()
    benchmark = Benchmark(
        Suite.read(options["suite"], others.flags), algorithms, options["seeds"], out, others
    )
    print(escaped(report.as_text(benchmark.run())))
    say(f"\nResults: {out / RESULTS}\nReport:  {out / PAGE}")
    if failed := sum(not trial.results for trial in benchmark.trials):
        raise CheckFailed(
            f"{failed} of {len(benchmark.trials)} runs failed. The same command tries them again."
        )


def _check_is_free(out: Path) -> None:
    """Refuses a folder that holds anything but a benchmark."""
    stored = json_object((out / RESULTS).read_bytes()) if (out / RESULTS).is_file() else {}
    if "benchmark_format" not in stored:
        RunFolder(out).check_free()
    is_known = stored.get("benchmark_format", FORMAT_VERSION) in range(FORMAT_VERSION + 1)
    require(is_known, f"{out / RESULTS} has a newer format. Upgrade textenv.")


def _slug(name: str) -> str:
    """Returns a folder's name that no other name has, whatever the file system."""
    plain = re.sub("[^a-z0-9_]+", "-", name.lower()).strip("-")[-40:]
    return name if plain == name != "" else f"{plain}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:6]}"


def _train_in_a_process(trial: Trial) -> str:
    """Returns how the run ended. A crash or a leak of memory stays within its process."""
    context: Any = multiprocessing.get_context("spawn" if os.name == "nt" else "forkserver")
    context.set_forkserver_preload([__name__])  # Then no run waits for torch's import.
    errors, sender = context.Pipe(duplex=False)
    process = context.Process(target=_train, args=(trial.config, trial.folder, sender))
    with unwinding_on_sigterm():
        process.start()
        try:
            process.join()
        finally:
            process.terminate()  # If the benchmark was interrupted, the run saves.
            process.join()
    return errors.recv() if errors.poll() else f"Its process ended with status {process.exitcode}."


def _train(config: Config, folder: Path, errors: Any) -> None:
    def end_with_parent() -> None:
        parent: Any = multiprocessing.parent_process()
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
        message = str(error)
        if not isinstance(error, InputError):
            message = f"{type(error).__name__}: {error}"
            tell(traceback.format_exc())
        errors.send(shortened(redact(message), LONGEST_ERROR))
