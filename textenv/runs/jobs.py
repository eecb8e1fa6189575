"""The life cycle that every kind of training shares: train, save, export and measure."""

import dataclasses
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.logger import Logger, make_output_format

from textenv import distributed
from textenv.agents.agent import Agent
from textenv.agents.callbacks import Validation
from textenv.config.terminal import say
from textenv.data import Prompt
from textenv.errors import Interrupted, require
from textenv.evaluation.callback import Report
from textenv.evaluation.evaluator import Evaluator
from textenv.evaluation.report.page import evaluation_files
from textenv.evaluation.run_log import EVALUATION, STEP, UPDATES, RunLog
from textenv.runs.config import dump
from textenv.runs.run import Run
from textenv.runs.signals import StopFlag
from textenv.supervised import RewardTrainer
from textenv.supervised.trainer import Trainer
from textenv.training import checkpoint, state
from textenv.training.budget import BUDGETS, Budget

EVALUATION_FORMAT = 1


class Job(ABC):
    """Trains an agent or a trainer in an open run. Building it checks all that can be checked before training."""

    # The column of progress.jsonl that holds `logged_step`.
    step_column: str

    def __init__(self, run: Run, trained: Agent | Trainer[Any]) -> None:
        self.run = run
        self.trained = trained
        self.result: dict[str, Any] = {}
        self._export_options = run.config["export"] == "adapter", run.config["export_dtype"]
        trained.check_export(*self._export_options)

    def execute(self) -> None:
        """Trains, and then replaces the model and its measures. Raises `Interrupted` after a signal."""
        run, folder, options = self.run, self.run.folder, self.run.config["checkpoints"]
        checkpoints = checkpoint.CheckpointFolder(folder.checkpoints, options["every"], options["keep"])
        self.trained.notes["run"] = dataclasses.asdict(run.record)
        folder.write(folder.config, dump(run.config, folder.path))
        folder.rewind(self.logged_step, self.step_column)
        stop = StopFlag(may_kill=not run.config.get("python"))

        def after_step(count: int) -> bool:
            if checkpoints.is_due(count):
                checkpoints.add(self.step, self.save)
            return stop.received is not None

        with stop, closing(folder.logger(self.logged_step)) as logger:
            try:
                self.learn(logger, after_step)
            except (Exception, SystemExit):
                # The weights are those of the last good step. The other processes, if any, are past helping.
                if self.trained.learner.updates and distributed.size() == 1:
                    with suppress(OSError):  # The first error is the one to show.
                        checkpoints.add(self.step, self.save)
                        self.on_stop()
                raise
            checkpoints.add(self.step, self.save)
            if signals := [number for number in distributed.all_gather([stop.received]) if number]:
                self.on_stop()
                saved = checkpoints.path(self.step)
                raise Interrupted(
                    f"Stopped, and saved {saved}. Add {run.flag('resume')} to go on.", signals[0]
                )
        with folder.replacing_model(self.export) as files:
            files |= self.measure()

    @property
    @abstractmethod
    def step(self) -> int:
        """The number that a checkpoint is named by."""

    @property
    def logged_step(self) -> int:
        return self.step

    def save(self, path: Path) -> None:
        self.trained.save(path)

    def export(self, path: Path) -> None:
        self.trained.export(path, *self._export_options)

    @abstractmethod
    def learn(self, logger: Logger, after_step: Callable[[int], bool]) -> None:
        """Spends the rest of the budget. `after_step` gets the count of rollouts or steps, and True means stop."""

    @abstractmethod
    def on_stop(self) -> None:
        """Is called after the last checkpoint of a run that has failed or been interrupted."""

    @abstractmethod
    def measure(self) -> dict[str, str]:
        """Sets `result`, and returns the texts of eval.json and any other file that describes the export."""


