"""`progress.jsonl`: a run's metrics, written so that a resumed run leaves each step once."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from stable_baselines3.common import logger

from textenv.evaluation.episodes import json_object
from textenv.training.files import atomically

STEP, SECONDS, UPDATES, ROLLOUTS = (
    "time/total_timesteps",
    "time/time_elapsed",
    "train/n_updates",
    "time/rollouts",
)

Row = dict[str, Any]


class ProgressLines(logger.JSONOutputFormat):
    """Goes on from the lines, and the clock, of a run that is resumed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._seconds_before = max((row.get(SECONDS, 0) for row in read_rows(path)), default=0)
        self.file = path.open("a", encoding="utf-8")

    def write(
        self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0
    ) -> None:
        clock = {SECONDS: key_values[SECONDS] + self._seconds_before} if SECONDS in key_values else {}
        super().write(key_values | clock, key_excluded, step)


def read_rows(path: Path) -> list[Row]:
    """A damaged line gives an empty row."""
    text = path.read_bytes() if path.exists() else b""
    # What follows the last line end is a line that a kill cut off.
    return [json_object(line) for line in text.split(b"\n")[:-1]]


def rewind_rows(path: Path, step: int, counter: str = STEP) -> None:
    """Forgets the rows after `step`, and the damaged ones."""
    kept = [row for row in read_rows(path) if row and row.get(counter, 0) <= step]
    with atomically(path) as new:
        new.write_text("".join(f"{json.dumps(row)}\n" for row in kept), encoding="utf-8")


def by_rollout(rows: Iterable[Mapping[str, Any]]) -> dict[int, Row]:
    """A validation's row joins that of its rollout. Earlier releases did not number them."""
    rollouts: dict[int, Row] = {}
    number = 0
    for row in filter(None, rows):
        if number and row.get(STEP) == rollouts[number].get(STEP):
            rollouts[number] = {**row, **rollouts[number]}
        else:
            number = max(number + 1, row.get(ROLLOUTS, 0))
            rollouts[number] = dict(row)
    return rollouts
