"""The dtype in which a model's weights are stored: fp32, or low precision, which is bf16 or NF4.

Low precision changes a weight's size and its rounding, and nothing else. A module with such weights gets a forward
that casts them to the arithmetic in force, so the model still runs in fp32 wherever autocast is off: in its head, in
the probes at load, and in a caller's own code.
"""

import functools
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager
from typing import Any, Literal, get_args

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from textenv.errors import require, require_choice
from textenv.lm import devices
from textenv.lm.load import casting, nf4
from textenv.lm.modules import weights_replaced

WeightDtype = Literal["fp32", "bf16", "nf4"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_LOW_PRECISION = "_textenv_low_precision"


def dtype_to_load(weights: WeightDtype) -> torch.dtype:
    require_choice("weights", weights, get_args(WeightDtype))
    return torch.float32 if weights == "fp32" else torch.bfloat16


def weight_dtype_of(model: nn.Module) -> WeightDtype:
    if any(map(nf4.is_packed, model.modules())):
        return "nf4"
    return "bf16" if low_precision_weights(model) else "fp32"


def kept_in_fp32(model: nn.Module) -> Collection[str]:
    """Returns patterns for the weights that transformers never rounds."""
    return getattr(model, "_keep_in_fp32_modules_strict", None) or ()


def cast_weights(
    model: nn.Module,
    weights: WeightDtype,
    blocks: Iterable[nn.Module],
    device: torch.device,
    is_exact: Callable[[str], bool],
) -> None:
    """Casts `model` in place. In low precision, it is the model that transformers loads in bf16.

    :param blocks: the modules whose linear layers NF4 packs
    :param is_exact: whether the weight of this name is never rounded
    """
    dtype = dtype_to_load(weights)
    if weight_dtype_of(model) != weights:
        restore_plain(model, dtype)
    if weights == "fp32":
        for weight in model.parameters():
            _cast(weight, torch.float32)
        return
    if weights == "nf4" and device.type == "cpu":  # Every product unpacks a matrix, and then frees it.
        devices.return_freed_memory(2**19)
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
                if module not in uncalled and _can_be_rounded(module, weight):
                    _mark(module, name)
                else:
                    _cast(weight, torch.float32)
    require(weight_dtype_of(model) == weights, f"This model has no layer that can be stored in {weights}.")
    if weights == "nf4" and device.type == "cpu":
        for weight in model.parameters():
            if weight.dtype == torch.bfloat16:
                weight.data = weight.data.clone()  # Or it keeps the whole file that it came from mapped.


def low_precision_weights(model: nn.Module) -> list[nn.Parameter]:
    """Returns the weights that are in low precision unless they are trained."""
    return [
        module.get_parameter(name)
        for module in model.modules()
        for name in vars(module).get(_LOW_PRECISION, ())
    ]


def keep_fp32_masters(model: nn.Module) -> None:
    """Puts trained weights in fp32 and the others in bf16, in which most of Adam's steps would vanish."""
    for weight in low_precision_weights(model):
        _cast(weight, torch.float32 if weight.requires_grad else torch.bfloat16)


def restore_plain(model: nn.Module, dtype: torch.dtype) -> None:
    """Makes it an ordinary model again, with its low-precision weights in `dtype`. Masters stay in fp32."""
    for module in model.modules():
        if nf4.is_packed(module):
            nf4.unpack(module, dtype)
        for name in vars(module).get(_LOW_PRECISION, ()):
            if (weight := module.get_parameter(name)).dtype == torch.bfloat16:
                _cast(weight, dtype)
        if vars(module).pop(_LOW_PRECISION, None):
            del vars(module)["forward"]


def fp32_placeholders(layers: Iterable[nn.Module], device: torch.device) -> AbstractContextManager[None]:
    """Shows peft fp32 weights that take no memory, since it takes a new adapter's shape and dtype from them."""
    placeholders = {}
    for layer in layers:
        if _LOW_PRECISION in vars(layer):
            zeros = torch.zeros((), device=device).expand(nf4.shape_of(layer))
            placeholders[layer, "weight"] = nn.Parameter(zeros, requires_grad=False)
    return weights_replaced(placeholders)


def _cast(weight: nn.Parameter, dtype: torch.dtype) -> None:
    if weight.is_floating_point() and weight.dtype != dtype:
        weight.data = weight.data.to(dtype)
        weight.grad = None


def _read_directly(model: nn.Module) -> set[nn.Module]:
    """Finds the convolutions and small projections that a recurrent layer reads without calling them."""
    found = set()
    for module in model.modules():
        if any(isinstance(child, nn.Conv1d) for child in module.children()):
            sizes = {child: sum(each.numel() for each in child.parameters()) for child in module.children()}
            small = [child for child, size in sizes.items() if 8 * size < max(sizes.values())]
            convolutions = [child for child in sizes if isinstance(child, nn.Conv1d)]
            found |= {inner for child in (*small, *convolutions) for inner in child.modules()}
    return found


def _can_be_rounded(module: nn.Module, weight: torch.Tensor) -> bool:
    """Says no for the few small weights of a module that has others inside it."""
    is_experts = weight.dim() == 3 and min(weight.shape) > 1
    return is_experts or not any(list(child.parameters()) for child in module.children())


def _mark(module: nn.Module, name: str) -> None:
    module.get_parameter(name).requires_grad_(False)
    vars(module)[_LOW_PRECISION] = {*vars(module).get(_LOW_PRECISION, ()), name}
    vars(module)["forward"] = functools.partial(_forward, module)


def _forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    if type(module) in (nn.Linear, Conv1D):
        return casting.linear(module, *args, **kwargs)
    if isinstance(module, nn.Embedding):
        return type(module).forward(module, *args, **kwargs).float()
    own = {name: module._parameters[name] for name in vars(module)[_LOW_PRECISION]}
    widened = {
        (module, name): weight.float()
        for name, weight in own.items()
        if weight.dim() < 2 or casting.arithmetic(weight) == torch.float32
    }
    with weights_replaced(widened):
        return type(module).forward(module, *args, **kwargs)
