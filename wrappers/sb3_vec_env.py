"""Adapters between Gymnasium's vector envs and SB3's, which differ in how a row restarts."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from textenv.core.episode import last_transition, row_info, row_observation
from textenv.envs.stack import AnyEnv, AnyVectorEnv, layers
from textenv.errors import require


class SB3VecEnv(VecEnv):
    """A Gymnasium vector env as an SB3 `VecEnv`. It resets each row in the step that ends it."""

    def __init__(self, envs: AnyVectorEnv) -> None:
        require(isinstance(envs, VectorEnv), "SB3VecEnv takes a vector env, as gym.make_vec returns.")
        self.envs = envs
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)

    def reset(self) -> Any:
        first, *others = self._options
        options = dict(first)
        if any(other != first for other in others):
            only_prompts = all(list(row) == ["prompt"] for row in self._options)
            require(only_prompts, "The rows of this env may differ only in the option 'prompt'.")
            options = {"prompt": [row["prompt"] for row in self._options]}
        observations, info = self.envs.reset(seed=self._seeds[0], options=options)
        self.reset_infos = [row_info(info, row) for row in range(self.num_envs)]
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, terminated, truncated, info = self.envs.step(self._actions)
        dones = terminated | truncated
        infos = [row_info(info, row) for row in range(self.num_envs)]
        for row in np.flatnonzero(dones).tolist():
            final, last_info = last_transition(info, row)
            seen = final or row_observation(observations, row)
            cut_short = bool(truncated[row] and not terminated[row])
            infos[row] = {**last_info, "terminal_observation": seen, "TimeLimit.truncated": cut_short}
        if dones.any() and "final_obs" not in info:
            observations, info = self.envs.reset(options={"reset_mask": dones.copy()})
        for row in np.flatnonzero(dones).tolist():
            self.reset_infos[row] = row_info(info, row)
        return observations, np.asarray(rewards, dtype=np.float32), dones, infos

    def close(self) -> None:
        self.envs.close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        owners = self._owners(attr_name)
        return [getattr(owners[row % len(owners)], attr_name) for row in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        owners, rows = self._owners(attr_name), list(self._get_indices(indices))
        require(self.num_envs in (len(owners), len(rows)), f"All rows share {attr_name!r}: set it for all.")
        for row in rows:
            setattr(owners[row % len(owners)], attr_name, value)

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        """A batched env's method is called once. If it returns one item per row, each row gets its own."""
        owners, rows = self._owners(method_name), self._get_indices(indices)
        if isinstance(owners[0], gym.Env):
            return [getattr(owners[row], method_name)(*args, **kwargs) for row in rows]
        result = getattr(owners[0], method_name)(*args, **kwargs)
        by_row = isinstance(result, list | tuple | np.ndarray) and len(result) == self.num_envs
        return [result[row] if by_row else result for row in rows]

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        wrapped = any(isinstance(layer, wrapper_class) for layer in layers(self.envs))
        return [wrapped for _ in self._get_indices(indices)]

    def _owners(self, name: str) -> Sequence[Any]:
        """The outermost layer that has `name`: one for the whole batch, or one in each row."""
        owners = [layer for layer in layers(self.envs) if hasattr(layer, name)]
        if not owners:
            raise AttributeError(f"The env has no attribute {name!r}.")
        return owners[:: len(owners) // self.num_envs] if isinstance(owners[0], gym.Env) else owners[:1]


def _images(infos: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Returns the rows' images in a vector env's form."""
    images = np.fromiter((info.get("images", ()) for info in infos), dtype=object)
    return {"images": images, "_images": images.astype(bool)} if images.any() else {}


class GymVectorEnv(AnyVectorEnv):
    """An SB3 `VecEnv` as a Gymnasium vector env, so that agents need to know only one kind."""

    def __init__(self, venv: VecEnv) -> None:
        self.venv = venv
        self.num_envs = venv.num_envs
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = venv.observation_space
        self.single_action_space = venv.action_space
        self.observation_space = batch_space(venv.observation_space, venv.num_envs)
        self.action_space = batch_space(venv.action_space, venv.num_envs)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.venv.seed(seed)
        passed_on = dict(options or {})
        # A VecEnv's wrappers take held steps for real ones, so rows are held only to keep groups whole.
        if "group_size" not in passed_on:
            passed_on.pop("lockstep", None)
        self.venv.unwrapped.set_options(passed_on)
        return self.venv.reset(), _images(self.venv.unwrapped.reset_infos)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observations, rewards, dones, infos = self.venv.step(actions)
        truncated = np.array([row.get("TimeLimit.truncated", False) for row in infos])
        info: dict[str, Any] = {
            "active": np.array([row.get("active", True) for row in infos]),
            "waiting": np.array([row.get("waiting", False) for row in infos]),
        }
        resets = self.venv.unwrapped.reset_infos
        info |= _images([resets[row] if done else infos[row] for row, done in enumerate(dones)])
        for row in np.flatnonzero(dones).tolist():
            last = dict(infos[row])
            observation = last.pop("terminal_observation")
            info = self._add_info(info, {"final_obs": observation, "final_info": last}, row)
        return observations, rewards, dones & ~truncated, truncated, info


def as_vector_env(env: AnyEnv) -> AnyVectorEnv:
    if isinstance(env, SB3VecEnv):
        return env.envs
    if isinstance(env, VecEnv):
        return GymVectorEnv(env)
    if isinstance(env, gym.Env):
        return gym.vector.SyncVectorEnv([lambda: env])
    require(isinstance(env, VectorEnv), f"An env is an id, a Gymnasium env or an SB3 VecEnv, not {env!r}.")
    return env
