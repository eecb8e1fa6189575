"""The half of an agent that faces its env: it takes one, and plays rollouts on it."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from textenv import distributed
from textenv.agents.policy import TextPolicy
from textenv.envs.stack import find, prompt_format_of, rules_of
from textenv.envs.state import load_env_state
from textenv.errors import InputError, require
from textenv.rollouts.envs import check_playable, make_envs, own_rows
from textenv.rollouts.metrics import record_episodes
from textenv.rollouts.rollout import Rollout
from textenv.rollouts.runner import Episode, Player
from textenv.sampling.local import Actor
from textenv.training.learner import advice_on_memory
from textenv.wrappers.action_mask import ActionMaskBase
from textenv.wrappers.sb3_vec_env import SB3VecEnv, as_vector_env


class Collector(BaseAlgorithm):
    # `Agent` sets these.
    policy: TextPolicy  # type: ignore[assignment]
    player: Player | None
    env_id: str | None
    n_episodes: int | None
    saved_env_state: dict[str, Any]
    _generator: torch.Generator
    _env_seed: int | None

    @property
    def all_rows(self) -> int:
        """The rows of the env, over all processes."""
        return self.n_envs * distributed.size()

    def collect_rollout(self) -> Rollout:
        """Plays one rollout with the current policy, without learning from it."""
        return Rollout.of(self._play_rollout(), self.device)

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        """Every rollout begins with a reset, so `force_reset` is always in effect."""
        self.env_id = env if isinstance(env, str) else None
        rows = self.n_envs if self.player else own_rows(None)
        self._attach(make_envs(self.env_id, rows, self.policy.lm) if self.env_id else env)

    def _wrap_envs(self, envs: gym.vector.VectorEnv[Any, Any, Any]) -> gym.vector.VectorEnv[Any, Any, Any]:
        return envs

    def _attach(self, env: Any) -> None:
        envs = as_vector_env(env)
        rules = rules_of(envs)
        for network in self.policy.networks:
            check_playable(envs, network)
        rows = envs.num_envs * distributed.size()
        require(
            (self.n_episodes or 0) % rows == 0,
            f"n_episodes={self.n_episodes} must be a multiple of the env's {rows} rows.",
        )
        envs = self._wrap_envs(envs)
        load_env_state(envs, self.saved_env_state)
        self.saved_env_state = {}
        self.player, self.env, self.n_envs = Player(envs, rules), SB3VecEnv(envs), envs.num_envs
        self.observation_space, self.action_space = self.env.observation_space, self.env.action_space
        self.policy.rules = rules
        self.policy.prompt_format = prompt_format_of(envs)
        masks = {
            str(wrapper.token_mask.settings): wrapper.token_mask for wrapper in find(envs, ActionMaskBase)
        }
        self.policy.masks = list(masks.values())
        self.policy.observation_width = envs.single_observation_space["input_ids"].shape[0]  # type: ignore[index]
        self.policy.bind(envs)

    def _player(self) -> Player:
        if self.player is None:
            raise InputError("This agent has no env to learn from. Pass one to load(), or call set_env().")
        return self.player

    def _play_rollout(self) -> list[Episode]:
        player, policy = self._player(), self.policy
        if policy.lm.frozen_blocks:
            policy.lm.frozen_blocks.recordings.clear()
        head = policy.value_head if policy.critic is None else None
        # The masks come from the env, step by step.
        actor = policy.actor(generator=self._own_generator(), training=True, value_head=head, masks=())
        policy.bind(player.envs, player.recorded_log_probs)
        try:
            with advice_on_memory("n_envs or max_new_tokens"):
                episodes = self._play(player, actor)
        finally:
            policy.bind(player.envs)
        self.num_timesteps += sum(len(episode.choices) for episode in episodes)
        self._episode_num += len(episodes)
        record_episodes(self.logger, episodes)
        return episodes

    def _play(self, player: Player, actor: Actor) -> list[Episode]:
        return self._play_rows(player, actor, self.n_episodes or self.all_rows)

    def _play_rows(self, player: Player, actor: Actor, count: int, **reset_options: Any) -> list[Episode]:
        """The episodes of every process, so that all have the same rollout, and the same statistics of it."""
        episodes: list[Episode] = []
        if distributed.size() > 1:
            reset_options["share"] = distributed.rank(), distributed.size()
        while len(episodes) < count:
            seed, self._env_seed = self._env_seed, None
            played = player.play(actor, seed, **reset_options)
            self._add_values(played)
            episodes += distributed.all_gather(played)
        return episodes

    def _own_generator(self) -> torch.Generator:
        """Each process draws other tokens, from a stream that all of them keep alike, and that one saves."""
        if distributed.size() == 1:
            return self._generator
        seeds = torch.randint(2**62, [distributed.size()], generator=self._generator, device=self.device)
        return torch.Generator(self.device).manual_seed(int(seeds[distributed.rank()]))

    def _add_values(self, episodes: Sequence[Episode]) -> None:
        """An algorithm with a critic notes its estimates here."""
