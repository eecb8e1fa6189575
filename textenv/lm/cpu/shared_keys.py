"""Decoding in which the query heads that share their keys read them together.

Given a mask, transformers copies the whole cache once for each such head, so every reply costs more than the last.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from textenv.lm.decoding import Decoder, States
from textenv.lm.layout import causal_mask
from textenv.lm.model import LanguageModel

_ATTENTION = "textenv_shared_keys"


def shares_keys(lm: LanguageModel) -> bool:
    config = lm.model.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None)
    return isinstance(heads, int) and heads < config.num_attention_heads


@contextmanager
def attending_by(lm: LanguageModel, name: str) -> Iterator[None]:
    config = lm.model.config.get_text_config()
    own = config._attn_implementation
    config._attn_implementation = name
    try:
        yield
    finally:
        config._attn_implementation = own


class SharedKeysDecoder(Decoder):
    """What follows the prompts runs `_attend` in place of the model's attention."""

    def _append(self, ids: torch.Tensor, real: torch.Tensor) -> States:
        if self._width + ids.shape[1] > self._widest_row:
            return super()._append(ids, real)
        self._mask = torch.cat([self._mask, real], dim=1)
        mask = causal_mask(self._mask, torch.arange(self._width, self._mask.shape[1]))
        with attending_by(self.lm, _ATTENTION):
            return self._run(self._linears_at(real), **self._inputs(ids) | {"attention_mask": mask})


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor,
    scaling: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """The heads of a key count as further queries of one head."""
    rows, heads, tokens, width = query.shape
    queries = query.reshape(rows, key.shape[1], -1, width)
    mask = attention_mask if tokens == 1 else attention_mask.repeat(1, 1, heads // key.shape[1], 1)
    outputs = scaled_dot_product_attention(queries, key, value, mask, scale=scaling)
    return outputs.reshape(rows, heads, tokens, -1).transpose(1, 2).contiguous(), None


AttentionInterface.register(_ATTENTION, _attend)
