"""A run's TensorBoard files, written so that a resumed run leaves each step once."""

from pathlib import Path
from typing import Any

from stable_baselines3.common import logger
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.summary.writer.record_writer import RecordWriter

from textenv.training.files import atomically


class TensorBoardEvents(logger.TensorBoardOutputFormat):
    """A validation dumps the metrics a second time at its step. Only the new ones are written."""

    def __init__(self, folder: Path) -> None:
        super().__init__(str(folder))
        self._last_steps: dict[str, int] = {}

    def write(
        self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0
    ) -> None:
        new = {key: value for key, value in key_values.items() if self._last_steps.get(key) != step}
        self._last_steps |= dict.fromkeys(new, step)
        super().write(new, {key: key_excluded[key] for key in new}, step)


def drop_events_after(step: int, folder: Path) -> None:
    """Not the writer's `purge_step`, which leaves them in the file for every other reader to find."""
    for path in folder.glob("events.out.tfevents.*"):
        events = list(LegacyEventFileLoader(str(path)).Load())
        kept = [event for event in events if event.step <= step]
        if len(kept) < len(events):
            with atomically(path) as new, new.open("wb") as file:
                for event in kept:
                    RecordWriter(file).write(event.SerializeToString())
