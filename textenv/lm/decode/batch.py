"""A batch of rows that share one cache, and so one forward pass for each step."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers.modeling_outputs import BaseModelOutput

from textenv.core.transcript import Ids, Transcript
from textenv.lm.decode import kv_cache
from textenv.lm.devices import upload
from textenv.lm.forward.linear import only_at
from textenv.lm.forward.packing import causal_mask, pack_sequences, pad
from textenv.lm.model import LanguageModel
from textenv.lm.modules import Forwards

CPU = torch.device("cpu")
# With a smaller share of padding, skipping it costs more in copies than it saves.
MIN_PADDING = 0.15
# Replies are read in chunks of at least this many tokens a row.
MIN_COLUMNS = 32


class States(NamedTuple):
    """The results of a pass.

    :param last: the head's input at each row's last token, [rows, width]
    :param frozen: the frozen blocks' output, [rows, tokens, width], if it is being recorded
    """

    last: torch.Tensor
    frozen: torch.Tensor | None


class Prefill(NamedTuple):
    """The cache of some texts, from which a batch starts.

    :param mask: [texts, width], with padding only on the left
    :param sources: for each row of the batch, the index of its text
    :param encoded: an encoder's output
    """

    cache: Any
    mask: torch.Tensor
    sources: list[int]
    encoded: torch.Tensor | None = None


class Runner:
    """Runs a model with layers that are prepared once for all steps. Valid until the weights change."""

    def __init__(self, lm: LanguageModel, layers: Forwards, record: bool = False) -> None:
        self.lm = lm
        self.layers = layers
        self.frozen_blocks = lm.frozen_blocks if record else None
        self._blocks = lm.blocks

    def run(self, cache: Any, layers: Forwards, **inputs: Any) -> tuple[States, Any]:
        """Returns the states at the last column, and the updated cache."""
        states, frozen, cache = self._run(cache, layers, inputs)
        return States(states[:, -1].contiguous(), frozen), cache

    def layers_at(self, real: torch.Tensor) -> Forwards:
        """Returns the layers for a pass over `real` [rows, tokens]. On a CPU, they skip its padding."""
        if self.lm.device != CPU or real.sum() > (1 - MIN_PADDING) * real.numel():
            return self.layers
        return only_at(self.layers, real)

    def prefill(self, texts: Sequence[Transcript], splits: bool = False) -> tuple[list[States], Prefill]:
        """Reads each distinct text once. Returns the states of each row, without their first axis, and the cache.

        :param splits: the model's caches can be joined, so it may read in several passes of bounded size
        """
        lm = self.lm
        keys = [text.ids for text in texts]
        distinct = dict(zip(keys, texts, strict=True))
        known = list(distinct)
        # A cache keeps one column fewer than its window.
        plan = lm.plan_passes(known, lm.max_row_width - 1) if splits else [(list(range(len(known))), False)]
        states: dict[Ids, States] = {}
        parts = []
        for rows, packs in plan:
            read = self._read_packed if packs else self._read_padded
            found, part = read([distinct[known[row]] for row in rows])
            states.update(zip((known[row] for row in rows), found, strict=True))
            kv_cache.cast(part.cache, lm.compute_dtype)
            parts.append(part)
        if len(plan) > 1 or packs:
            mask = kv_cache.merge(
                [(each.cache.layers, each.mask, each.sources) for each in parts], max(map(len, keys))
            )
            part = part._replace(mask=mask)
        places = {key: place for place, key in enumerate(states)}
        return [states[key] for key in keys], part._replace(sources=[places[key] for key in keys])

    def _read_packed(self, texts: list[Transcript]) -> tuple[list[States], Prefill]:
        """Reads the texts in one row. Each gets a view of its cache, under a mask of its own tokens."""
        lm = self.lm
        packed = pack_sequences([text.with_action(0) for text in texts], lm.device, lm.uses_sdpa)
        mask = torch.zeros(len(texts), packed.inputs["input_ids"].shape[1], dtype=torch.long)
        last = torch.zeros_like(mask[:1], dtype=torch.bool)
        for row, places in enumerate(packed.places):
            mask[row, places] = 1
            last[0, places[-1]] = True
        inputs, layers = lm.with_images(packed.inputs, texts, packed.places)
        states, frozen, cache = self._run(None, self.layers | layers | lm.last_mlp_only_at(last), inputs)
        for layer in cache.layers:
            layer.keys, layer.values = (
                each.expand(len(texts), -1, -1, -1) for each in (layer.keys, layer.values)
            )
        found = [
            States(states[0, at[-1]].clone(), None if frozen is None else frozen[0, upload(at, lm.device)])
            for at in packed.places
        ]
        return found, Prefill(cache, upload(mask, lm.device), list(range(len(texts))))

    def _read_padded(self, texts: list[Transcript]) -> tuple[list[States], Prefill]:
        lm = self.lm
        ids, real = pad([text.ids for text in texts], CPU, left=not lm.is_encoder_decoder)
        ids, mask, layers = upload(ids, lm.device), upload(real, lm.device), self.layers_at(real)
        encoded = None
        if lm.is_encoder_decoder:
            encoded = lm.encode(layers, ids, mask)
            inputs = _encoder_decoder_inputs(torch.full_like(ids[:, :1], lm.start_id), encoded, mask)
            layers = self.layers
        else:
            ends = range(ids.shape[1], ids.numel() + 1, ids.shape[1])
            places = [np.arange(end - len(text.ids), end) for text, end in zip(texts, ends, strict=True)]
            inputs, with_images = lm.with_images(lm.step_inputs(ids, mask), texts, places)
            layers = layers | with_images
        (last, frozen), cache = self.run(None, layers, **inputs)
        found = [
            States(last[row], None if frozen is None else frozen[row, -len(text.ids) :])
            for row, text in enumerate(texts)
        ]
        return found, Prefill(cache, mask, list(range(len(texts))), encoded)

    def _run(self, cache: Any, layers: Forwards, inputs: dict[str, Any]) -> tuple[torch.Tensor, Any, Any]:
        frozen = self.frozen_blocks
        with frozen.capture(self._blocks) if frozen else nullcontext([None]) as seen:
            states, cache = self.lm.run(layers, **inputs, cache=cache, use_cache=True)
        return states, seen[0], cache


class Batch:
    """The plain batch, which takes any model with a cache. Its subclasses are faster, and are compared with it.

    A row that gets fewer tokens than the others in a step has a gap in its cache, which the mask hides.
    """

    def __init__(self, runner: Runner, prefill: Prefill) -> None:
        self.runner = runner
        self.lm = runner.lm
        self.cache, self.mask, sources, self._encoded = prefill
        self.width = self.mask.shape[1]
        self._has_gaps = False
        # For the present `append`, how far each row's positions are from its columns: [rows, 1], on the CPU.
        self.offsets: torch.Tensor | None = None
        # A sliding window counts columns, so it would count gaps as tokens.
        self._max_width = self.lm.max_row_width if self.lm.can_pack else 0
        self._columns_per_pass = max(MIN_COLUMNS, self.lm.tokens_per_pass // len(sources))
        self._expand(sources)

    def accepts(self, counts: Sequence[int]) -> list[bool]:
        """Says which rows can stay in the batch if each gets that many new tokens."""
        if self._takes_gaps(max(counts)):
            return [True] * len(counts)
        return [count == 1 and not self._has_gaps for count in counts]

    def select(self, rows: Sequence[int]) -> None:
        """Keeps only `rows`."""
        index = upload(rows, self.lm.device)
        self.cache.reorder_cache(index)
        self.mask = self.mask[index]
        if self._encoded is not None:
            self._encoded = self._encoded[index]

    def append(self, new_ids: Sequence[Ids], offsets: Sequence[int] = ()) -> States:
        """Reads each row's new tokens, which are text. The states of a row that gets none are meaningless.

        :param offsets: what each row's images add to its later positions
        """
        self.offsets = torch.tensor(offsets)[:, None] if any(offsets) else None
        ids, real = pad(new_ids, CPU, left=True)
        self._has_gaps |= not real.all()
        frozen: list[Any] = []
        for chunk in zip(
            ids.split(self._columns_per_pass, 1), real.split(self._columns_per_pass, 1), strict=True
        ):
            states = self._read(*chunk)
            self.width += chunk[0].shape[1]
            frozen.append(states.frozen)
        return states if states.frozen is None else States(states.last, torch.cat(frozen, dim=1))

    def merged(self, new: Prefill, longest: int) -> Prefill:
        """Joins this batch's cache with `new`, without the gaps. Neither can be used afterwards.

        :param longest: the most tokens that a row of either holds
        """
        layers, mask, rows = self._cached_rows()
        parts = [(layers, mask, rows), (new.cache.layers, new.mask, new.sources)]
        return Prefill(new.cache, kv_cache.merge(parts, longest), list(range(len(rows) + len(new.sources))))

    def _cached_rows(self) -> kv_cache.Part:
        return self.cache.layers, self.mask, list(range(len(self.mask)))

    def _takes_gaps(self, tokens: int) -> bool:
        return self.width + tokens < self._max_width

    def _expand(self, sources: list[int]) -> None:
        """Turns the cache of the distinct texts into one of all rows."""
        if sources != list(range(len(self.mask))):
            self.select(sources)
        kv_cache.preallocate(self.cache)

    def _read(self, ids: torch.Tensor, real: torch.Tensor) -> States:
        """Runs one pass. Both arguments are [rows, tokens], padded on the left, and still on the CPU."""
        ids = upload(ids, self.lm.device)
        if self._encoded is not None:
            return self._run(real, _encoder_decoder_inputs(ids, self._encoded, self.mask))
        self.mask = torch.cat([self.mask, upload(real, self.lm.device)], dim=1)
        inputs = self.lm.step_inputs(ids, self.mask)
        if not ids.is_cpu and self._takes_gaps(ids.shape[1]):
            # Given no full mask, transformers waits for the device to see whether it needs one.
            inputs["attention_mask"] = self._full_mask()
        return self._run(real, inputs)

    def _full_mask(self) -> torch.Tensor:
        return causal_mask(self.mask, torch.arange(self.width, self.mask.shape[1], device=self.mask.device))

    def _run(self, real: torch.Tensor, inputs: dict[str, Any]) -> States:
        if self.offsets is not None:
            inputs["position_ids"] = inputs["position_ids"] + upload(self.offsets, self.lm.device)
        states, self.cache = self.runner.run(self.cache, self.runner.layers_at(real), **inputs)
        return states


def _encoder_decoder_inputs(ids: torch.Tensor, encoded: Any, mask: torch.Tensor) -> dict[str, Any]:
    return {"decoder_input_ids": ids, "encoder_outputs": BaseModelOutput(encoded), "attention_mask": mask}
