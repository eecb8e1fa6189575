"""What a run leaves on disk."""

import math
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
from stable_baselines3.common import logger

from textenv import distributed
from textenv.cli import logs
from textenv.cli.terminal import say
from textenv.errors import InputError, require
from textenv.evaluation.episodes import EpisodeFile, json_object
from textenv.evaluation.progress import STEP, UPDATES, ProgressLines, read_rows, rewind_rows
from textenv.evaluation.run import EPISODES
from textenv.training.files import LEFTOVERS, atomically, remove_leftovers

LOCK = ".lock"


@dataclass(frozen=True)
class RunFolder:
    """Of several processes, only the first writes."""

    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def best(self) -> Path:
        return self.checkpoints / "best.zip"

    @property
    def evaluation_file(self) -> Path:
        return self.path / "eval.json"

    @property
    def progress_file(self) -> Path:
        return self.path / "progress.jsonl"

    def has_results(self) -> bool:
        return self.model.exists() or self.evaluation_file.exists()

    def holds_no_training(self) -> bool:
        """Whether this is a run that ended before it had anything to keep, so that any run may take its place."""
        has_checkpoint = any(self.checkpoints.glob("[!.]*"))
        is_blank = self.progress_file.is_file() and not any(row.get(UPDATES) for row in self.progress())
        return is_blank and not has_checkpoint and not self.has_results()

    def check_free(self, advice: str = "Choose another --out.") -> None:
        # What a run that was killed in its first moments leaves is of no use to anyone.
        litter = {self.path / LOCK, *self.path.glob(LEFTOVERS)}
        is_free = not self.path.exists() or (self.path.is_dir() and set(self.path.iterdir()) <= litter)
        require(is_free, f"{self.path} already exists, and a run is never overwritten. {advice}")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs out. The system releases the lock of a process that is killed."""
        if distributed.rank() > 0:
            yield
            return
        is_new = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / LOCK)
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout as error:
            raise InputError(
                f"Another run is writing to {self.path}. Wait for it, or choose another --out."
            ) from error
        try:
            yield
        finally:
            lock.release()
            (self.path / LOCK).unlink(missing_ok=True)
            if is_new and not any(self.path.iterdir()):
                self.path.rmdir()

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """For a new run."""
        if distributed.rank() == 0:
            self.check_free()
        with self.locked():
            if distributed.rank() == 0:  # Again, now that no other run can come between.
                self.check_free()
            yield

    def write(self, path: Path, text: str) -> None:
        """The file is never half written."""
        if distributed.rank() == 0:
            with atomically(path) as new:
                new.write_text(text, encoding="utf-8")

    def rewind(self, step: int, counter: str = STEP) -> None:
        """Forgets the metrics and the episodes after `step`, and what a kill left half written."""
        if distributed.rank() == 0:
            for folder in (self.path, self.checkpoints, self.path / "tensorboard"):
                remove_leftovers(folder)
            logs.drop_events_after(step, self.path / "tensorboard")
            for damage in self._damage():
                say(f"warning: {damage}")
            rewind_rows(self.progress_file, step, counter)
            EpisodeFile(self.path / EPISODES).rewind(step)

    @contextmanager
    def replacing_model(self, export: Callable[[Path], None]) -> Iterator[dict[str, str]]:
        """Exports, and gives a dict to fill with the texts of the files that describe the export, by name.

        Earlier results stay, and stay together, until all of the new ones are on disk.
        """
        scratch = self.path / ".results.partial"
        is_first = distributed.broadcast(not self.has_results())
        texts: dict[str, str] = {}
        try:
            export(self.model if is_first else scratch / "model")
            yield texts
            if distributed.rank() == 0:
                for name, text in texts.items():
                    self.write(scratch / name, text)
                if not is_first:
                    if self.model.exists():
                        self.model.rename(scratch / "old")
                    (scratch / "model").rename(self.model)
                for name in texts:
                    (scratch / name).replace(self.path / name)
        finally:
            if distributed.rank() == 0:
                if (scratch / "old").exists() and not self.model.exists():
                    (scratch / "old").rename(self.model)
                shutil.rmtree(scratch, ignore_errors=True)

    def logger(self, verbose: bool = False) -> logger.Logger:
        if distributed.rank() > 0:
            return logger.Logger(None, [])
        outputs: list[logger.KVWriter] = [
            logs.TensorBoardEvents(self.path / "tensorboard"),
            ProgressLines(self.progress_file),
            *([logger.HumanOutputFormat(sys.stdout)] if verbose else []),
        ]
        return logger.Logger(str(self.path), outputs)

    def trained_model(self) -> Path:
        saved = sorted(self.checkpoints.glob("step_*.zip"))
        advice = f" Resume it, or name its checkpoint: {saved[-1]}" if saved else ""
        require(
            self.model.is_dir(),
            f"{self.path} has no model/ folder: that run did not finish training.{advice}",
        )
        return self.model

    def evaluation(self) -> dict[str, Any]:
        require(self.evaluation_file.is_file(), f"{self.path} is not a finished run: it has no eval.json.")
        result = json_object(self.evaluation_file.read_bytes())
        require(result, f"{self.evaluation_file} is damaged. Resuming the run measures it again.")
        return result

    def progress(self) -> list[dict[str, Any]]:
        return [row for row in read_rows(self.progress_file) if row]

    def exported_state(self) -> dict[str, Any]:
        """What eval.json says of the weights in model/. Earlier releases did not say."""
        text = self.evaluation_file.read_bytes() if self.evaluation_file.is_file() else b""
        return json_object(text).get("state", {})

    def exported_progress(self) -> list[dict[str, Any]]:
        """The metrics up to the export. A run may have trained on since, and not have finished."""
        end = self.exported_state().get("trained_tokens", math.inf)
        return [row for row in self.progress() if row.get(STEP, 0) <= end]

    def cautions(self) -> list[str]:
        """What whoever reads the export or its figures should know."""
        state = self.exported_state()
        counter, unit = (UPDATES, "steps") if "steps" in state else (STEP, "tokens")
        reached = max((row.get(counter, 0) for row in self.progress()), default=0)
        if reached <= state.get("steps", state.get("trained_tokens", math.inf)):
            return self._damage()
        unfinished = (
            f"{self.path} has trained on to {reached} {unit} and has not finished. Its model and its figures "
            f"are those at {state[unit]} {unit}. --resume finishes it."
        )
        return [*self._damage(), unfinished]

    def _damage(self) -> list[str]:
        rows = read_rows(self.progress_file)
        lines = ", ".join([str(number) for number, row in enumerate(rows, 1) if not row][:10])
        return [f"{self.progress_file} is damaged at line {lines}, which is left out."] if lines else []
