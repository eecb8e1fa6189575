"""What a run leaves on disk."""

import json
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
from stable_baselines3.common import logger

from textenv import distributed
from textenv.errors import InputError, require
from textenv.evaluation.report import report
from textenv.training.files import LEFTOVERS, atomically, remove_leftovers

LOCK = ".lock"
STEP, SECONDS = "time/total_timesteps", "time/time_elapsed"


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
        """Forgets the metrics after `step`, and what a kill left half written."""
        if distributed.rank() == 0:
            for folder in (self.path, self.checkpoints):
                remove_leftovers(folder)
            kept = [row for row in self.progress() if row.get(counter, 0) <= step]
            self.write(self.progress_file, "".join(f"{json.dumps(row)}\n" for row in kept))

    def remove_results(self) -> None:
        """Those of a shorter run, which has since been trained on. Its checkpoint has been saved."""
        if distributed.rank() == 0:
            for path in (self.evaluation_file, self.path / "report.html"):
                path.unlink(missing_ok=True)
            if self.model.exists():
                shutil.rmtree(self.model.rename(self.path / ".model.partial"))

    def logger(self, verbose: bool = False) -> logger.Logger:
        if distributed.rank() > 0:
            return logger.Logger(None, [])
        seconds = max((row.get(SECONDS, 0) for row in self.progress()), default=0)
        outputs: list[logger.KVWriter] = [
            logger.TensorBoardOutputFormat(str(self.path / "tensorboard")),
            _ProgressLines(self.progress_file, seconds),
            *([logger.HumanOutputFormat(sys.stdout)] if verbose else []),
        ]
        return logger.Logger(str(self.path), outputs)

    def trained_model(self) -> Path:
        require(self.model.is_dir(), f"{self.path} has no model/ folder: that run did not finish training.")
        return self.model

    def evaluation(self) -> dict[str, Any]:
        require(self.evaluation_file.is_file(), f"{self.path} is not a finished run: it has no eval.json.")
        return _json(self.evaluation_file.read_bytes(), self.evaluation_file)

    def progress(self) -> list[dict[str, Any]]:
        text = self.progress_file.read_text(encoding="utf-8") if self.progress_file.exists() else ""
        # What follows the last line end is a line that a kill cut off.
        return [_json(line, self.progress_file) for line in text.split("\n")[:-1]]

    def write_evaluation(self, title: str, result: dict[str, Any], progress: list[dict[str, Any]]) -> None:
        self.write(self.path / "report.html", report(title, result, progress))
        self.write(self.evaluation_file, json.dumps(result, indent=1))


class _ProgressLines(logger.JSONOutputFormat):
    """Goes on from the lines, and the clock, of a run that is resumed."""

    def __init__(self, path: Path, seconds_before: float) -> None:
        self.file = path.open("a", encoding="utf-8")
        self._seconds_before = seconds_before

    def write(
        self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0
    ) -> None:
        clock = {SECONDS: key_values[SECONDS] + self._seconds_before} if SECONDS in key_values else {}
        super().write(key_values | clock, key_excluded, step)


def _json(text: str | bytes, path: Path) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from error
