"""Decoding in fixed shapes, so that a step is one CUDA graph.

A step of a small model launches a thousand kernels, and Python launches them ten times more slowly than a GPU runs
them. A graph launches all of them at once. Capturing one takes about as long as a step, so each rollout has its own,
and its memory is free again for the update.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from transformers.cache_utils import StaticCache, StaticLayer

from textenv.core.transcript import Ids
from textenv.lm.decoding import Decoder, States
from textenv.lm.layout import causal_mask, positions
from textenv.lm.transfers import upload

SPARE_TOKENS = 256
# Attention kernels copy a mask whose rows are not aligned.
ALIGNMENT = 16


class GraphDecoder(Decoder):
    """Each row has a slot in a `StaticCache`. A slot whose row has ended or is paused reads a token that is masked.

    The shapes change only when the cache is full. It is then made anew, without the rows that have ended.
    A reply of several tokens is read into the same cache, outside the graph.
    """

    def can_advance(self, new_ids: Sequence[Ids]) -> bool:
        return self._takes_mask(self._width + max(map(len, new_ids)))

    def step(self, inputs: torch.Tensor) -> States:
        """What is captured. `inputs` is [2, slots, tokens]: the ids, and which of them are real."""
        ids, real = inputs
        columns = self._filled + torch.arange(ids.shape[1], device=ids.device)
        self._filled.add_(ids.shape[1])
        self._mask.index_copy_(1, columns, real)
        return self._run(
            self._linears,
            input_ids=ids,
            position_ids=positions(self._mask).index_select(1, columns),
            attention_mask=causal_mask(self._mask, columns),
        )

    def _fan_out(self, sources: list[int]) -> None:
        self._slots = sources
        self._make_room(1)

    def _select(self, rows: Sequence[int]) -> None:
        self._slots = [self._slots[row] for row in rows]

    def _append(self, ids: torch.Tensor, real: torch.Tensor) -> States:
        tokens = ids.shape[1]
        if self._width + tokens > self._mask.shape[1]:
            self._make_room(tokens)
        inputs = ids.new_zeros(2, len(self._mask), tokens)
        inputs[:, self._slots] = torch.stack([ids, real])
        inputs = upload(inputs, self.lm.device)
        last, frozen = self._replayed(inputs) if tokens == 1 else self.step(inputs)
        # Copies, since the next replay overwrites its outputs.
        slots = upload(self._slots, self.lm.device)
        return States(last[slots], None if frozen is None else frozen[slots])

    def _make_room(self, tokens: int) -> None:
        device, width = self.lm.device, self._width
        wanted = math.ceil((width + tokens + SPARE_TOKENS) / ALIGNMENT) * ALIGNMENT
        capacity = min(wanted, self._widest_row)
        slots = upload(self._slots, device)
        self._graph: Any = None
        assert self._cache is not None
        layers: list[Any] = self._cache.layers
        for index, old in enumerate(layers):
            # Even for a sliding window, whose own kind of layer counts in Python: no row is wider than the window.
            layers[index] = _CastingLayer(capacity)
            layers[index].update(old.keys[slots, :, :width], old.values[slots, :, :width])
        self._cache = StaticCache(self.lm.model.config, capacity)
        self._cache.layers = layers
        self._mask = torch.nn.functional.pad(self._mask[slots, :width], (0, capacity - width))
        self._filled = torch.full((), width, device=device)
        self._slots = list(range(len(slots)))

    def _replayed(self, inputs: torch.Tensor) -> States:
        backend = torch.get_device_module(self.lm.device)
        with backend.device(self.lm.device):
            if self._graph is None:
                return self._run_and_capture(backend, inputs)
            self._graph_inputs.copy_(inputs)
            self._graph.replay()
        return self._graph_outputs

    def _run_and_capture(self, backend: Any, inputs: torch.Tensor) -> States:
        """A capture runs nothing, and must follow a run on its stream, in which libraries set themselves up."""
        main, side = backend.current_stream(), _side_stream(self.lm.device)
        side.wait_stream(main)
        with backend.stream(side):
            states = self.step(inputs)
        main.wait_stream(side)
        graph = backend.CUDAGraph()
        # Other threads, such as a scorer's, may go on using the GPU.
        with backend.graph(graph, stream=side, capture_error_mode="thread_local"):
            self._graph_outputs = self.step(inputs)
        self._graph = graph
        self._graph_inputs = inputs
        return states


class _CastingLayer(StaticLayer):
    """Under autocast, rotated keys come in fp32."""

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        dtype = key_states.dtype if self.keys is None else self.keys.dtype
        return super().update(key_states.to(dtype), value_states.to(dtype), *args, **kwargs)


@functools.cache
def _side_stream(device: torch.device) -> Any:
    """Always the same one, because cuBLAS keeps a workspace for each."""
    return torch.get_device_module(device).Stream(device)
