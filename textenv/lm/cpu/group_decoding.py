"""Decoding in which the rows of a group attend to one copy of their prompt.

On a CPU, attention for a single token is bound by memory, so eight copies of a prompt take eight times as long.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface
from transformers.cache_utils import DynamicLayer

from textenv.core.transcript import Ids
from textenv.errors import require
from textenv.lm.cpu.shared_keys import attending_by
from textenv.lm.decoding import Decoder, States
from textenv.lm.kv_cache import PreallocatedLayer
from textenv.lm.layout import causal_mask

_ATTENTION = "textenv_groups"


class GroupDecoder(Decoder):
    """The cache holds each prompt once. A step of one token runs `_attend` in place of the model's attention."""

    @torch.inference_mode()
    def advance(self, rows: Sequence[int], new_ids: Sequence[Ids]) -> None:
        super().advance(rows, new_ids)

    def _fan_out(self, sources: list[int]) -> None:
        assert self._cache is not None
        layers: list[Any] = self._cache.layers
        require(all(type(layer) is DynamicLayer for layer in layers), "Not all attention is full.")
        self._groups = _Groups(sources)
        layers[:] = [_GroupLayer(layer, self._groups) for layer in layers]
        self._mask = self._mask[sources]

    def _select(self, rows: Sequence[int]) -> None:
        super()._select(rows)
        self._groups.select(rows)

    def _append(self, ids: torch.Tensor, real: torch.Tensor) -> States:
        if ids.shape[1] > 1:
            return super()._append(ids, real)
        mask = torch.cat([self._mask, real], dim=1)
        self._groups.mask = None if mask.all() else causal_mask(mask, torch.tensor([mask.shape[1] - 1]))
        with attending_by(self.lm, _ATTENTION):
            return super()._append(ids, real)


class _Groups:
    """Which prompt each row has, and the step's mask: [rows, 1, 1, keys], or None if it hides nothing."""

    def __init__(self, sources: list[int]) -> None:
        self.count = max(sources) + 1
        self.sources = np.array(sources)
        self.mask: torch.Tensor | None = None
        self._orders: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def select(self, rows: Sequence[int]) -> None:
        self.sources = self.sources[list(rows)]
        self._orders.clear()

    def orders(self, heads: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Indices from [rows, heads] to [groups, heads, members], both flattened, and back.

        A group that is smaller than the largest is filled up with row 0, whose results there are never read.
        """
        if heads not in self._orders:
            members = np.tril(self.sources[:, None] == self.sources, -1).sum(1)
            size = members.max() + 1
            to_rows = ((self.sources[:, None] * heads + np.arange(heads)) * size + members[:, None]).ravel()
            to_groups = np.zeros(self.count * heads * size, dtype=np.int64)
            to_groups[to_rows] = np.arange(len(to_rows))
            self._orders[heads] = torch.from_numpy(to_groups), torch.from_numpy(to_rows)
        return self._orders[heads]


class _GroupLayer(PreallocatedLayer):
    """`keys` and `values` are those of each row's own tokens, which follow its prompt."""

    def __init__(self, layer: DynamicLayer, groups: _Groups) -> None:
        assert layer.keys is not None and layer.values is not None
        self._groups = groups
        self._prompts = layer.keys.mT.contiguous().mT, layer.values.contiguous()
        # As `_attend` multiplies by them. Nothing else that it is given says which layer this is.
        self._shared = groups, self._prompts[0].flatten(0, 1).mT, self._prompts[1].flatten(0, 1)
        layer.keys, layer.values = (each[:, :, :0][groups.sources] for each in self._prompts)
        super().__init__(layer)

    def get_seq_length(self) -> int:
        return self._prompts[0].shape[2] + self.keys.shape[2]

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        own = super().update(key_states, value_states)
        if key_states.shape[2] == 1:
            vars(own[0])["shared"] = self._shared
            return own
        pairs = zip(self._prompts, own, strict=True)
        keys, values = (torch.cat([prompts[self._groups.sources], each], dim=2) for prompts, each in pairs)
        return keys, values


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    scaling: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """One softmax over the prompt and the row's own tokens. Query heads that share their keys go together."""
    groups, prompt_keys, prompt_values = vars(key)["shared"]
    rows, heads, own_tokens, width = key.shape
    to_groups, to_rows = groups.orders(heads)

    def by_group(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        product = torch.bmm(left.index_select(0, to_groups).view(right.shape[0], -1, left.shape[2]), right)
        return product.view(-1, left.shape[1], right.shape[2]).index_select(0, to_rows)

    queries = query.reshape(rows * heads, -1, width) * (width**-0.5 if scaling is None else scaling)
    on_prompt = by_group(queries, prompt_keys)
    scores = torch.cat([on_prompt, torch.bmm(queries, key.flatten(0, 1).mT)], dim=2)
    if groups.mask is not None:
        scores.view(rows, 1, -1, scores.shape[2]).add_(groups.mask)
    on_prompt, on_own = scores.softmax(2).split_with_sizes([on_prompt.shape[2], own_tokens], dim=2)
    outputs = by_group(on_prompt, prompt_values).baddbmm_(on_own, value.flatten(0, 1))
    return outputs.view(rows, 1, -1, value.shape[3]), None


AttentionInterface.register(_ATTENTION, _attend)
