"""Group Relative Policy Optimization (Shao et al., 2024), with the variants of Dr. GRPO and DAPO."""

from typing import Any, Literal

import torch

from textenv.agents import losses
from textenv.agents.groups import GroupPolicyGradient
from textenv.envs.stack import EnvSource
from textenv.errors import unknown
from textenv.lm.loading import ModelSource
from textenv.rollouts.rollout import Rollout

LOSS_TYPES = ("grpo", "dapo", "dr_grpo")


class GRPO(GroupPolicyGradient):
    """An episode's advantage is its reward against its group's. The KL term is added unscaled.

    :param scale_rewards: divide by the group's standard deviation. Dr. GRPO does not.
    :param loss_type: what the loss is averaged over: "grpo" each episode's own tokens, then episodes;
        "dapo" all tokens of the minibatch; "dr_grpo" the token budget
    """

    def __init__(
        self,
        model: ModelSource,
        env: EnvSource,
        *,
        scale_rewards: bool = True,
        loss_type: Literal["grpo", "dapo", "dr_grpo"] = "grpo",
        **options: Any,
    ) -> None:
        if loss_type not in LOSS_TYPES:
            raise unknown("loss_type", loss_type, LOSS_TYPES)
        self.scale_rewards = scale_rewards
        self.loss_type = loss_type
        super().__init__(model, env, **options)

    def advantages(self, rollout: Rollout) -> torch.Tensor:
        counted = self._counted(rollout)
        task = losses.group_centered(rollout.task_returns, counted)
        if self.scale_rewards:
            std = losses.group_std(rollout.task_returns, counted)
            task = torch.where(std > 0, task / std, 0.0)
        return task[:, None] + losses.group_centered(losses.returns_to_go(rollout.kl_rewards), counted)

    def token_weights(self, batch: Rollout) -> torch.Tensor:
        if self.loss_type == "grpo":
            return losses.episode_mean_weights(batch.mask)
        if self.loss_type == "dr_grpo":
            return losses.budget_weights(batch.mask, self.policy.rules.max_new_tokens)
        return losses.token_mean_weights(batch.mask)
