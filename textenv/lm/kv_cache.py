"""A KV cache that is written in place. The usual one copies all that it holds for each new token."""

from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicLayer

SPARE_TOKENS = 32


def preallocate(cache: Cache | None) -> None:
    """Swaps the layers of full attention. Any other kind stays as the model made it."""
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", [])
    for index, layer in enumerate(layers):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            layers[index] = _PreallocatedLayer(layer)


class _PreallocatedLayer(DynamicLayer):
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


def _lengthened(held: torch.Tensor, tokens: int) -> torch.Tensor:
    buffer = held.new_empty(*held.shape[:2], tokens, held.shape[3])
    buffer[:, :, : held.shape[2]] = held
    return buffer
