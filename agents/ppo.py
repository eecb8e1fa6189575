"""Proximal Policy Optimization (Schulman et al., 2017)."""

from typing import Any

import torch

from textenv.agents.actor_critic import ActorCritic
from textenv.agents.policy_gradient import Outputs
from textenv.agents.rollout import Rollout
from textenv.errors import require
from textenv.lm.loading import ModelSource


class PPO(ActorCritic):
    """PPO on whole episodes, with one forward pass for each in an epoch.

    :param n_epochs: passes over each rollout
    :param clip_range: how far a token's probability ratio may leave 1 before it stops being pushed
    """

    def __init__(
        self, model: ModelSource, env: Any, *, n_epochs: int = 2, clip_range: float = 0.2, **options: Any
    ) -> None:
        require(not callable(clip_range) and clip_range > 0, f"clip_range must be above 0, not {clip_range}.")
        self.clip_range = clip_range
        super().__init__(model, env, n_epochs=n_epochs, **options)

    def loss(self, batch: Rollout, now: Outputs) -> torch.Tensor:
        return self.clipped_loss(batch, now, self.clip_range, self.clip_range) + self.value_loss(batch, now)
