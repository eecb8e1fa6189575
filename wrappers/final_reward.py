"""The bases of wrappers that change the last reward of an episode. A subclass writes only `settle`."""

from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsFloat

import gymnasium as gym
import numpy as np

from textenv.envs.batch import is_skipped
from textenv.envs.stack import last_transition
from textenv.errors import require


class FinalStep(NamedTuple):
    observation: dict[str, np.ndarray]
    reward: float
    info: dict[str, Any]


class FinalReward(NamedTuple):
    reward: float
    added_info: dict[str, Any]


class FinalRewardBase:
    def settle(self, endings: Sequence[FinalStep]) -> list[FinalReward]:
        """The new last reward of each episode that ended in this step."""
        raise NotImplementedError


class FinalRewardWrapper(FinalRewardBase, gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gym.Env[Any, Any]) -> None:
        name = type(self).__name__
        require(isinstance(env, gym.Env), f"For a vector env, use textenv.wrappers.vector.{name}.")
        super().__init__(env)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            [(reward, added)] = self.settle([FinalStep(observation, float(reward), info)])
            info = info | added
            if is_skipped(info):
                terminated, truncated = False, True
        return observation, reward, terminated, truncated, info


class VectorFinalRewardWrapper(FinalRewardBase, gym.vector.VectorWrapper[Any, Any, Any, Any, Any]):
    def __init__(self, env: gym.vector.VectorEnv[Any, Any, Any]) -> None:
        name = type(self).__name__
        require(isinstance(env, gym.vector.VectorEnv), f"For a single env, use textenv.wrappers.{name}.")
        super().__init__(env)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        rows = np.flatnonzero(terminated | truncated).tolist()
        if not rows:
            return observations, rewards, terminated, truncated, info
        rewards, terminated, truncated = (
            np.array(rewards, dtype=np.float64),
            terminated.copy(),
            truncated.copy(),
        )
        transitions = [last_transition(observations, info, row) for row in rows]
        endings = [
            FinalStep(seen, rewards[row], last) for row, (seen, last) in zip(rows, transitions, strict=True)
        ]
        for row, (reward, added) in zip(rows, self.settle(endings), strict=True):
            rewards[row] = reward
            if is_skipped(added):
                terminated[row], truncated[row] = False, True
            info = self._add_info(info, {"final_info": added} if "final_obs" in info else added, row)
        return observations, rewards, terminated, truncated, info
