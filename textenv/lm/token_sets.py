"""Stores the tokens that were allowed at a step in the smallest of three forms."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch


class TokenSet(NamedTuple):
    form: Literal["only", "except", "bits"]
    data: np.ndarray
    size: int


def compress(allowed: np.ndarray) -> TokenSet:
    """`allowed` is one row of booleans, as long as the vocabulary."""
    count = int(np.count_nonzero(allowed))
    few = len(allowed) // 32
    if count <= few:
        return TokenSet("only", np.flatnonzero(allowed).astype(np.int32), count)
    if len(allowed) - count <= few:
        return TokenSet("except", np.flatnonzero(~allowed).astype(np.int32), count)
    return TokenSet("bits", np.packbits(allowed), count)


def expand(sets: Sequence[TokenSet | None], vocab_size: int) -> torch.Tensor | None:
    """Booleans [sets, vocabulary]. None, in or out, stands for the whole vocabulary."""
    if not any(sets):
        return None
    allowed = np.ones((len(sets), vocab_size), dtype=bool)
    for row, tokens in zip(allowed, sets, strict=True):
        if tokens and tokens.form == "bits":
            row[:] = np.unpackbits(tokens.data, count=vocab_size)
        elif tokens:
            row[:] = tokens.form == "except"
            row[tokens.data] = tokens.form == "only"
    return torch.from_numpy(allowed)
