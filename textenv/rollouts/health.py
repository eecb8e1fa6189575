"""Warns about runs whose reward curve would hide that they have gone wrong."""

import itertools
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from textenv import distributed
from textenv.errors import TrainingWarning
from textenv.rollouts.trajectory import Trajectory

EPISODES_PER_CHECK = 32
COLLAPSED_SHARE = 0.5
RUNAWAY_NATS_PER_TOKEN = 1.0


class EpisodeStats(NamedTuple):
    characters: float
    distinct_pairs: float
    kl_per_token: float


class HealthCheck:
    """Compares each stretch of episodes with the first. Each warning is given once."""

    def __init__(self, open_ended: bool) -> None:
        # How many episodes ran into the budget, until one ends by itself.
        self._all_capped: int | None = None if open_ended else 0
        self._waiting: list[Trajectory] = []
        self._first: EpisodeStats | None = None
        self._given: set[str] = set()

    def observe(self, episodes: Sequence[Trajectory]) -> None:
        if self._all_capped is not None:
            self._all_capped = self._all_capped + len(episodes) if _capped(episodes) else None
            self._check_endings(4 * EPISODES_PER_CHECK)
        if all(episode.skipped for episode in episodes):
            detail = f"a scorer skipped all {len(episodes)} episodes of a rollout. Check it."
            self._warn("Nothing scored", detail)
        self._waiting += [episode for episode in episodes if not episode.skipped]
        if len(self._waiting) >= EPISODES_PER_CHECK:
            self._check()

    def finish(self) -> None:
        """A run too short for a whole stretch is still checked once."""
        self._check_endings(2)
        if self._first is None and len(self._waiting) > 1:
            self._check()

    def _check(self) -> None:
        episodes, self._waiting = self._waiting, []
        now = _stats(episodes)
        first = self._first = self._first or now
        rewards = [sum(episode.rewards) for episode in episodes]
        if np.ptp(rewards) <= 1e-9:
            self._warn(
                "Constant reward",
                f"the last {len(episodes)} episodes all got {rewards[0]:.4g}, so there is nothing to learn from. "
                f"Check the scorer, or raise {'max_new_tokens' if _capped(episodes) else 'sampling.temperature'}.",
            )
        advice = "Raise kl_coef or lower learning_rate."
        if now.characters < COLLAPSED_SHARE * first.characters:
            change = f"from {first.characters:.0f} to {now.characters:.0f}"
            self._warn("Length collapse", f"characters per completion fell {change}. {advice}")
        if now.distinct_pairs < COLLAPSED_SHARE * first.distinct_pairs:
            change = f"from {first.distinct_pairs:.0%} to {now.distinct_pairs:.0%}"
            self._warn("Diversity collapse", f"distinct token pairs fell {change}. {advice}")
        if now.kl_per_token > first.kl_per_token + RUNAWAY_NATS_PER_TOKEN:
            distance = f"{now.kl_per_token:.1f} nats per token"
            self._warn("Runaway KL", f"the policy is {distance} from its reference. {advice}")

    def _check_endings(self, enough: int) -> None:
        if (self._all_capped or 0) >= enough:
            self._warn(
                "No completion finishes",
                f"all {self._all_capped} ran into the token budget. "
                "If they are meant to end by themselves, raise max_new_tokens or set stop_strings.",
            )

    def _warn(self, title: str, detail: str) -> None:
        if title not in self._given and distributed.rank() == 0:
            self._given.add(title)
            warnings.warn(f"{title}: {detail}", TrainingWarning, stacklevel=2)


def _capped(episodes: Sequence[Trajectory]) -> bool:
    return all(episode.info.get("finish_reason") == "length" for episode in episodes)


def _stats(episodes: Sequence[Trajectory]) -> EpisodeStats:
    texts = [episode.info.get("completion", "") for episode in episodes]
    completions = [episode.transcript.completion for episode in episodes]
    pairs = [pair for ids in completions for pair in itertools.pairwise((None, *ids))]
    measured = [(episode.info["kl"], len(episode)) for episode in episodes if "kl" in episode.info]
    return EpisodeStats(
        characters=float(np.mean([len("".join(text.split())) for text in texts])),
        distinct_pairs=len(set(pairs)) / len(pairs),
        kl_per_token=sum(kl for kl, _ in measured) / max(1, sum(tokens for _, tokens in measured)),
    )
