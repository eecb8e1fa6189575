"""Policy gradients without a critic: episodes on the same prompt are each other's baseline."""

import math
from typing import Any

import torch
from gymnasium.vector import VectorEnv

from textenv import distributed
from textenv.agents import losses
from textenv.agents.policy_gradient import Outputs, PolicyGradient
from textenv.envs.stack import is_batched
from textenv.errors import require
from textenv.lm.loading import ModelSource
from textenv.rollouts.rollout import Rollout
from textenv.rollouts.runner import Episode, Player
from textenv.sampling.local import Actor


class GroupPolicyGradient(PolicyGradient):
    """In a rollout, each `group_size` episodes in a row share their prompt.

    :param group_size: episodes for each prompt
    :param clip_range: how far a token's probability ratio may leave 1 before it stops being pushed
    :param clip_range_high: another bound for rising ratios, as in DAPO
    """

    def __init__(
        self,
        model: ModelSource,
        env: Any,
        *,
        group_size: int = 8,
        clip_range: float = 0.2,
        clip_range_high: float | None = None,
        **options: Any,
    ) -> None:
        require(
            group_size >= 2, f"group_size must be at least 2, not {group_size}: one episode has no baseline."
        )
        for name, bound in {"clip_range": clip_range, "clip_range_high": clip_range_high}.items():
            require(bound is None or bound > 0, f"{name} must be above 0, not {bound}.")
        self.group_size, self.clip_range, self.clip_range_high = group_size, clip_range, clip_range_high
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

    def _wrap_envs(self, envs: VectorEnv[Any, Any, Any]) -> VectorEnv[Any, Any, Any]:
        smallest = self._smallest_rollout(envs)
        require(
            (self.n_episodes or 0) % smallest == 0,
            f"n_episodes={self.n_episodes} must be a multiple of {smallest} to fill groups of {self.group_size}.",
        )
        return super()._wrap_envs(envs)

    def _smallest_rollout(self, envs: VectorEnv[Any, Any, Any]) -> int:
        batched, rows = is_batched(envs), envs.num_envs * distributed.size()
        return math.lcm(rows, self.group_size) if batched else rows * self.group_size

    def _play(self, player: Player, actor: Actor) -> list[Episode]:
        size, rows = self.group_size, self.n_envs
        episodes = self._play_rows(
            player, actor, self.n_episodes or self._smallest_rollout(player.envs), group_size=size
        )
        if not is_batched(player.envs):  # Each row deals its own prompts, one after another.
            episodes = [episode for row in range(rows) for episode in episodes[row::rows]]
        require(
            all(
                episode.prompt == episodes[index - index % size].prompt
                for index, episode in enumerate(episodes)
            ),
            "The env did not repeat its prompts. Its wrappers must pass the options of `reset` on.",
        )
        return episodes
