"""What is known of a run, as a report reads it from the run's folder."""

import ast
import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from textenv.core.transcript import Transcript
from textenv.errors import require
from textenv.evaluation.episodes import Episode, EpisodeFile, json_object
from textenv.evaluation.page import Line
from textenv.evaluation.progress import STEP, Row, by_rollout, read_rows
from textenv.rollouts.health import Alarm, Expectations, HealthCheck
from textenv.rollouts.metrics import repeated_pairs
from textenv.rollouts.stretch import has_score
from textenv.scorers import toxicity
from textenv.training.files import atomically

FORMAT_VERSION = 1
SETUP, PROGRESS, EPISODES, EVALUATION, PAGE = (
    "run.json",
    "progress.jsonl",
    "episodes.jsonl",
    "eval.json",
    "report.html",
)
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_LOGGED_SAMPLE = re.compile(rf"^ *\[(-?[\d.]+)\] ({_QUOTED}) -> ({_QUOTED})$", re.MULTILINE)


@dataclass(frozen=True)
class Setup:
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
    def read(cls, folder: Path) -> Self | None:
        """None if the file is missing or damaged."""
        path = folder / SETUP
        stored = json_object(path.read_bytes()) if path.is_file() else {}
        version = stored.get("format", FORMAT_VERSION)
        require(
            version in range(FORMAT_VERSION + 1), f"{path} has the newer format {version}. Upgrade textenv."
        )
        known = {each.name: stored[each.name] for each in dataclasses.fields(cls) if each.name in stored}
        if "expected" not in known:
            return None
        known["expected"] = Expectations(**known["expected"])
        return cls(**known)

    def write(self, folder: Path) -> None:
        stored = {"format": FORMAT_VERSION, **vars(self), "expected": vars(self.expected)}
        with atomically(folder / SETUP) as new:
            new.write_text(json.dumps(stored, indent=1, default=str), encoding="utf-8")


@dataclass(frozen=True)
class Run:
    """`result` is that of an evaluation, and is empty before there has been one."""

    setup: Setup
    progress: Sequence[Mapping[str, Any]] = ()
    result: Mapping[str, Any] = field(default_factory=dict)
    episode_file: EpisodeFile | None = None
    is_training: bool = False

    @classmethod
    def read(cls, folder: Path, setup: Setup, is_training: bool = False) -> Self:
        evaluation = folder / EVALUATION
        result = json_object(evaluation.read_bytes()) if evaluation.is_file() else {}
        return cls(setup, read_rows(folder / PROGRESS), result, EpisodeFile(folder / EPISODES), is_training)

    @cached_property
    def rollouts(self) -> dict[int, Row]:
        """The metrics of each, by its number."""
        rollouts = by_rollout(self.progress)
        for row in rollouts.values():
            if "rollout/repeated_pairs" not in row and (samples := _logged_samples(row)):
                # An earlier release did not log it, so the words of its few samples stand in for tokens.
                words = [Transcript.of((), list(map(hash, each["text"].split()))) for each in samples]
                row["rollout/repeated_pairs"] = repeated_pairs(words)
        return rollouts

    @cached_property
    def alarms(self) -> list[Alarm]:
        health = HealthCheck(self.setup.expected)
        health.recall(self.rollouts.items())
        if not self.is_training:
            health.finish()
        return health.alarms

    @cached_property
    def names(self) -> list[str]:
        """Of all that was logged."""
        return list(dict.fromkeys(name for row in self.rollouts.values() for name in row))

    @property
    def terms(self) -> list[str]:
        return [
            name.removeprefix("rollout/scores/") for name in self.names if name.startswith("rollout/scores/")
        ]

    @property
    def is_relative(self) -> bool:
        return self.setup.is_relative or bool(self.result.get("relative_terms"))

    @property
    def score_name(self) -> str:
        return "rollout/score" if has_score(self.names) else "rollout/ep_rew_mean"

    def line(self, name: str) -> Line:
        """A logged value against the number of its rollout."""
        return [(number, row[name]) for number, row in self.rollouts.items() if row.get(name) is not None]

    def episodes(self, rollout: int) -> list[Episode]:
        """Those that were kept. An earlier release logged the text of a few, and nothing of their tokens."""
        row = self.rollouts[rollout]
        kept = self.episode_file.read(row.get(STEP, 0)) if self.episode_file else []
        if not kept and "rollout/episodes" not in row:
            kept = _logged_samples(row)
        is_measured = toxicity.TERM in self.terms
        for episode in kept:
            term = episode.get("scores", {}).get(toxicity.TERM)
            # An episode with no term of its own may be toxic. No scorer has read the prompts.
            episode["toxic"] = is_measured and (term is None or toxicity.is_toxic({toxicity.TERM: term}))
            episode["toxic_prompt"] = is_measured
            episode["rollout"] = rollout
        return kept


def _logged_samples(row: Row) -> list[Episode]:
    samples = []
    for score, prompt, text in _LOGGED_SAMPLE.findall(row.get("rollout/samples", "")):
        with suppress(ValueError, SyntaxError):  # A damaged one.
            samples.append(
                {"prompt": ast.literal_eval(prompt), "text": ast.literal_eval(text), "score": float(score)}
            )
    return samples
