"""Advantage Actor-Critic (Mnih et al., 2016), synchronous."""

import sys
from typing import Any

import torch

from textenv.agents.actor_critic import ActorCritic
from textenv.agents.policy_gradient import Outputs
from textenv.config.options import check_options
from textenv.envs.stack import EnvSource
from textenv.lm.loading import ModelSource
from textenv.rollouts.rollout import Rollout


class A2C(ActorCritic):
    """One step on each whole rollout, with no ratio and no clipping."""

    fixed_options = ("n_epochs", "batch_size")

    def __init__(
        self,
        model: ModelSource,
        env: EnvSource,
        *,
        gae_lambda: float = 1.0,
        normalize_advantage: bool = False,
        **options: Any,
    ) -> None:
        check_options(type(self), options)
        options |= {"gae_lambda": gae_lambda, "normalize_advantage": normalize_advantage}
        super().__init__(model, env, n_epochs=1, batch_size=sys.maxsize, **options)

    def loss(self, batch: Rollout, now: Outputs) -> torch.Tensor:
        policy_loss = -batch.advantages * now.log_probs
        self.record_tokens("train/policy_loss", policy_loss, batch.mask)
        return policy_loss + self.value_loss(batch, now)
