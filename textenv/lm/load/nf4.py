"""Linear layers in 4-bit NormalFloat, as in QLoRA, through the kernels of bitsandbytes.

Not its `Linear4bit`: in eval mode on some CPUs, that repacks its weight into a form with no backward pass.
Here a layer stays the module that it was. Its weight becomes one plain tensor of bytes, the codes and then their
scales, so it is moved, shared and copied like any other.
"""

import functools
import logging
import sys
from types import ModuleType
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from textenv.core.extras import import_extra
from textenv.lm.modules import linear_matrix

# This many weights share a scale.
BLOCK = 64
_SHAPE = "_textenv_nf4_shape"


def can_pack(layer: nn.Module) -> bool:
    is_dense = type(layer) in (nn.Linear, Conv1D) and not is_packed(layer)
    return is_dense and linear_matrix(layer).numel() % BLOCK == 0


def is_packed(layer: nn.Module) -> bool:
    return _SHAPE in vars(layer)


def packed(layer: nn.Module, device: torch.device) -> nn.Parameter:
    """Returns the layer's weight, quantized. Only this one layer is ever on `device` in 16 bits."""
    weight = linear_matrix(layer).detach().to(device, torch.bfloat16).contiguous()
    codes, state = library().functional.quantize_4bit(weight, blocksize=BLOCK, quant_type="nf4")
    # Models that cast an input to its weight's dtype, as T5 does, make an exception for int8.
    parts = [codes.flatten().view(torch.int8), state.absmax.float().view(torch.int8)]
    return nn.Parameter(torch.cat(parts), requires_grad=False)


def pack(layer: nn.Module, device: torch.device) -> None:
    vars(layer)[_SHAPE] = linear_matrix(layer).shape
    layer.weight = packed(layer, device)


def unpack(layer: nn.Module, dtype: torch.dtype) -> None:
    """Dequantizes the layer's weight. Packing the result gives the same bytes again."""
    weight = library().functional.dequantize_4bit(*_parts(layer, dtype))
    weight = weight.T.contiguous() if type(layer) is Conv1D else weight
    layer.weight = nn.Parameter(weight, requires_grad=False)
    del vars(layer)[_SHAPE]


def shape_of(layer: nn.Module) -> torch.Size:
    """Returns the shape that the weight has unless it is packed."""
    shape = vars(layer).get(_SHAPE) or linear_matrix(layer).shape
    return shape[::-1] if type(layer) is Conv1D else shape


def linear(layer: nn.Module, inputs: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Applies a packed layer, in the dtype of `inputs`."""
    codes, state = _parts(layer, inputs.dtype)
    return library().matmul_4bit(inputs, codes, quant_state=state, bias=bias)


@functools.cache
def library() -> ModuleType:
    """Imports bitsandbytes. It hides `kernels`, through which the import would fetch unused code from the hub."""
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    try:
        return import_extra("bitsandbytes", "bitsandbytes", "weights='nf4'")
    finally:
        del sys.modules["kernels"]
        if kernels is not None:
            sys.modules["kernels"] = kernels


def _parts(layer: Any, dtype: torch.dtype) -> tuple[torch.Tensor, Any]:
    shape = vars(layer)[_SHAPE]
    size = shape.numel() // 2
    scales = layer.weight[size:].view(torch.float32)
    state = library().functional.QuantState(scales, shape, blocksize=BLOCK, quant_type="nf4", dtype=dtype)
    return layer.weight[:size, None].view(torch.uint8), state
