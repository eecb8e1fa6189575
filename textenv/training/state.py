"""Turns an agent's parts into JSON values and named tensors, and back."""

import dataclasses
from collections import UserDict
from collections.abc import Mapping
from functools import partial
from pathlib import PurePath
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from textenv.config.options import options_of
from textenv.data import Demonstration
from textenv.data.images import is_image, read_image
from textenv.errors import require
from textenv.lm.sharding import laid_out_like, release_gathered

Tensors = dict[str, torch.Tensor]
NOT_SETTINGS = ("model", "env", "tokenizer", "device", "n_envs", "sharding", "engine", "max_lag")


class LazyTensors(UserDict[str, Any]):
    """Holds a function for each name. It reads a tensor each time that it is asked for, and keeps none."""

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.data[name]()


def settings_of(agent: object) -> tuple[dict[str, Any], list[str]]:
    """Returns the agent's options as JSON values, and the names of those that are functions and cannot be stored."""
    settings = {}
    functions = []
    for name in options_of(type(agent)):
        if name in NOT_SETTINGS:
            continue
        require(hasattr(agent, name), f"To be saved, the option {name!r} must be kept as `self.{name}`.")
        value = getattr(agent, name)
        if callable(value):
            functions.append(name)
        else:
            settings[name] = plain(value)
    return settings, functions


def trained_weights(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}


@torch.no_grad()
def copy_into(weights: Mapping[str, torch.Tensor], saved: Mapping[str, torch.Tensor]) -> None:
    require(weights.keys() == saved.keys(), "These settings train other weights than the checkpoint holds.")
    for name, weight in weights.items():
        tensor = saved[name]
        require(
            tensor.shape == weight.shape, f"These settings give {name} another shape than the checkpoint has."
        )
        weight.copy_(laid_out_like(weight, tensor))
    release_gathered()


def under(prefix: str, tensors: Mapping[str, torch.Tensor]) -> Tensors:
    return {f"{prefix}/{name}": tensor.detach() for name, tensor in tensors.items()}


def from_under(prefix: str, tensors: Tensors) -> Tensors:
    start = f"{prefix}/"
    readers = {
        name.removeprefix(start): partial(tensors.get, name) for name in tensors if name.startswith(start)
    }
    return cast(Tensors, LazyTensors(readers))


def take_tensors(value: Any, tensors: Tensors) -> Any:
    """Converts nested dicts and lists to JSON. Each tensor or array moves to `tensors`, and leaves its name."""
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
        if value.keys() == {"$tensor"}:
            return tensors[value["$tensor"]].clone()
        if value.keys() == {"$array"}:
            return tensors[value["$array"]].numpy().copy()
        return {key: put_tensors(item, tensors) for key, item in value.items()}
    return [put_tensors(item, tensors) for item in value] if isinstance(value, list) else value


def plain(value: Any) -> Any:
    """Converts an option's value to JSON."""
    if isinstance(value, nn.Module):  # A critic's start, which the checkpoint holds as a folder.
        return type(value).__name__
    if isinstance(value, Demonstration):
        row = {"prompt": value.prompt.content, "completion": value.messages or value.answer}
        return plain(value.prompt.fields | row)
    if is_image(value):
        return read_image(value, "An option").data_url()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    return str(value) if isinstance(value, PurePath) else value
