"""Proximal Policy Optimization (Schulman et al., 2017)."""

from typing import Any

import torch

from textenv.agents.actor_critic import ActorCritic
from textenv.agents.policy_gradient import Outputs
from textenv.envs.stack import EnvSource
from textenv.errors import require
from textenv.lm.loading import ModelSource
from textenv.rollouts.rollout import Rollout


class PPO(ActorCritic):
    """PPO on whole episodes, with one forward pass for each in an epoch.

    :param n_epochs: passes over each rollout
    :param clip_range: how far a token's probability ratio may leave 1 before it stops being pushed
    :param clip_range_vf: the same for a value, from what it was in the rollout
    :param dual_clip: a ratio above this stops being pushed down, as in Ye et al. (2020)
    """

    def __init__(
        self,
        model: ModelSource,
        env: EnvSource,
        *,
        n_epochs: int = 2,
        clip_range: float = 0.2,
        clip_range_vf: float | None = None,
        dual_clip: float | None = None,
        **options: Any,
    ) -> None:
        require(not callable(clip_range) and clip_range > 0, f"clip_range must be above 0, not {clip_range}.")
        require(
            clip_range_vf is None or (not callable(clip_range_vf) and clip_range_vf > 0),
            f"clip_range_vf must be above 0, or None, not {clip_range_vf}.",
        )
        if dual_clip is not None:
            require(dual_clip > 1 + clip_range, "dual_clip must be above 1 + clip_range, or None.")
        self.clip_range = clip_range
        self.clip_range_vf = clip_range_vf
        self.dual_clip = dual_clip
        super().__init__(model, env, n_epochs=n_epochs, **options)

    def loss(self, batch: Rollout, now: Outputs) -> torch.Tensor:
        if self.dual_clip is not None:
            now = now._replace(ratio=now.ratio.clamp(max=self.dual_clip))
        return self.clipped_loss(batch, now, self.clip_range, self.clip_range) + self.value_loss(batch, now)

    def _value_errors(self, batch: Rollout, values: torch.Tensor) -> torch.Tensor:
        errors = super()._value_errors(batch, values)
        if self.clip_range_vf is None:
            return errors
        near = values.clamp(batch.values - self.clip_range_vf, batch.values + self.clip_range_vf)
        clipped = super()._value_errors(batch, near)
        self.record_tokens("train/value_clip_fraction", clipped > errors, batch.mask)
        return torch.maximum(errors, clipped)
