"""Trains only the last rows of an embedding or a head: those of tokens that were added."""

from dataclasses import dataclass

import torch

from textenv.lm.sharding import own_rows


@dataclass(frozen=True)
class RowsFrom:
    """A hook for a weight, after its gradient is accumulated. It clears that of the rows before `first`."""

    first: int

    def __call__(self, weight: torch.Tensor) -> None:
        assert weight.grad is not None
        own_rows(weight.grad, 0, self.first).zero_()


def first_trained_row(weight: torch.Tensor) -> int:
    hooks = weight._post_accumulate_grad_hooks or {}
    return max((hook.first for hook in hooks.values() if isinstance(hook, RowsFrom)), default=0)
