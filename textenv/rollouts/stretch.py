"""The logged metrics of enough rollouts to judge a run by."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

Row = Mapping[str, Any]

EPISODES_PER_STRETCH = 32


def episodes_in(row: Row) -> int:
    """Those that were scored. Earlier releases did not log it."""
    return row.get("rollout/episodes", EPISODES_PER_STRETCH)


def has_score(logged: Iterable[str]) -> bool:
    """With no scorer, the score is 0, and the reward comes from wrappers."""
    return any(name.startswith("rollout/scores/") for name in logged)


@dataclass(frozen=True)
class Stretch:
    """Means over the rollouts from `start` to `end`. What was not logged is NaN, which fails every comparison."""

    start: int
    end: int
    episodes: int
    score: float
    score_std: float
    best_score: float
    distinct_scores: float
    lowest_reward: float
    highest_reward: float
    tokens: float
    turns: float
    length: float
    length_unit: str
    distinct_pairs: float
    repeated_pairs: float
    capped: float
    kl_per_token: float

    @classmethod
    def of(cls, rows: Sequence[Row], start: int, end: int) -> Self:
        episodes = sum(map(episodes_in, rows))

        def each(name: str) -> list[float]:
            return [row.get(f"rollout/{name}", math.nan) for row in rows]

        def mean(values: list[float]) -> float:
            return sum(value * episodes_in(row) for value, row in zip(values, rows, strict=True)) / episodes

        has_scorer = has_score(rows[0])
        scores = each("score" if has_scorer else "ep_rew_mean")
        score = mean(scores)
        within = [0.0 if math.isnan(std) else std for std in each("score_std")]
        variances = [std**2 + (value - score) ** 2 for std, value in zip(within, scores, strict=True)]
        lowest, highest = each("reward_min"), each("reward_max")
        if math.isnan(lowest[0]) and has_scorer and not any(each("score_std")):
            lowest = highest = scores
        length_unit = "characters" if "rollout/characters" in rows[0] else "tokens"
        tokens = mean(each("ep_len_mean"))
        return cls(
            start=start,
            end=end,
            episodes=episodes,
            score=score,
            score_std=math.sqrt(mean(variances)) if has_scorer else (max(highest) - min(lowest)) / 4,
            best_score=float(max(each("score_max") if has_scorer else highest)),
            distinct_scores=mean(each("distinct_scores")),
            lowest_reward=min(lowest),
            highest_reward=max(highest),
            tokens=tokens,
            turns=mean([row.get("rollout/turns", 1) for row in rows]),
            length=mean(each("characters")) if length_unit == "characters" else tokens,
            length_unit=length_unit,
            distinct_pairs=mean(each("distinct_pairs")),
            repeated_pairs=mean(each("repeated_pairs")),
            capped=mean(each("capped_fraction")),
            kl_per_token=mean(each("kl")) / tokens,
        )

    @property
    def is_constant(self) -> bool:
        return self.highest_reward - self.lowest_reward <= 1e-9

    def gain_over(self, earlier: "Stretch") -> float:
        """The rise of the score, in standard errors."""
        variance = self.score_std**2 / self.episodes + earlier.score_std**2 / earlier.episodes
        return (self.score - earlier.score) / max(math.sqrt(variance), 1e-6)