class AgentJob(Job):
    """Trains an agent that is new, or is in the state of `run.checkpoint`, and compares it with its start.

    :param prompts: those that it trains on
    :param has_split: whether the evaluator's prompts were chosen by `eval.split`
    """

    step_column = STEP

    def __init__(
        self,
        run: Run,
        agent: Agent,
        prompts: Sequence[Prompt],
        evaluator: Evaluator,
        callbacks: Sequence[BaseCallback],
        has_split: bool = True,
    ) -> None:
        super().__init__(run, agent)
        config, lm = run.config, agent.policy.lm
        self.agent = agent
        self.evaluator = evaluator
        self.callbacks = callbacks
        self.has_split = has_split
        self.budget = Budget.of(**{name: config[name] for name in BUDGETS})
        self.report = Report(run.folder.path, settings=run.record.config, **config["report"])
        evaluator.task.check_fits(lm.room_for_prompt(evaluator.task.rules.max_new_tokens))
        self._check_prompts(prompts)
        if config["validation"]["export_best"] and agent.notes.get("validation") and distributed.rank() == 0:
            require(
                not checkpoint.is_damaged(run.folder.best),
                f"{run.folder.best} is damaged or missing. Put back a copy, or set validation.export_best false.",
            )
        self._before = agent.policy.reference()
        self._first_step = self._exported_tokens = agent.num_timesteps
        self._warnings = []
        if seen := shared_prompts(prompts, evaluator.task.prompts):
            self._warnings.append(
                f"The figures are not held out: {seen} of the {len(evaluator.task.prompts)} prompts to measure "
                "on are also trained on. Give the env split='train'."
            )
            say(f"warning: {self._warnings[0]}")
        agent.notes.setdefault("run_id", None)  # Whatever checkpoint it goes on from, best.zip is this run's.

    @property
    def step(self) -> int:
        return self.agent.num_timesteps

    def learn(self, logger: Logger, after_step: Callable[[int], bool]) -> None:
        agent, budget = self.agent, self.budget
        remaining: dict[str, Any] = {budget.name: budget.amount - agent.spent(budget.name)}
        has_stopped = any(isinstance(each, Validation) and each.has_stopped(agent) for each in self.callbacks)
        if remaining[budget.name] <= 0 or has_stopped:
            return
        # Last, so that a checkpoint holds what the others have noted.
        last = ConvertCallback(lambda *_: not after_step(agent.n_rollouts))
        own_logger = agent._logger, agent._custom_logger
        others = agent.logger.output_formats if agent._custom_logger else []
        printed = make_output_format("stdout", str(logger.dir)) if agent.verbose and logger.dir else None
        agent.set_logger(Logger(logger.dir, [*logger.output_formats, *others, *filter(None, [printed])]))
        try:
            callbacks = [*self.callbacks, self.report, last]
            agent.learn(callback=callbacks, reset_num_timesteps=False, progress_bar=True, **remaining)
        finally:
            agent._logger, agent._custom_logger = own_logger

    def save(self, path: Path) -> None:
        self.agent.save(path, base=self.run.config["checkpoints"]["base"])

    def on_stop(self) -> None:
        if self.step > self._first_step:
            self.report.refresh()

    def export(self, path: Path) -> None:
        self._exported_tokens = (
            self._load_best() if self.run.config["validation"]["export_best"] else self.step
        )
        super().export(path)

    def measure(self) -> dict[str, str]:
        run, agent = self.run, self.agent
        if not run.config.get("python"):  # In Python, the caller may train on.
            agent.optimizer.state.clear()
        if distributed.rank() == 0:
            say(f"Evaluating on {len(self.evaluator.prompts)} prompts")
            self.result = self.evaluator.compare(self._before, agent.policy.lm)
        if agent.policy.lm.shards:
            distributed.barrier()  # Here the others lend their shards to the first.
        if distributed.rank() > 0:
            return {}
        measured = {"tokens": self._exported_tokens, "trained_tokens": self.step, "run": agent.notes["run"]}
        self.result["state"] = measured
        if not self.has_split:
            self.result["settings"]["split"] = None
        self.result["warnings"] += [*self._warnings, *run.record.changes]
        log = dataclasses.replace(RunLog.read(run.folder.path, run.record.config), result=self.result)
        return evaluation_files(log, self.evaluator.samples_text)

    def _check_prompts(self, prompts: Sequence[Prompt]) -> None:
        """Notices a change of prompts that are neither in the config nor in a file that it names."""
        notes, record = self.agent.notes, self.run.record
        is_recorded = "prompts" in record.digests or isinstance(record.config["prompts"], list)
        texts = {
            "prompts": json.dumps([prompt.content or prompt.fields for prompt in prompts], default=str),
            # Not an object's `str`, which may hold its address.
            "columns": json.dumps(
                [prompt.fields for prompt in prompts], default=lambda each: type(each).__name__
            ),
        }
        before = {name: notes.pop(name) for name in texts if name in notes}
        if not is_recorded:
            notes |= {name: hashlib.sha256(text.encode()).hexdigest() for name, text in texts.items()}
            if not before.items() <= notes.items():
                self.run.note_change("The prompts are not those that the run began with.")

    def _load_best(self) -> int:
        """Gives the policy its best weights, and returns the number of tokens that they were trained on."""
        best = self.run.folder.best
        if not distributed.broadcast(best.exists()):
            say("warning: the run ended before its first validation, so the last weights are exported.")
            return self.step
        with checkpoint.read(best) as (values, tensors, _):
            state.copy_into(state.trained_weights(self.agent.policy), state.from_under("weights", tensors))
        say(f"Exporting the best weights, from {values['training']['num_timesteps']} tokens")
        return values["training"]["num_timesteps"]


