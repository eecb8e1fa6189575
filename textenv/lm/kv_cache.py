"""A KV cache that is written in place. The usual one copies all that it holds for each new token."""

from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer

SPARE_TOKENS = 128


def hold_in(cache: Cache | None, dtype: torch.dtype) -> None:
    """Under autocast, rotated keys come in fp32, and attention would cast them all again for each token."""
    if dtype == torch.float32:
        return
    for layer in getattr(getattr(cache, "self_attention_cache", cache), "layers", []):
        if type(layer) in _KEEPING_DTYPE and layer.get_seq_length():
            layer.keys, layer.values, layer.dtype = layer.keys.to(dtype), layer.values.to(dtype), dtype
            layer.__class__ = _KEEPING_DTYPE[type(layer)]


def preallocate(cache: Cache | None) -> None:
    """Swaps the layers of full attention. Any other kind stays as the model made it."""
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", [])
    for index, layer in enumerate(layers):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            layers[index] = PreallocatedLayer(layer)


class PreallocatedLayer(DynamicLayer):
    """`keys` and `values` are the filled parts of longer buffers."""

    keys: torch.Tensor
    values: torch.Tensor

    def __init__(self, layer: DynamicLayer) -> None:
        self.__dict__.update(vars(layer))
        self._buffers = [self.keys, self.values]

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        start = self.keys.shape[2]
        end = start + key_states.shape[2]
        if end > self._buffers[0].shape[2]:
            room = end + max(SPARE_TOKENS, end // 4)
            self._buffers = [_lengthened(held, room) for held in (self.keys, self.values)]
        for buffer, new in zip(self._buffers, (key_states, value_states), strict=True):
            buffer[:, :, start:end] = new
        self.keys, self.values = (buffer[:, :, :end] for buffer in self._buffers)
        return self.keys, self.values

    def reorder_cache(self, rows: torch.Tensor) -> None:
        """Only ever drops rows."""
        for held in (self.keys, self.values):
            held[: len(rows)] = held[rows]
        self.keys, self.values = self.keys[: len(rows)], self.values[: len(rows)]
        self._buffers = [buffer[: len(rows)] for buffer in self._buffers]


class _SlidingLayer(DynamicSlidingWindowLayer):
    dtype: torch.dtype

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return super().update(key_states.to(self.dtype), value_states.to(self.dtype), *args, **kwargs)


# A preallocated layer casts what it is given by writing it.
_KEEPING_DTYPE: dict[type, type] = {DynamicLayer: DynamicLayer, DynamicSlidingWindowLayer: _SlidingLayer}


def _lengthened(held: torch.Tensor, tokens: int) -> torch.Tensor:
    buffer = held.new_empty(*held.shape[:2], tokens, held.shape[3])
    buffer[:, :, : held.shape[2]] = held
    return buffer
