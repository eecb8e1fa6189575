"""What an env, its wrappers and its scorers keep in a checkpoint."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from torch import nn

from textenv.envs.stack import AnyEnv, layers, scorers_in
from textenv.errors import TrainingWarning


def env_state(env: AnyEnv) -> dict[str, Any]:
    return {name: layer.state_dict() for name, layer in _stateful(env)}


def load_env_state(env: AnyEnv, state: Mapping[str, Any]) -> None:
    parts = dict(_stateful(env))
    for name, saved in state.items():
        if name in parts:
            parts[name].load_state_dict(saved)
        elif saved:
            problem = f"The checkpoint holds the state of {name}, which this env lacks"
            warnings.warn(f"{problem}, so that state is dropped.", TrainingWarning, stacklevel=2)


def has_state(scorer: object) -> bool:
    # Every torch module has a `state_dict`, and a scorer that is one is most often a large, fixed model.
    return hasattr(scorer, "state_dict") and not isinstance(scorer, nn.Module)


def _stateful(env: AnyEnv) -> Iterator[tuple[str, Any]]:
    scorers = [each for each in scorers_in(env) if has_state(each) and hasattr(each, "load_state_dict")]
    seen: Counter[str] = Counter()
    for part in [*layers(env), *scorers]:
        is_stock = isinstance(part, gym.wrappers.NormalizeReward | gym.wrappers.vector.NormalizeReward)
        if is_stock or hasattr(type(part), "state_dict"):
            # Not inherited: a user's subclass has always been stored under its own name.
            kind = vars(type(part)).get("state_key", type(part).__name__)
            seen[kind] += 1
            yield f"{kind}/{seen[kind]}", _StockStatistics(part) if is_stock else part


class _StockStatistics:
    """Gymnasium's `NormalizeReward` has no `state_dict` of its own."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper

    def state_dict(self) -> dict[str, Any]:
        moments = {name: getattr(self._wrapper.return_rms, name) for name in ("mean", "var", "count")}
        return moments | {"discounted_reward": getattr(self._wrapper, "discounted_reward", None)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in ("mean", "var", "count"):
            setattr(self._wrapper.return_rms, name, np.float64(state[name]))
        # The single wrapper carries it from one episode to the next.
        if state["discounted_reward"] is not None:
            self._wrapper.discounted_reward = state["discounted_reward"]
