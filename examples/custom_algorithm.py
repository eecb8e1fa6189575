"""An algorithm of your own: learn from the best episodes of each rollout, and ignore the rest.

textenv train examples/custom_algorithm.yaml --out runs/best-of
"""

from typing import Any

import torch

from textenv.agents import Outputs, PolicyGradient, Rollout
from textenv.envs.stack import EnvSource
from textenv.lm.loading import ModelSource


class BestOf(PolicyGradient):
    """Reward-ranked fine-tuning.

    :param keep: the share of each rollout to learn from
    """

    def __init__(self, model: ModelSource, env: EnvSource, *, keep: float = 0.25, **options: Any) -> None:
        self.keep = keep  # Kept under its own name, an option is saved in checkpoints.
        super().__init__(model, env, **options)

    def advantages(self, rollout: Rollout) -> torch.Tensor:
        returns = rollout.rewards.sum(1, keepdim=True)
        return (returns >= returns.quantile(1 - self.keep)).float()

    def loss(self, batch: Rollout, now: Outputs) -> torch.Tensor:
        return -batch.advantages * now.log_probs
