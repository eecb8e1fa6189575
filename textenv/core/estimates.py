"""Means with intervals, from resampling prompts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, TypedDict

import numpy as np

RESAMPLES = 2000


class Estimate(TypedDict):
    """A mean and its 95% interval."""

    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class ByPrompt:
    """Sums and counts for each prompt. Samples of one prompt are alike, so intervals resample prompts."""

    sums: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, values: Sequence[Sequence[float]]) -> Self:
        """A NaN, which a scorer that skipped an episode leaves, is not counted."""
        rows = [[value for value in row if not math.isnan(value)] for row in values]
        return cls(np.array([sum(row) for row in rows], float), np.array([len(row) for row in rows], float))

    def resampled_means(self) -> np.ndarray:
        """The mean, then its bootstrap. Every measure gets the same draws, so differences are paired."""
        size = len(self.sums)
        draws = np.random.default_rng(0).multinomial(size, np.full(size, 1 / size), RESAMPLES)
        draws = np.vstack([np.ones(size), draws])
        with np.errstate(invalid="ignore"):
            return (draws @ self.sums) / (draws @ self.counts)


def estimate(means: np.ndarray) -> Estimate | None:
    """None if nothing could be measured."""
    if np.isnan(means[0]):
        return None
    low, high = np.nanpercentile(means[1:], [2.5, 97.5])
    return {"mean": float(means[0]), "low": float(low), "high": float(high)}
