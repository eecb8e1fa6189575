"""Decoding in fixed shapes, so that a step is one CUDA graph.

A step of a small model launches a thousand kernels, and Python launches them ten times more slowly than a GPU runs
them. A graph launches all of them at once. Capturing one takes about as long as a step, so each rollout has its own,
and its memory is free again for the update.
"""

import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from transformers.cache_utils import StaticCache, StaticLayer

from textenv.lm.decode.batch import Batch, States
from textenv.lm.decode.kv_cache import Part
from textenv.lm.devices import upload
from textenv.lm.forward.packing import causal_mask, positions

SPARE_TOKENS = 256
# Attention kernels copy a mask whose rows are not aligned.
ALIGNMENT = 16


def has_graphs(device: torch.device) -> bool:
    return hasattr(torch.get_device_module(device), "CUDAGraph")


class GraphBatch(Batch):
    """Each row has a slot in a `StaticCache`. A slot whose row has ended or is paused reads a token that is masked.

    The shapes change only when the cache is full. It is then made anew, without the rows that have ended.
    A reply of several tokens is read into the same cache, outside the graph.
    """

    _slots: list[int]

    def select(self, rows: Sequence[int]) -> None:
        self._slots = [self._slots[row] for row in rows]

    def check_capturable(self) -> None:
        """Raises if a step waits for the device. A capture that fails for that reason can leave the GPU unusable."""
        inputs = torch.ones(3, len(self.mask), 1, dtype=torch.long, device=self.lm.device)
        backend = torch.get_device_module(self.lm.device)
        mode = backend.get_sync_debug_mode()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            backend.set_sync_debug_mode("error")
        try:
            self._step(inputs)
        finally:
            backend.set_sync_debug_mode(mode)

    def _cached_rows(self) -> Part:
        return self.cache.layers, self.mask, self._slots

    def _step(self, inputs: torch.Tensor) -> States:
        """Runs the pass that is captured. `inputs` is [3, slots, tokens]: ids, which are real, and offsets."""
        ids, real, offsets = inputs
        columns = self._filled + torch.arange(ids.shape[1], device=ids.device)
        self._filled.add_(ids.shape[1])
        self.mask.index_copy_(1, columns, real)
        states, self.cache = self.runner.run(
            self.cache,
            self.runner.layers,
            input_ids=ids,
            position_ids=positions(self.mask).index_select(1, columns) + offsets,
            attention_mask=causal_mask(self.mask, columns),
        )
        return states

    def _expand(self, sources: list[int]) -> None:
        self._slots = sources
        self._has_gaps = True  # So it stops at the width of a sliding window.
        self._make_room(1)

    def _read(self, ids: torch.Tensor, real: torch.Tensor) -> States:
        tokens = ids.shape[1]
        if self.width + tokens > self.mask.shape[1]:
            self._make_room(tokens)
        inputs = ids.new_zeros(3, len(self.mask), tokens)
        inputs[:2, self._slots] = torch.stack([ids, real])
        if self.offsets is not None:
            inputs[2, self._slots] = self.offsets
        inputs = upload(inputs, self.lm.device)
        last, frozen = self._replayed(inputs) if tokens == 1 else self._step(inputs)
        # Copies, since the next replay overwrites its outputs.
        slots = upload(self._slots, self.lm.device)
        return States(last[slots], None if frozen is None else frozen[slots])

    def _make_room(self, tokens: int) -> None:
        device, width = self.lm.device, self.width
        wanted = math.ceil((width + tokens + SPARE_TOKENS) / ALIGNMENT) * ALIGNMENT
        capacity = min(wanted, self._max_width)
        slots = upload(self._slots, device)
        self._graph: Any = None
        layers = self.cache.layers
        for index, old in enumerate(layers):
            # Even for a sliding window, whose own kind of layer counts in Python: no row is wider than the window.
            layers[index] = _CastingLayer(capacity)
            layers[index].update(old.keys[slots, :, :width], old.values[slots, :, :width])
        self.cache = StaticCache(self.lm.model.config, capacity)
        self.cache.layers = layers
        self.mask = torch.nn.functional.pad(self.mask[slots, :width], (0, capacity - width))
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
        """Runs a step and then captures it. Libraries must first set themselves up on the capture's stream."""
        main, side = backend.current_stream(), _side_stream(self.lm.device)
        side.wait_stream(main)
        with backend.stream(side):
            states = self._step(inputs)
        main.wait_stream(side)
        graph = backend.CUDAGraph()
        # Other threads, such as a scorer's, may go on using the GPU.
        with backend.graph(graph, stream=side, capture_error_mode="thread_local"):
            self._graph_outputs = self._step(inputs)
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
    """Returns the same stream each time, because cuBLAS keeps a workspace for each."""
    return torch.get_device_module(device).Stream(device)
