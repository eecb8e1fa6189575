"""The files in which a run logs what it did, and `RunLog`, which reads them for a report."""

import dataclasses
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from stable_baselines3.common import logger

from textenv import migrations
from textenv.config.keys import redact
from textenv.errors import require
from textenv.evaluation.episodes import EpisodeFile, StoredEpisode, json_object
from textenv.rollouts.health import Alarm, Expectations, HealthCheck, has_score
from textenv.rollouts.metrics import repeated_pairs
from textenv.scorers import toxicity
from textenv.training.files import atomically

FORMAT_VERSION = 1
RUN_INFO = "run.json"
PROGRESS = "progress.jsonl"
EPISODES = "episodes.jsonl"
EVALUATION = "eval.json"
SAMPLES = "samples.jsonl"
PAGE = "report.html"
STEP = "time/total_timesteps"
SECONDS = "time/time_elapsed"
UPDATES = "train/n_updates"

Row = dict[str, Any]
Line = Sequence[tuple[float, float]]


class ProgressLines(logger.JSONOutputFormat):
    """Appends to `progress.jsonl`. A resumed run goes on from its lines and its clock."""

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
    """Reads `progress.jsonl`. A damaged line gives an empty row."""
    text = path.read_bytes() if path.exists() else b""
    # What follows the last line end is a line that a kill cut off.
    return [json_object(line) for line in text.split(b"\n")[:-1]]


def rewind_rows(path: Path, step: int, counter: str = STEP) -> None:
    """Removes the rows after `step`, and the damaged ones."""
    kept = [row for row in read_rows(path) if row and row.get(counter, 0) <= step]
    with atomically(path) as new:
        new.write_text("".join(f"{json.dumps(row)}\n" for row in kept), encoding="utf-8")


def by_rollout(rows: Iterable[Mapping[str, Any]]) -> dict[int, Row]:
    """Numbers the rows by rollout. A validation's row joins that of its rollout."""
    rollouts: dict[int, Row] = {}
    number = 0
    for row in map(migrations.progress_row, filter(None, rows)):
        if number and row.get(STEP) == rollouts[number].get(STEP):
            rollouts[number] = row | rollouts[number]
        else:
            number = max(number + 1, row.get("time/rollouts", 0))
            rollouts[number] = row
    return rollouts


@dataclass(frozen=True)
class RunInfo:
    """What was run: the contents of `run.json`.

    :param settings: nested as in `config.yaml`
    :param weights: of the reward's terms
    :param is_relative: the reward compares samples with each other, so its mean shows no progress
    """

    title: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    weights: Mapping[str, float] = field(default_factory=dict)
    expected: Expectations = field(default_factory=Expectations)
    is_relative: bool = False

    @classmethod
    def read(cls, folder: Path, config: Mapping[str, Any] | None = None) -> Self:
        """Reads `run.json`, which may be missing or damaged. `config` replaces the settings that it holds."""
        stored = _read_object(folder / RUN_INFO)
        version = stored.get("format", FORMAT_VERSION)
        is_known = version in range(FORMAT_VERSION + 1)
        require(is_known, f"{folder / RUN_INFO} has the newer format {version}. Upgrade textenv.")
        if config is not None:
            stored = (stored or migrations.run_info(config)) | {"title": title_of(config), "settings": config}
        known = {each.name: stored[each.name] for each in dataclasses.fields(cls) if each.name in stored}
        known["expected"] = Expectations(**stored.get("expected", {}))
        return cls(**known)

    def write(self, folder: Path) -> None:
        stored = {"format": FORMAT_VERSION, **vars(self), "expected": vars(self.expected)}
        stored |= {"title": redact(self.title), "settings": redact(self.settings)}
        with atomically(folder / RUN_INFO) as new:
            new.write_text(json.dumps(stored, indent=1, default=str), encoding="utf-8")


@dataclass(frozen=True)
class RunLog:
    """All that a report shows of a run.

    :param result: that of an evaluation; empty before there has been one
    :param name: that of the run's folder
    """

    info: RunInfo
    progress: Sequence[Mapping[str, Any]] = ()
    result: Mapping[str, Any] = field(default_factory=dict)
    episode_file: EpisodeFile | None = None
    name: str = ""
    is_training: bool = False

    @classmethod
    def read(cls, folder: Path, config: Mapping[str, Any] | None = None) -> Self:
        """Reads whichever of the files `folder` holds. Nothing that `config` names is imported."""
        progress, result = read_rows(folder / PROGRESS), _read_object(folder / EVALUATION)
        episodes = EpisodeFile(folder / EPISODES)
        return cls(RunInfo.read(folder, config), progress, result, episodes, folder.resolve().name)

    @cached_property
    def rollouts(self) -> dict[int, Row]:
        """The metrics of each, by its number."""
        rollouts = by_rollout(self.progress)
        for row in rollouts.values():
            if texts := row.get("episodes"):  # A migrated row, whose few texts stand in for tokens.
                row["rollout/repeated_pairs"] = repeated_pairs(each["text"].split() for each in texts)
        return rollouts

    @cached_property
    def health(self) -> HealthCheck:
        health = HealthCheck(self.info.expected)
        health.recall(self.rollouts.items())
        if not self.is_training:
            health.finish()
        return health

    @property
    def alarms(self) -> list[Alarm]:
        return self.health.alarms

    @cached_property
    def metrics(self) -> list[str]:
        """The names of all that was logged."""
        return list(dict.fromkeys(name for row in self.rollouts.values() for name in row))

    @property
    def terms(self) -> list[str]:
        prefix = "rollout/scores/"
        return [name.removeprefix(prefix) for name in self.metrics if name.startswith(prefix)]

    @property
    def tasks(self) -> list[str]:
        """The names of those in a mix."""
        matches = (re.fullmatch("rollout/tasks/(.+)/score", name) for name in self.metrics)
        return [found[1] for found in matches if found]

    @property
    def is_relative(self) -> bool:
        return self.info.is_relative or bool(self.result.get("relative_terms"))

    @property
    def score_name(self) -> str:
        return "rollout/score" if has_score(self.metrics) else "rollout/ep_rew_mean"

    def line(self, name: str) -> Line:
        """Returns a logged value against the number of its rollout."""
        return [(number, row[name]) for number, row in self.rollouts.items() if row.get(name) is not None]

    def episodes(self, rollouts: Iterable[int]) -> dict[int, list[StoredEpisode]]:
        """Returns those that were kept of each rollout, marked for whether a page should fold them."""
        rows = {number: self.rollouts[number] for number in rollouts}
        steps = {number: row.get(STEP, 0) for number, row in rows.items()}
        stored = self.episode_file.read(steps.values()) if self.episode_file else {}
        kept = {number: stored.get(steps[number]) or row.get("episodes", []) for number, row in rows.items()}
        for number, episodes in kept.items():
            for episode in episodes:
                task = f"tasks/{episode['task']}/" if episode.get("task") else ""
                is_measured = f"rollout/{task}scores/{toxicity.TERM}" in self.metrics
                # An episode with no term of its own may be toxic. No scorer has read the prompts.
                term = episode.get("scores", {}).get(toxicity.TERM) or 0
                is_toxic = is_measured and toxicity.is_toxic({toxicity.TERM: term})
                episode |= {"rollout": number, "toxic": is_toxic, "toxic_prompt": is_measured}
        return kept


def title_of(settings: Mapping[str, Any]) -> str:
    return f"{settings['model']} on {settings['env']['id']}"


def _read_object(path: Path) -> dict[str, Any]:
    return json_object(path.read_bytes()) if path.is_file() else {}
