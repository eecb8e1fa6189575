"""Copies of a model that can be moved, cast and changed while the model itself stays as it is."""

import copy
from typing import TypeVar

import torch
from torch import nn

Model = TypeVar("Model", bound=nn.Module)


def light_copy(model: Model) -> Model:
    """Frozen modules and a config of its own, over the same memory. Writing into a weight changes both."""
    weights = {
        id(weight): nn.Parameter(weight.detach(), requires_grad=False)
        for weight in model.parameters()
        if type(weight) is nn.Parameter
    }
    return copy.deepcopy(model, weights)


def full_copy(model: Model, device: torch.device | str | None = None) -> Model:
    """A frozen copy with weights of its own."""
    duplicate = light_copy(model)
    for weight in duplicate.parameters():
        weight.data = weight.data.to(device or weight.device, copy=True)
    return duplicate.to(device)
