"""REINFORCE Leave-One-Out (Ahmadian et al., 2024)."""

import torch

from textenv.agents import losses
from textenv.agents.groups import GroupPolicyGradient
from textenv.rollouts.rollout import Rollout


class RLOO(GroupPolicyGradient):
    """The baseline is the mean of the group's other episodes, and nothing is scaled, so there is no bias."""

    def advantages(self, rollout: Rollout) -> torch.Tensor:
        counted = self._counted(rollout)
        size = counted.sum(1).repeat_interleave(self.group_size)[:, None]
        returns = rollout.task_returns[:, None] + losses.returns_to_go(rollout.kl_rewards)
        return losses.group_centered(returns, counted) * size / (size - 1).clamp(min=1)

    def token_weights(self, batch: Rollout) -> torch.Tensor:
        return losses.budget_weights(batch.mask, self.policy.rules.max_actions)
