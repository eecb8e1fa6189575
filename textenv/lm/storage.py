"""How a model's weights are held: in fp32, or narrow, which is bf16 or NF4.

Holding a weight narrow changes its size and its rounding, and nothing else. A module with such weights gets a forward
that casts them to the arithmetic in force, so the model still runs in fp32 wherever autocast is off: in its head, in
the probes at load, and in a caller's own code.
"""

import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, get_args

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from textenv.errors import require, require_choice
from textenv.lm import casting, nf4
from textenv.lm.cpu import buffers

Weights = Literal["fp32", "bf16", "nf4"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_NARROW = "_textenv_narrow"


def dtype_to_load(weights: Weights) -> torch.dtype:
    require_choice("weights", weights, get_args(Weights))
    return torch.float32 if weights == "fp32" else torch.bfloat16


def held_as(model: nn.Module) -> Weights:
    if any(map(nf4.is_packed, model.modules())):
        return "nf4"
    return "bf16" if narrow_weights(model) else "fp32"


def kept_in_fp32(model: nn.Module) -> Collection[str]:
    """Patterns for the weights that transformers never rounds."""
    return getattr(model, "_keep_in_fp32_modules_strict", None) or ()


def hold(
    model: nn.Module,
    weights: Weights,
    blocks: Iterable[nn.Module],
    device: torch.device,
    is_exact: Callable[[str], bool],
) -> None:
    """Changes `model` in place. Narrow, it is the model that transformers loads in bf16, with `blocks` in NF4.

    :param is_exact: whether the weight of this name is never rounded
    """
    dtype = dtype_to_load(weights)
    if held_as(model) != weights:
        make_plain(model, dtype)
    if weights == "fp32":
        for weight in model.parameters():
            _cast(weight, torch.float32)
        return
    if weights == "nf4" and device.type == "cpu":  # Every product unpacks a matrix, and then frees it.
        buffers.return_freed_memory(2**19)
    inside = {module for block in blocks for module in block.modules()} if weights == "nf4" else set()
    exact = kept_in_fp32(model)
    uncalled = _read_directly(model)
    inside -= uncalled
    for prefix, module in model.named_modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            path = f"{prefix}.{name}"
            if is_exact(path) or any(re.search(pattern, path) for pattern in exact):
                _cast(weight, torch.float32)
            elif name == "weight" and module in inside and nf4.can_pack(module):
                nf4.pack(module, device)
                _mark(module, name)
            else:
                _cast(weight, torch.bfloat16)
                if module not in uncalled and _can_be_narrow(module, weight):
                    _mark(module, name)
                else:
                    _cast(weight, torch.float32)
    require(held_as(model) == weights, f"This model has no layer that can be held in {weights}.")
    if weights == "nf4" and device.type == "cpu":
        for weight in model.parameters():
            if weight.dtype == torch.bfloat16:
                weight.data = weight.data.clone()  # Or it keeps the whole file that it came from mapped.


def narrow_weights(model: nn.Module) -> list[nn.Parameter]:
    """Those that are narrow unless they are trained."""
    return [
        module.get_parameter(name) for module in model.modules() for name in vars(module).get(_NARROW, ())
    ]


def keep_masters(model: nn.Module) -> None:
    """What trains is in fp32, and only that: in bf16, most of Adam's steps are too small to change a weight."""
    for weight in narrow_weights(model):
        _cast(weight, torch.float32 if weight.requires_grad else torch.bfloat16)


def make_plain(model: nn.Module, dtype: torch.dtype) -> None:
    """An ordinary model again, with what was narrow in `dtype`. A master is never rounded."""
    for module in model.modules():
        if nf4.is_packed(module):
            nf4.unpack(module, dtype)
        for name in vars(module).get(_NARROW, ()):
            if (weight := module.get_parameter(name)).dtype == torch.bfloat16:
                _cast(weight, dtype)
        if vars(module).pop(_NARROW, None):
            del vars(module)["forward"]


@contextmanager
def shown_in_fp32(layers: Iterable[nn.Module]) -> Iterator[None]:
    """peft takes a new adapter's shape and dtype from the layer's weight. These stand-ins take no memory."""
    own = {layer: layer.get_parameter("weight") for layer in layers if _NARROW in vars(layer)}
    for layer, weight in own.items():
        shape = nf4.shape_of(layer) if nf4.is_packed(layer) else weight.shape
        layer.weight = nn.Parameter(torch.zeros((), device=weight.device).expand(shape), requires_grad=False)
    try:
        yield
    finally:
        for layer, weight in own.items():
            layer.weight = weight


def _cast(weight: nn.Parameter, dtype: torch.dtype) -> None:
    if weight.is_floating_point() and weight.dtype != dtype:
        weight.data = weight.data.to(dtype)
        weight.grad = None


def _read_directly(model: nn.Module) -> set[nn.Module]:
    """A recurrent layer uses the weights of its convolution and its small projections without calling them."""
    found = set()
    for module in model.modules():
        if any(isinstance(child, nn.Conv1d) for child in module.children()):
            sizes = {child: sum(each.numel() for each in child.parameters()) for child in module.children()}
            small = [child for child, size in sizes.items() if 8 * size < max(sizes.values())]
            convolutions = [child for child in sizes if isinstance(child, nn.Conv1d)]
            found |= {inner for child in (*small, *convolutions) for inner in child.modules()}
    return found


def _can_be_narrow(module: nn.Module, weight: torch.Tensor) -> bool:
    """A module with others inside it may have a few small weights of its own, which stay in fp32."""
    is_experts = weight.dim() == 3 and min(weight.shape) > 1
    return is_experts or not any(list(child.parameters()) for child in module.children())


def _mark(module: nn.Module, name: str) -> None:
    module.get_parameter(name).requires_grad_(False)
    vars(module)[_NARROW] = {*vars(module).get(_NARROW, ()), name}
    vars(module)["forward"] = functools.partial(_forward, module)


def _forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    if type(module) in (nn.Linear, Conv1D):
        return casting.linear(module, *args, **kwargs)
    if isinstance(module, nn.Embedding):
        return type(module).forward(module, *args, **kwargs).float()
    own = {name: module._parameters[name] for name in vars(module)[_NARROW]}
    for name, weight in own.items():
        if weight.dim() < 2 or casting.arithmetic(weight) == torch.float32:
            module._parameters[name] = weight.float()
    try:
        return type(module).forward(module, *args, **kwargs)
    finally:
        module._parameters.update(own)
