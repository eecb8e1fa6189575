"""Layers that allocate less in passes over whole texts on a CPU.

The arithmetic is the usual one, but a LoRA update is added in place, and so is a weight's gradient.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from textenv.lm.adapters import LowRank, low_rank_of, replaceable_modules
from textenv.lm.devices import empty_on_cpu, keep_freed_memory
from textenv.lm.forward.linear import Linear, add_low_rank, is_large, onednn_beats_mkl, onednn_product
from textenv.lm.modules import Forwards
from textenv.lm.sharding import own_rows

# MKL writes rows as long as a vocabulary at two thirds of its speed, so those are made in slices.
WIDEST_PRODUCT = 2**14
COLUMNS_PER_SLICE = 512


class Graph:
    """The autograd graph of some forward passes. Until `backward`, a loss may differentiate it many times."""

    in_last_backward = False

    def backward(self, loss: torch.Tensor) -> None:
        """Writes straight to each `weight.grad`, and overwrites what the forward passes saved."""
        self.in_last_backward = True
        loss.backward()


_graph: ContextVar[Graph | None] = ContextVar("graph", default=None)


@contextmanager
def gradients_in_place() -> Iterator[Graph]:
    """Yields a graph for the forward passes within. They must end in its `backward`."""
    graph = Graph()
    token = _graph.set(graph)
    try:
        yield graph
    finally:
        _graph.reset(token)


def current_graph() -> Graph:
    return _graph.get() or Graph()


def in_place_layers(model: nn.Module) -> Forwards:
    """Returns the forwards. There are none with gradients outside `gradients_in_place`."""
    if torch.is_autocast_enabled("cpu") or (torch.is_grad_enabled() and _graph.get() is None):
        return {}
    keep_freed_memory()
    forwards: Forwards = {}
    for module in replaceable_modules(model):
        if _is_watched(getattr(module, "weight", None)):
            continue
        if type(module) is nn.Embedding and _is_plain_embedding(module):
            forwards[module] = functools.partial(_embed, module)
        elif is_large(base := getattr(module, "base_layer", None)) and (update := low_rank_of(module)):
            forwards[module] = functools.partial(_linear, base, update)
        elif is_large(module):
            forwards[module] = functools.partial(_linear, module, None)
    return forwards


def _is_watched(weight: object) -> bool:
    """Says whether a weight has hooks, which would miss a gradient written in place. `RowsFrom` is obeyed."""
    later_hooks = getattr(weight, "_post_accumulate_grad_hooks", None) or {}
    has_other = any(not isinstance(hook, RowsFrom) for hook in later_hooks.values())
    return has_other or bool(getattr(weight, "_backward_hooks", None))


def _is_plain_embedding(layer: nn.Embedding) -> bool:
    plain = layer.max_norm is None and not layer.scale_grad_by_freq and not layer.sparse
    return plain and layer.weight.requires_grad and layer.weight.is_cpu


def _linear(layer: Linear, update: LowRank | None, inputs: torch.Tensor) -> torch.Tensor:
    down, up, scale = update or (None, None, 0.0)
    rows = inputs.reshape(-1, inputs.shape[-1])
    flat = _Linear.apply(rows, layer.weight, layer.bias, down, up, scale, layer)
    return flat.view(*inputs.shape[:-1], flat.shape[1])


def _embed(layer: nn.Embedding, ids: torch.Tensor) -> torch.Tensor:
    return _Embedding.apply(ids, layer.weight, layer.padding_idx)


def _product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    if torch.is_grad_enabled():  # For a second derivative.
        return left @ right
    if left.is_contiguous() and left.numel() and onednn_beats_mkl():
        return onednn_product(left, right)
    product = empty_on_cpu(len(left), right.shape[1])
    if right.shape[1] <= WIDEST_PRODUCT:
        return torch.mm(left, right, out=product)
    parts = product.split(COLUMNS_PER_SLICE, 1)
    for columns, part in zip(right.split(COLUMNS_PER_SLICE, 1), parts, strict=True):
        torch.mm(left, columns, out=part)
    return product


def _gradient_of(weight: torch.Tensor) -> torch.Tensor:
    if weight.grad is None:
        weight.grad = empty_on_cpu(*weight.shape).zero_()
    return weight.grad


class _Linear(torch.autograd.Function):
    """`inputs @ weight.T + bias + scale * inputs @ down.T @ up.T`. GPT-2's `Conv1D` holds its weight transposed."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        down: torch.Tensor | None,
        up: torch.Tensor | None,
        scale: float,
        layer: Linear,
    ) -> torch.Tensor:
        ctx.graph = current_graph()
        ctx.layer = layer
        ctx.scale = scale
        ctx.transposed = type(layer) is Conv1D
        outputs = _product(inputs, weight if ctx.transposed else weight.T)
        if bias is not None:
            outputs += bias
        low = None if down is None or up is None else add_low_rank(outputs, inputs, (down, up, scale))
        needs_inputs = any(ctx.needs_input_grad[index] for index in (1, 3, 4))
        ctx.save_for_backward(inputs if needs_inputs else None, weight, down, up, low)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, weight, down, up, low = ctx.saved_tensors
        needed = ctx.needs_input_grad
        to_inputs = to_weight = None
        to_low = None if down is None else (grad @ up).mul_(ctx.scale)
        if needed[0]:
            to_inputs = _product(grad, weight.T if ctx.transposed else weight)
            if to_low is not None:
                to_inputs.addmm_(to_low, down)
        if needed[1]:
            factors = (inputs.T, grad) if ctx.transposed else (grad.T, inputs)
            own = ctx.layer.weight
            if not ctx.graph.in_last_backward:
                to_weight = _product(*factors)
            elif first := first_trained_row(own):
                _gradient_of(own)[first:].addmm_(factors[0][first:], factors[1])
            elif own.grad is None:
                own.grad = _product(*factors)
            else:
                own.grad.addmm_(*factors)
        to_bias = grad.sum(0) if needed[2] else None
        to_down = to_low.T @ inputs if to_low is not None and needed[3] else None
        if needed[4] and torch.is_grad_enabled():  # The saved one has no history for a second derivative.
            low = inputs @ down.T
        to_up = (low.T @ grad).mul_(ctx.scale).T if needed[4] else None
        return to_inputs, to_weight, to_bias, to_down, to_up, None, None


