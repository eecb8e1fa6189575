"""Opens a run folder to train in, and checks that a run which it holds is the one that is asked for."""

import dataclasses
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from textenv import distributed, migrations
from textenv.config.terminal import say
from textenv.core.user_code import user_lines
from textenv.errors import InputError, require
from textenv.runs import config as configs
from textenv.runs.config import Config
from textenv.runs.folder import RunFolder
from textenv.runs.record import Record, differences
from textenv.training import checkpoint
from textenv.training.budget import BUDGETS
from textenv.training.files import PathLike

# Options that say how a run is computed, and not what it learns.
MACHINE_OPTIONS = ("device", "sharding", "micro_batch_size", "activation_checkpointing")
AGENT_MACHINE_OPTIONS = (*MACHINE_OPTIONS, "verbose", "engine", "max_lag")
MACHINE_SETTINGS = (*MACHINE_OPTIONS, *(f"agent.{name}" for name in AGENT_MACHINE_OPTIONS))
# A resumed run may change these, and whatever lies under them.
CHANGEABLE = (
    *BUDGETS,
    *MACHINE_SETTINGS,
    *(f"validation.{name}" for name in ("stop_at", "patience", "export_best")),
    *("n_epochs", "eval_every", "export", "export_dtype", "checkpoints", "wandb", "report", "eval"),
)


@dataclasses.dataclass
class Run:
    """An open run folder.

    :param record: goes into each checkpoint, and is what a later start is compared with
    :param checkpoint: the one to go on from
    """

    folder: RunFolder
    config: Config
    record: Record
    accepts_changes: bool
    checkpoint: Path | None = None

    @classmethod
    @contextmanager
    def open(cls, out: PathLike, config: Config, resume: bool, accept_changes: bool) -> Iterator[Self]:
        """Locks the folder, and with `resume` finds the checkpoint to go on from."""
        distributed.start()
        folder = RunFolder(Path(out).absolute())  # Users' code may change the working directory.
        with distributed.failing_together(), exit_as_error(), folder.locked():
            run = None
            if distributed.rank() == 0:
                run = cls(folder, config, Record.of(config, folder.path), accept_changes)
                if not folder.holds_no_training():
                    if resume and folder.config.is_file():
                        run._resume()
                    else:
                        folder.check_free(f"Choose another folder, or add {run.flag('resume')}.")
            yield distributed.broadcast(run)  # type: ignore[misc]

    def flag(self, name: str) -> str:
        """Spells a switch for a message, as the user would write it."""
        return f"{name}=True" if self.config.get("python") else f"--{name}"

    def note_change(self, problem: str) -> None:
        """Refuses a changed input, unless changes are accepted. It then stays among the run's warnings."""
        require(self.accepts_changes, f"{problem} Put that back, or add {self.flag('accept_changes')}.")
        say(f"warning: {problem}")
        self.record.changes.append(problem)

    def _resume(self) -> None:
        """Finds the checkpoint to go on from, and compares the settings and files with those that it noted."""
        folder = self.folder
        saved = configs.read_file(folder.config)
        started_by = _started_by(saved)
        require(started_by == _started_by(self.config), f"{folder.path} is a run of `{started_by}`.")
        checkpoints = checkpoint.CheckpointFolder(folder.checkpoints)
        # A finished run whose last checkpoint was removed must not go back to its best one.
        last_resort = folder.best if checkpoints.saved() or not folder.has_results() else None
        self.checkpoint = checkpoints.newest_whole(last_resort)
        require(
            self.checkpoint or not folder.has_results(),
            f"{folder.path} has results but no checkpoint to go on from, and they are never overwritten.",
        )
        values = checkpoint.values_of(self.checkpoint) if self.checkpoint else {}
        if stored := values.get("training", values).get("notes", {}).get("run"):
            old = Record.stored(stored, folder.path)
        else:
            old = Record.of(saved, folder.path)
            if self.checkpoint:
                say("note: the checkpoint is of an earlier release, so edits since then are not checked.")
        if self.config.get("python"):
            # An option that the stored run lacks is newer than it, unless the caller has given it to the env.
            old.config = configs.merged(self.record.config | {"env": {}}, old.config)
        else:
            old.config = Record.plain(configs.with_defaults({"command": saved.get("command"), **old.config}))

        # The command that began a run goes on with it, although a default has changed since.
        self.config = min(
            migrations.readings_of(self.config),
            key=lambda each: len(differences(old, Record(Record.plain(each), None, {})).settings),
        )
        self.record.config = Record.plain(self.config)
        found = differences(old, self.record, CHANGEABLE)
        require(
            not found.settings,
            f"{folder.path} was started with {'; '.join(found.settings)}. Leave out the change, or undo it if "
            f"{folder.config} has been edited. A run with other settings needs another folder.",
        )
        found_at = f"(found on resuming at {self.checkpoint.stem if self.checkpoint else 'the start'})."
        self.record.changes = old.changes
        for change in found.inputs:
            self.note_change(f"The run began with {change} {found_at}")
        for note in found.notes:
            self.record.changes.append(f"{note} {found_at}")
            say(f"warning: {self.record.changes[-1]}")


@contextmanager
def exit_as_error() -> Iterator[None]:
    """Turns `exit()` in users' code into an error. It would end the program with status 0 and no message."""
    try:
        yield
    except SystemExit as error:
        lines = user_lines(traceback.walk_tb(error.__traceback__))
        raise InputError("\n".join([f"Your code called exit({error.code!r}).", *lines])) from error


def _started_by(config: Config) -> str:
    return "textenv.train" if config.get("python") else f"textenv {config.get('command', 'train')}"
