"""One played episode."""

from dataclasses import dataclass, field

from textenv.core.transcript import Transcript
from textenv.envs.info import EpisodeInfo, is_skipped
from textenv.lm.token_sets import TokenSet


@dataclass
class Trajectory:
    """A transcript, and in each list an item for each of its actions.

    :param log_probs: under the distribution that was sampled, which `allowed` restricts
    :param values: the critic's; empty without one
    :param rewards: as `step` returned them, without the KL penalty
    :param info: that of the last step
    :param cut_short: it was truncated, so `final_value` stands for what would have followed
    :param group: episodes of a rollout that share this number were dealt their prompt together
    :param version: the optimiser steps that the sampled policy had taken
    :param importance: if an engine sampled, the learner's probability over the engine's, capped.
        `log_probs` are then the learner's.
    """

    transcript: Transcript
    log_probs: list[float] = field(default_factory=list)
    allowed: list[TokenSet | None] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    info: EpisodeInfo = field(default_factory=EpisodeInfo)
    cut_short: bool = False
    final_value: float = 0.0
    group: int = 0
    version: int = 0
    importance: list[float] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.transcript.actions)

    @property
    def skipped(self) -> bool:
        """A scorer gave it no score, so nothing is learned from it."""
        return is_skipped(self.info)

    @property
    def kl_rewards(self) -> list[float]:
        """Each action's share of the KL penalty."""
        return self.info["kl_terms"][: len(self)].tolist() if "kl_terms" in self.info else [0.0] * len(self)
