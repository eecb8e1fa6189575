"""Policy gradients without a critic: episodes on the same prompt are each other's baseline."""

from typing import Any

import torch

from textenv.agents import losses
from textenv.agents.policy_gradient import Outputs, PolicyGradient
from textenv.envs.stack import EnvSource
from textenv.errors import require, require_positive
from textenv.lm.loading import ModelSource
from textenv.rollouts.rollout import Rollout


class GroupPolicyGradient(PolicyGradient):
    """In a rollout, each `group_size` episodes in a row share their prompt.

    :param group_size: episodes for each prompt
    :param clip_range: how far a token's probability ratio may leave 1 before it stops being pushed
    :param clip_range_high: another bound for rising ratios, as in DAPO
    """

    def __init__(
        self,
        model: ModelSource,
        env: EnvSource,
        *,
        group_size: int = 8,
        clip_range: float = 0.2,
        clip_range_high: float | None = None,
        **options: Any,
    ) -> None:
        require(
            group_size >= 2, f"group_size must be at least 2, not {group_size}: one episode has no baseline."
        )
        require_positive(clip_range=clip_range, clip_range_high=clip_range_high)
        self.group_size = group_size
        self.clip_range = clip_range
        self.clip_range_high = clip_range_high
        super().__init__(model, env, **options)

    def loss(self, batch: Rollout, now: Outputs) -> torch.Tensor:
        return self.clipped_loss(batch, now, self.clip_range, self.clip_range_high or self.clip_range)

    def _counted(self, rollout: Rollout) -> torch.Tensor:
        """The episodes that have a score: [groups, group_size]."""
        return rollout.mask.any(1).view(-1, self.group_size)

    def _record_update(self, rollout: Rollout) -> None:
        super()._record_update(rollout)
        flat = losses.group_std(rollout.task_returns, self._counted(rollout)) == 0
        self.logger.record("train/flat_group_fraction", flat.float().mean().item())

    def _shuffled(self, rollout: Rollout) -> list[int]:
        # Whole groups, so that a minibatch reads each prompt once.
        groups = self.random.permutation(len(rollout) // self.group_size).tolist()
        return [group * self.group_size + member for group in groups for member in range(self.group_size)]

    @property
    def _group_size(self) -> int:
        return self.group_size
