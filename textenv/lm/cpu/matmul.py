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
# Under the first of the layers that were packed together.
_frozen_packs: WeakKeyDictionary[nn.Module, tuple[list[tuple[int, int]], torch.Tensor]] = WeakKeyDictionary()


def prepack_weights(
    model: nn.Module, rows: int, siblings: Callable[[], list[list[Linear]]] = list
) -> Forwards:
    """A oneDNN forward for each large linear layer, valid until the weights next change.

    :param siblings: finds the layers that read the same input, which then share one product
    """
    if rows < 4 or torch.is_autocast_enabled("cpu") or not onednn_works():
        return {}
    large = dict.fromkeys(filter(is_large, replaceable_modules(model)))
    forwards: Forwards = {}
    for layers in siblings() if large else ():
        if all(layer in large for layer in layers):
            joined = _Joined(layers)
            forwards |= {layer: functools.partial(joined.part, index) for index, layer in enumerate(layers)}
    for layer in large:
        if layer not in forwards:
            forwards[layer] = functools.partial(_linear, weight=_packed_weight([layer]), bias=layer.bias)
    return forwards


class _Joined:
    """Layers such as an attention's query, key and value. On few rows, a call costs as much as a small product."""

    def __init__(self, layers: list[Linear]) -> None:
        self._weight = _packed_weight(layers)
        self._sizes = [len(_matrix(layer)) for layer in layers]
        pairs = zip(layers, self._sizes, strict=True)
        biases = [torch.zeros(size) if layer.bias is None else layer.bias.detach() for layer, size in pairs]
        self._bias = torch.cat(biases) if any(layer.bias is not None for layer in layers) else None
        self._inputs: torch.Tensor | None = None
        self._unread: dict[int, torch.Tensor] = {}

    def part(self, index: int, inputs: torch.Tensor) -> torch.Tensor:
        if inputs is not self._inputs or index not in self._unread:
            product = _linear(inputs, self._weight, self._bias)
            self._unread = dict(enumerate(product.split_with_sizes(self._sizes, -1)))
        outputs = self._unread.pop(index)
        self._inputs = inputs if self._unread else None
        return outputs.contiguous()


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


def only_at(forwards: Forwards, real: torch.Tensor) -> Forwards:
    """Each forward on the tokens that `real` [rows, width] marks, and zeros at the others. `real` is on the CPU."""
    chosen = real.flatten().nonzero()[:, 0]

    def sparse_forward(forward: Forward, inputs: torch.Tensor) -> torch.Tensor:
        if inputs.shape[:-1] != real.shape:
            return forward(inputs)
        index = upload(chosen, inputs.device)
        dense = forward(gathered(inputs, index))
        outputs = dense.new_zeros(real.numel(), dense.shape[-1]).index_copy_(0, index, dense)
        return outputs.view(*real.shape, -1)

    def gathered(inputs: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        return inputs.flatten(0, 1).index_select(0, index)

    if len(forwards) > 1:  # Layers that are joined must get the very same tensor.
        gathered = functools.lru_cache(maxsize=1)(gathered)
    return {module: functools.partial(sparse_forward, forward) for module, forward in forwards.items()}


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


def _packed_weight(layers: list[Linear]) -> torch.Tensor:
    """Their matrices, one above the other."""
    version = [(layer.weight.data_ptr(), layer.weight._version) for layer in layers]
    is_frozen = not any(layer.weight.requires_grad for layer in layers)
    known = _frozen_packs.pop(layers[0], None)
    if not (is_frozen and known and known[0] == version):
        weight = torch.cat(list(map(_matrix, layers))) if len(layers) > 1 else _matrix(layers[0])
        if not is_frozen:
            return weight if weight.numel() > MAX_REPACKED_WEIGHTS else _pack(weight)
        known = version, _pack(weight)
    _frozen_packs[layers[0]] = known
    return known[1]


def _matrix(layer: Linear) -> torch.Tensor:
    return layer.weight.detach().T if type(layer) is Conv1D else layer.weight.detach()


def _pack(weight: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, 32)


def _linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if not inputs.numel():
        return inputs.new_empty(*inputs.shape[:-1], weight.shape[0])
    return torch.ops.mkldnn._linear_pointwise.default(inputs.contiguous(), weight, bias, "none", [], "")
