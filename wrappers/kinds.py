"""Each wrapper comes in two kinds: for a single env, and for a vector env."""

import gymnasium as gym

from textenv.envs.stack import AnyEnv
from textenv.errors import require


def require_same_kind(wrapper: object, env: AnyEnv) -> None:
    name = type(wrapper).__name__
    if isinstance(wrapper, gym.Env):
        require(isinstance(env, gym.Env), f"For a vector env, use textenv.wrappers.vector.{name}.")
    else:
        require(isinstance(env, gym.vector.VectorEnv), f"For a single env, use textenv.wrappers.{name}.")
