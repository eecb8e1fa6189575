"""Finds things inside an env, however it is wrapped or batched."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from stable_baselines3.common.vec_env import VecEnv

from textenv.core.prompt_format import PromptFormat
from textenv.core.stop_rules import StopRules
from textenv.envs.batch import TextEnvBase
from textenv.envs.task import Task
from textenv.envs.vector import TextGenVectorEnv
from textenv.errors import InputError
from textenv.scorers.trainer_state import TrainerState
from textenv.scorers.weighted import WeightedScorers

Layer = TypeVar("Layer")
AnyVectorEnv: TypeAlias = VectorEnv[Any, Any, Any]
AnyEnv: TypeAlias = gym.Env[Any, Any] | AnyVectorEnv | VecEnv
# An env or its id. An agent with none can only generate.
EnvSource: TypeAlias = str | AnyEnv | None


def layers(env: AnyEnv) -> Iterator[Any]:
    """`env` and every wrapper and env within it, outermost first. It stops at a process boundary."""
    yield env
    for name in ("env", "venv", "envs"):
        inner = vars(env).get(name, [])
        for each in inner if isinstance(inner, list) else [inner]:
            yield from layers(each)


def find(env: AnyEnv, kind: type[Layer]) -> list[Layer]:
    return [layer for layer in layers(env) if isinstance(layer, kind)]


def find_with_rows(env: AnyEnv, kind: type[Layer]) -> list[tuple[Layer, slice]]:
    """Each such layer of a vector env, and the rows that it serves."""
    found = {id(layer): (layer, slice(None)) for layer in find(env, kind)}
    for outer in layers(env):
        if isinstance(singles := vars(outer).get("envs"), list):
            for row, single in enumerate(singles):
                found |= {id(layer): (layer, slice(row, row + 1)) for layer in find(single, kind)}
    return list(found.values())


def scorer_groups(env: AnyEnv) -> list[WeightedScorers]:
    owners = [layer.task if isinstance(layer, TextEnvBase) else layer for layer in layers(env)]
    return [group for owner in owners if isinstance(group := vars(owner).get("scorers"), WeightedScorers)]


def scorers_in(env: AnyEnv) -> list[Any]:
    """Those of the env and of its `Score` wrappers, each once."""
    groups = scorer_groups(env)
    return list({id(scorer): scorer for group in groups for scorer in group.scorers.values()}.values())


def set_trainer_state(env: AnyEnv, state: TrainerState) -> None:
    for group in scorer_groups(env):
        group.trainer_state = state


@contextmanager
def not_learning(env: AnyEnv) -> Iterator[None]:
    """Clears `training` in the scorers and wrappers that have it, so that none learns from an evaluation."""
    learners = [each for each in scorers_in(env) if getattr(each, "training", None) is True]
    learners += [layer for layer in layers(env) if vars(layer).get("training") is True]
    for learner in learners:
        learner.training = False
    try:
        yield
    finally:
        for learner in learners:
            learner.training = True


def tasks_of(env: AnyEnv) -> list[Task]:
    """One for a batched env, one for each row of a vector of single envs, and none across a process boundary."""
    return [inner.task for inner in find(env, TextEnvBase)]


def is_batched(env: AnyEnv) -> bool:
    return bool(find(env, TextGenVectorEnv))


def rules_of(env: AnyEnv) -> StopRules:
    return _innermost_attribute(env, "rules")


def prompt_format_of(env: AnyEnv) -> PromptFormat:
    return _innermost_attribute(env, "prompt_format")


def _innermost_attribute(env: AnyEnv, name: str) -> Any:
    *_, innermost = layers(env)
    if isinstance(innermost, TextEnvBase):
        return getattr(innermost, name)
    if hasattr(innermost, "get_attr"):  # Its envs are in other processes.
        return innermost.get_attr(name)[0]
    raise InputError(f"{env} is not a textenv env. Make one with gym.make('TextGen-v0', ...).")


def mask_reader(env: AnyEnv) -> Callable[[], np.ndarray] | None:
    """A function that gives `action_masks()` for every row of `env`, if it has that method."""
    name = "action_masks"
    for layer in layers(env):
        if isinstance(layer, VecEnv):
            return _stacked(layer.env_method, name) if layer.has_attr(name) else None
        if isinstance(layer, SyncVectorEnv | AsyncVectorEnv):
            return _stacked(layer.call, name) if layer.call("has_wrapper_attr", name)[0] else None
        if hasattr(layer, name):
            return getattr(layer, name)
    return None


def _stacked(call_each_row: Callable[[str], Any], name: str) -> Callable[[], np.ndarray]:
    return lambda: np.stack(call_each_row(name))