class _Embedding(torch.autograd.Function):
    """Adds to the rows that were read. Torch's own builds a whole second table of gradients, nearly all zero."""

    @staticmethod
    def forward(ctx: Any, ids: torch.Tensor, weight: torch.Tensor, padding_id: int | None) -> torch.Tensor:
        ctx.graph = current_graph()
        ctx.ids = ids.flatten()
        ctx.weight = weight
        ctx.padding_id = padding_id
        return nn.functional.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, torch.Tensor | None, None]:
        weight = ctx.weight
        rows = grad.reshape(-1, grad.shape[-1])
        if ctx.padding_id is not None:
            rows = rows * (ctx.ids != ctx.padding_id)[:, None]
        if not ctx.graph.in_last_backward:
            return None, torch.zeros_like(weight).index_add_(0, ctx.ids, rows), None
        if first := first_trained_row(weight):
            rows = rows * (ctx.ids >= first)[:, None]
        _gradient_of(weight).index_add_(0, ctx.ids, rows)
        return None, None, None


@dataclass(frozen=True)
class RowsFrom:
    """A post-accumulate hook that trains only the rows from `first` on, such as those of added tokens."""

    first: int

    def __call__(self, weight: torch.Tensor) -> None:
        assert weight.grad is not None
        own_rows(weight.grad, 0, self.first).zero_()


def first_trained_row(weight: torch.Tensor) -> int:
    hooks = weight._post_accumulate_grad_hooks or {}
    return max((hook.first for hook in hooks.values() if isinstance(hook, RowsFrom)), default=0)