class TrainerJob(Job):
    """Trains a supervised trainer from `run.checkpoint`, or from the start, and measures its held-out examples."""

    step_column = UPDATES

    def __init__(self, run: Run, trainer: Trainer[Any]) -> None:
        super().__init__(run, trainer)
        self.trainer = trainer
        say(trainer.data_summary)
        # A new reward model gives every text the same score, so there is nothing to measure yet.
        is_at_start = not (run.checkpoint and trainer.updates)
        can_measure = trainer.held_out and not isinstance(trainer, RewardTrainer)
        before = trainer.evaluate() if can_measure and is_at_start else None
        if run.checkpoint:
            trainer.restore(run.checkpoint, new_data=run.accepts_changes)
        if before:
            trainer.notes["before"] = before

    @property
    def step(self) -> int:
        return self.trainer.steps

    @property
    def logged_step(self) -> int:
        return self.trainer.updates

    def learn(self, logger: Logger, after_step: Callable[[int], bool]) -> None:
        trainer, own_logger = self.trainer, self.trainer.logger
        trainer.logger = logger
        try:
            trainer.learn(progress_bar=True, should_stop=lambda: after_step(trainer.steps))
        finally:
            trainer.logger = own_logger

    def on_stop(self) -> None:
        """Exports the model so far, since a trainer's checkpoint holds none. A finished run's model stays."""
        folder = self.run.folder
        if not distributed.broadcast(folder.evaluation_file.exists()):
            with folder.replacing_model(self.export):
                say(f"The model so far is in {folder.model}.")

    def measure(self) -> dict[str, str]:
        trainer = self.trainer
        sides = {"before": trainer.notes.get("before"), "after": trainer.held_out and trainer.evaluate()}
        self.result = {
            "format": EVALUATION_FORMAT,
            "data": trainer.data_summary,
            "trained_on": len(trainer.examples),
            "held_out": len(trainer.held_out),
            "state": {"steps": trainer.updates},
            "warnings": self.run.record.changes,
            **{side: measures for side, measures in sides.items() if measures},
        }
        return {EVALUATION: json.dumps(self.result, indent=1)}


def shared_prompts(trained: Iterable[Prompt], measured: Iterable[Prompt]) -> int:
    """Counts the `measured` prompts that are among the `trained` ones. An env with no prompts has one blank."""

    def rows(prompts: Iterable[Prompt]) -> list[str]:
        given = [prompt for prompt in prompts if prompt.content or prompt.fields]
        return [json.dumps([prompt.content, prompt.fields], default=str) for prompt in given]

    seen = set(rows(trained))
    return sum(row in seen for row in rows(measured))
