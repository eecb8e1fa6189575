"""Faster linear layers for decoding on a CPU, where the default kernel is slow on few rows."""

import functools
from collections.abc import Callable
from typing import TypeGuard
from weakref import WeakKeyDictionary

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from textenv.lm.adapters import LowRank, replaceable_modules
from textenv.lm.patching import Forwards
from textenv.lm.transfers import upload

# Smaller weights gain nothing, and packing a huge one for a single rollout costs more than it saves.
MIN_WEIGHTS = 2**16
MAX_REPACKED_WEIGHTS = 2**24

Linear = nn.Linear | Conv1D
Forward = Callable[[torch.Tensor], torch.Tensor]
_frozen_packs: WeakKeyDictionary[nn.Module, tuple[tuple[int, int], torch.Tensor]] = WeakKeyDictionary()


def prepack_weights(model: nn.Module, rows: int) -> Forwards:
    """A oneDNN forward for each large linear layer, valid until the weights next change."""
    if rows < 4 or torch.is_autocast_enabled("cpu") or not onednn_works():
        return {}
    return {
        module: functools.partial(_linear, weight=_packed_weight(module), bias=module.bias)
        for module in filter(is_large, dict.fromkeys(replaceable_modules(model)))
    }


def is_large(layer: object) -> TypeGuard[Linear]:
    """Whether this is a plain fp32 linear layer on a CPU, of a size that gains from a forward of ours."""
    weight = getattr(layer, "weight", None) if type(layer) in (nn.Linear, Conv1D) else None
    if type(weight) is not nn.Parameter:
        return False
    return weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= MIN_WEIGHTS


def add_low_rank(outputs: torch.Tensor, inputs: torch.Tensor, update: LowRank) -> torch.Tensor:
    """Adds a LoRA update to `outputs` in place. Returns the inputs in the low rank, which its gradient needs."""
    down, up, scale = update
    low = inputs.reshape(-1, down.shape[1]) @ down.T
    outputs.view(-1, len(up)).addmm_(low, up.T, alpha=scale)
    return low


def with_low_rank(base: Forward, update: LowRank, inputs: torch.Tensor) -> torch.Tensor:
    outputs = base(inputs)
    add_low_rank(outputs, inputs, update)
    return outputs


def only_at(forward: Forward, real: torch.Tensor) -> Forward:
    """`forward` on the tokens that `real` [rows, width] marks, and zeros at the others. `real` is on the CPU."""
    chosen = real.flatten().nonzero()[:, 0]

    def sparse_forward(inputs: torch.Tensor) -> torch.Tensor:
        if inputs.shape[:-1] != real.shape:
            return forward(inputs)
        index = upload(chosen, inputs.device)
        dense = forward(inputs.flatten(0, 1).index_select(0, index))
        outputs = dense.new_zeros(real.numel(), dense.shape[-1]).index_copy_(0, index, dense)
        return outputs.view(*real.shape, -1)

    return sparse_forward


@functools.cache
def onednn_works() -> bool:
    """The operators are private to torch, so they are tried before they are trusted."""
    inputs = torch.arange(32.0).view(4, 8)
    weight = torch.arange(48.0).view(6, 8)
    try:
        results = [_linear(inputs, candidate, None) for candidate in (weight, _pack(weight))]
    except (AttributeError, RuntimeError):
        return False
    return all(torch.equal(result, inputs @ weight.T) for result in results)


@functools.cache
def onednn_beats_mkl() -> bool:
    """On many rows too. MKL leaves AVX-512 unused on AMD's chips."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and onednn_works()


def onednn_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return _linear(left, right.T, None)


def _packed_weight(module: nn.Module) -> torch.Tensor:
    parameter = module.get_parameter("weight")
    weight = parameter.detach().T if type(module) is Conv1D else parameter.detach()
    if parameter.requires_grad:
        _frozen_packs.pop(module, None)
        return weight if weight.numel() > MAX_REPACKED_WEIGHTS else _pack(weight)
    version = (parameter.data_ptr(), parameter._version)
    if module not in _frozen_packs or _frozen_packs[module][0] != version:
        _frozen_packs[module] = (version, _pack(weight))
    return _frozen_packs[module][1]


def _pack(weight: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, 32)


def _linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if not inputs.numel():
        return inputs.new_empty(*inputs.shape[:-1], weight.shape[0])
    return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), weight, bias, "none", [], "")
