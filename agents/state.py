"""Turns an agent's parts into JSON values and named tensors, and back."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from textenv.data import Demonstration
from textenv.errors import require
from textenv.lm.sharding import laid_out_like
from textenv.options import options_of
from textenv.wrappers.layers import layers, scorers_in

Tensors = dict[str, torch.Tensor]
NOT_SETTINGS = ("model", "env", "tokenizer", "device", "n_envs", "sharding")


def settings_of(agent: Any) -> tuple[dict[str, Any], list[str]]:
    """The agent's options as JSON values, and the names of those that are functions and cannot be stored."""
    settings, functions = {}, []
    for name in options_of(type(agent)):
        if name in NOT_SETTINGS:
            continue
        require(hasattr(agent, name), f"To be saved, the option {name!r} must be kept as `self.{name}`.")
        value = getattr(agent, name)
        if callable(value):
            functions.append(name)
        else:
            settings[name] = _plain(value)
    return settings, functions


def trained_weights(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}


@torch.no_grad()
def copy_into(weights: Mapping[str, torch.Tensor], saved: Mapping[str, torch.Tensor]) -> None:
    require(weights.keys() == saved.keys(), "These settings train other weights than the checkpoint holds.")
    for name, weight in weights.items():
        weight.copy_(laid_out_like(weight, saved[name]))


def optimizer_tensors(optimizer: torch.optim.Optimizer, module: nn.Module) -> Tensors:
    return {
        f"{name}/{key}": tensor
        for name, weight in trained_weights(module).items()
        for key, tensor in optimizer.state.get(weight, {}).items()
    }


def load_optimizer(optimizer: torch.optim.Optimizer, module: nn.Module, saved: Tensors) -> None:
    weights = trained_weights(module)
    for label, tensor in saved.items():
        name, _, key = label.rpartition("/")
        optimizer.state[weights[name]][key] = laid_out_like(weights[name], tensor)


def env_state(env: Any) -> dict[str, Any]:
    return {name: layer.state_dict() for name, layer in _stateful(env)}


def load_env_state(env: Any, state: Mapping[str, Any]) -> None:
    for name, layer in _stateful(env):
        if name in state:
            layer.load_state_dict(state[name])


def under(prefix: str, tensors: Mapping[str, torch.Tensor]) -> Tensors:
    return {f"{prefix}/{name}": tensor.detach() for name, tensor in tensors.items()}


def from_under(prefix: str, tensors: Tensors) -> Tensors:
    start = f"{prefix}/"
    return {name.removeprefix(start): tensor for name, tensor in tensors.items() if name.startswith(start)}


def take_tensors(value: Any, tensors: Tensors) -> Any:
    """Nested dicts and lists as JSON values. Each tensor or array moves to `tensors`, and leaves its name."""
    if isinstance(value, torch.Tensor | np.ndarray):
        name = f"inner/{len(tensors)}"
        tensors[name] = torch.as_tensor(value).detach().clone()
        return {"$array" if isinstance(value, np.ndarray) else "$tensor": name}
    if isinstance(value, Mapping):
        return {key: take_tensors(item, tensors) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [take_tensors(item, tensors) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def put_tensors(value: Any, tensors: Tensors) -> Any:
    if isinstance(value, dict):
        if value.keys() in ({"$tensor"}, {"$array"}):
            return (
                tensors[value["$tensor"]].clone()
                if "$tensor" in value
                else tensors[value["$array"]].numpy().copy()
            )
        return {key: put_tensors(item, tensors) for key, item in value.items()}
    return [put_tensors(item, tensors) for item in value] if isinstance(value, list) else value


def _stateful(env: Any) -> Iterator[tuple[str, Any]]:
    # Every torch module has a `state_dict`, and a scorer that is one is most often a large, fixed model.
    scorers = [
        each
        for each in scorers_in(env)
        if hasattr(each, "load_state_dict") and not isinstance(each, nn.Module)
    ]
    seen: Counter[str] = Counter()
    for part in [*layers(env), *scorers]:
        is_stock = isinstance(part, gym.wrappers.NormalizeReward | gym.wrappers.vector.NormalizeReward)
        if is_stock or hasattr(type(part), "state_dict"):
            kind = type(part).__name__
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
        if (
            state["discounted_reward"] is not None
        ):  # The single wrapper carries it from one episode to the next.
            self._wrapper.discounted_reward = state["discounted_reward"]


def _plain(value: Any) -> Any:
    if isinstance(value, nn.Module):  # A critic's start, which the checkpoint holds as a folder.
        return type(value).__name__
    if isinstance(value, Demonstration):
        return _plain({**value.prompt.fields, "prompt": value.prompt.content, "completion": value.answer})
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    return str(value) if isinstance(value, PurePath) else value
