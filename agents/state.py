"""Turns an agent's parts into JSON values and named tensors, and back."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import nn

from textenv.errors import require
from textenv.options import options_of
from textenv.wrappers.layers import layers

Tensors = dict[str, torch.Tensor]
NOT_SETTINGS = ("model", "env", "tokenizer", "device", "n_envs")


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
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            settings[name] = {key: _plain(item) for key, item in dataclasses.asdict(value).items()}
        else:
            settings[name] = _plain(value)
    return settings, functions


def trained_weights(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}


@torch.no_grad()
def copy_into(weights: Mapping[str, torch.Tensor], saved: Mapping[str, torch.Tensor]) -> None:
    require(weights.keys() == saved.keys(), "These settings train other weights than the checkpoint holds.")
    for name, weight in weights.items():
        weight.copy_(saved[name])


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
        optimizer.state[weights[name]][key] = tensor.to(weights[name].device, copy=True)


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


def _stateful(env: Any) -> Iterator[tuple[str, Any]]:
    seen: Counter[str] = Counter()
    for layer in layers(env):
        if hasattr(type(layer), "state_dict"):
            kind = type(layer).__name__
            seen[kind] += 1
            yield f"{kind}/{seen[kind]}", layer


def _plain(value: Any) -> Any:
    return (
        str(value)
        if isinstance(value, PurePath)
        else value.item()
        if isinstance(value, np.generic)
        else value
    )
