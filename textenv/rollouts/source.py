"""Where an agent's experience comes from."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from textenv import distributed
from textenv.envs.stack import AnyVectorEnv, is_batched
from textenv.envs.state import env_state, load_env_state
from textenv.errors import InputError, require
from textenv.lm import placement
from textenv.lm.model import LanguageModel
from textenv.rollouts.runner import EpisodeRunner
from textenv.rollouts.trajectory import Trajectory
from textenv.sampling.protocol import Sampler
from textenv.training.learner import advice_on_memory
from textenv.wrappers.vector import KLPenalty


class RolloutSource:
    """Plays an env with a sampler. Every process gets the episodes of all, and so the same statistics of them.

    :param sampler: may be replaced between rollouts
    :param lm: the model whose weights are published
    """

    def __init__(self, sampler: Sampler, lm: LanguageModel) -> None:
        self.sampler = sampler
        self.lm = lm
        self.version = 0
        # For the next reset alone.
        self.seed: int | None = None
        self._envs: AnyVectorEnv | None = None
        # From a checkpoint that was loaded with no env, until there is one.
        self._env_state: Mapping[str, Any] = {}

    @property
    def envs(self) -> AnyVectorEnv:
        if self._envs is None:
            raise InputError("This agent has no env to learn from. Pass one to load(), or call set_env().")
        return self._envs

    @envs.setter
    def envs(self, envs: AnyVectorEnv) -> None:
        load_env_state(envs, self._env_state)
        self._env_state = {}
        self._envs = envs

    def publish(self, version: int) -> None:
        """Later episodes come from the present weights, which have taken `version` optimiser steps."""
        self.sampler.load_weights(self.lm, version)
        self.version = version

    def next(self, n_episodes: int | None = None, group_size: int | None = None) -> list[Trajectory]:
        """One rollout, in which each `group_size` episodes in a row share their prompt."""
        count = rollout_size(self.envs, n_episodes, group_size)
        options: dict[str, Any] = {} if group_size is None else {"group_size": group_size}
        if distributed.size() > 1:
            options["share"] = distributed.rank(), distributed.size()
        resets = count // (self.envs.num_envs * distributed.size())
        trajectories: list[Trajectory] = []
        with advice_on_memory("n_envs or max_new_tokens"), placement.agent_on(self.lm.device):
            for batch in self._batches(resets, options):
                trajectories += distributed.all_gather(batch)
        if group_size and not is_batched(self.envs):  # Each row deals its own prompts, one after another.
            rows = self.envs.num_envs
            trajectories = [each for row in range(rows) for each in trajectories[row::rows]]
        size = group_size or 1
        for index, trajectory in enumerate(trajectories):
            trajectory.group = index // size
            require(
                _were_dealt_together(trajectory, trajectories[trajectory.group * size]),
                "The env did not repeat its prompts. Its wrappers must pass the options of `reset` on.",
            )
        return trajectories

    @contextmanager
    def training(self, is_last: Callable[[int, int], bool]) -> Iterator[None]:
        """Around a run, during which a source may play ahead.

        :param is_last: whether a rollout of so many episodes and tokens would end the run
        """
        yield

    def wait(self) -> None:
        """Returns once nothing is stepping the env."""

    def state_dict(self) -> dict[str, Any]:
        env = self._env_state if self._envs is None else env_state(self._envs)
        return {"env_seed": self.seed, "env": env}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.seed = state["env_seed"]
        if self._envs is None:
            self._env_state = state["env"]
        else:
            load_env_state(self._envs, state["env"])

    @property
    def _played_envs(self) -> AnyVectorEnv:
        """No wrapper would see an outermost KL penalty, so it is charged after the episodes, and not in `step`."""
        return self.envs.env if type(self.envs) is KLPenalty else self.envs

    def _batches(self, resets: int, options: dict[str, Any]) -> Iterable[list[Trajectory]]:
        """This process's episodes after each reset."""
        for _ in range(resets):
            played = self._play(self.sampler, options)
            self._penalize(played)
            yield played

    def _play(self, sampler: Sampler, options: dict[str, Any]) -> list[Trajectory]:
        seed, self.seed = self.seed, None
        played = EpisodeRunner(self._played_envs).play(sampler, seed, **options)
        for trajectory in played:
            trajectory.version = self.version
        return played

    def _penalize(self, played: list[Trajectory]) -> None:
        envs = self.envs
        if type(envs) is not KLPenalty:
            return
        penalties = envs.penalize(
            [each.transcript for each in played],
            [each.log_probs for each in played],
            [each.rewards[-1] for each in played],
        )
        for trajectory, penalty in zip(played, penalties, strict=True):
            trajectory.info.update(penalty)


def _were_dealt_together(one: Trajectory, other: Trajectory) -> bool:
    """An environment writes its own first messages, which TRL's may draw at random."""
    if "seed" in one.info and "seed" in other.info:
        return one.info["seed"] == other.info["seed"]
    return one.transcript.prompt == other.transcript.prompt


def rollout_size(envs: AnyVectorEnv, n_episodes: int | None, group_size: int | None = None) -> int:
    """`n_episodes`, or by default the fewest that fill every row and every group."""
    rows = envs.num_envs * distributed.size()
    size = group_size or 1
    smallest = math.lcm(rows, size) if is_batched(envs) else rows * size
    count = n_episodes or smallest
    require(count % rows == 0, f"n_episodes={count} must be a multiple of the env's {rows} rows.")
    fills_groups = count % smallest == 0
    require(fills_groups, f"n_episodes={count} must be a multiple of {smallest} to fill groups of {size}.")
    return count
