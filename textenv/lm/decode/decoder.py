"""Keeps the state that predicts each row's next token, while rows grow, pause, end and are added."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from textenv.core.image_tokens import find_images
from textenv.core.transcript import Ids, Transcript
from textenv.lm.decode.batch import Batch, Runner
from textenv.lm.decode.choice import can_merge, fastest_batch, max_padding, stores_prompts_once
from textenv.lm.decode.layers import prepare_layers
from textenv.lm.devices import upload
from textenv.lm.forward.frozen_blocks import Recording
from textenv.lm.model import LanguageModel
from textenv.lm.modules import Forwards

# On a CPU, merging an adapter takes the time of several steps and doubles the weights, so a short decode does not.
STEPS_BEFORE_COPYING = 4


@dataclass(eq=False)
class _Row:
    """One text that is being decoded.

    :param ids: all its tokens, which begin with `prompt`
    :param new_ids: those of the last `advance`; none if the row is paused
    :param offset: what its images add to its later positions
    """

    prompt: Ids
    ids: list[int]
    new_ids: Ids = ()
    offset: int = 0
    recording: Recording | None = None

    def transcript(self) -> Transcript:
        """Returns all its tokens. Those after the prompt, which is an encoder's input, count as actions."""
        return Transcript.of(self.prompt, self.ids[len(self.prompt) :])


@dataclass(eq=False)
class _Running:
    """A batch and its rows. `is_long` says which of LongRoPE's two tables it is read with."""

    batch: Batch
    rows: list[_Row]
    is_long: bool


@dataclass
class _Hidden:
    """Collects the states that several passes give."""

    rows: list[_Row]
    states: list[torch.Tensor]

    def add(self, rows: Sequence[_Row], states: torch.Tensor) -> None:
        self.rows += rows
        self.states.append(states)

    def of(self, wanted: list[_Row]) -> torch.Tensor:
        states = torch.cat(self.states)
        if wanted == self.rows:
            return states
        places = {row: place for place, row in enumerate(self.rows)}
        return states[upload(np.array([places[row] for row in wanted], dtype=np.int64), states.device)]


class Decoder:
    """Decodes any model exactly. Choosing the tokens is the caller's job. Valid until the weights change.

    `hidden` and `logits()` cover the rows that are not paused, in order. Rows of similar lengths share one batch.
    A row that its batch cannot take on, such as a paused one in a recurrent model, is read again when it resumes.

    :param record: keep the frozen blocks' output for later passes over the same episodes
    :param prepack: prepare faster layers, which pays off over several steps
    """

    @torch.no_grad()
    def __init__(
        self, lm: LanguageModel, transcripts: Sequence[Transcript], record: bool = False, prepack: bool = True
    ) -> None:
        self.lm = lm.eval()
        if not lm.can_cache:
            name = type(lm.model).__name__
            warnings.warn(
                f"{name} decodes slowly, without its cache, which is wrong for a batch.", stacklevel=1
            )
        self._prepares = prepack and lm.can_cache and not lm.shards
        self._runner = Runner(lm, {}, record)
        self._head_layers: Forwards = {}
        waits = lm.has_adapter and lm.device.type == "cpu" and lm.precision == "fp32"
        self._steps_before_copying = STEPS_BEFORE_COPYING if waits else 0
        self._prepare(len(transcripts))
        self._max_padding = max_padding(lm)
        self._rows: list[_Row] = []
        self._live: list[_Row] = []
        self._running: list[_Running] = []
        self.hidden = torch.empty(0, lm.head.weight.shape[1], device=lm.device)
        self.add(transcripts)

    @torch.no_grad()
    def logits(self) -> torch.Tensor:
        """Returns [live rows, vocabulary]."""
        return self.lm.logits(self.hidden, layers=self._head_layers)

    @torch.no_grad()
    def add(self, transcripts: Sequence[Transcript]) -> None:
        """Appends new rows after the present ones, which are not read again."""
        self.lm.check_images(transcripts)
        rows = [_Row(each.prompt, list(each.ids)) for each in transcripts]
        found = _Hidden(list(self._live), [self.hidden])
        self._prefill(rows, found)
        self._rows += rows
        self._live += rows
        self.hidden = found.of(self._live)

    @torch.no_grad()
    def advance(self, rows: Sequence[int], new_ids: Sequence[Ids]) -> None:
        """Keeps only `rows`, and appends to each its `new_ids`. A row that gets none is paused."""
        self._rows = [self._rows[row] for row in rows]
        for row, ids in zip(self._rows, new_ids, strict=True):
            row.new_ids = ids
            row.ids += ids
        self._live = [row for row in self._rows if row.new_ids]
        self._steps_before_copying -= 1
        if self._steps_before_copying == 0:
            self._prepare(len(self._rows))
        found = _Hidden([], [self.hidden[:0]])
        kept = set(self._rows)
        # Only a pass over whole texts takes images, so a row that gets one is read again.
        with_images = [row for row in self._live if len(row.new_ids) > 1 and find_images(row.new_ids)]
        self.lm.check_images([row.transcript() for row in with_images])
        kept.difference_update(with_images)
        for running in self._running:
            self._step(running, kept, found)
        self._running = [running for running in self._running if running.rows]
        stepped = set(found.rows)
        self._prefill([row for row in self._live if row not in stepped], found)
        self.hidden = found.of(self._live)

    def _prepare(self, rows: int) -> None:
        lm = self.lm
        if self._prepares:
            layers = self._runner.layers = prepare_layers(lm, rows, copies=not self._steps_before_copying)
            head = lm.head.modules() if lm.has_plain_head else layers
            self._head_layers = {module: layers[module] for module in head if module in layers}

    def _step(self, running: _Running, kept: set[_Row], found: _Hidden) -> None:
        """Drops the rows that ended or cannot stay in the batch, and reads the others' new ids."""
        batch, before = running.batch, running.rows
        places = [
            at for at, row in enumerate(before) if row in kept and self._is_long(row) == running.is_long
        ]
        places = self._without_long_replies(before, places)
        if places:
            accepted = batch.accepts([len(before[at].new_ids) for at in places])
            places = [at for at, stays in zip(places, accepted, strict=True) if stays]
        rows = running.rows = [before[at] for at in places]
        if 0 < len(rows) < len(before):
            batch.select(places)
        if not any(row.new_ids for row in rows):
            return
        last, frozen = batch.append([row.new_ids for row in rows], [row.offset for row in rows])
        found.add(rows, last)
        for at, row in enumerate(rows):
            if frozen is not None and row.recording and row.new_ids:
                row.recording.ids += row.new_ids
                row.recording.pieces.append(frozen[at, -len(row.new_ids) :])

    def _prefill(self, rows: list[_Row], found: _Hidden) -> None:
        """Reads the whole of each row."""
        lm = self.lm
        groups: dict[bool | None, list[_Row]] = {}
        for row in rows:
            # An encoder-decoder's decoder takes no positions, so answers of different lengths cannot share a cache.
            has_answer = lm.is_encoder_decoder and len(row.ids) > len(row.prompt)
            groups.setdefault(self._is_long(row) if lm.can_cache and not has_answer else None, []).append(row)
        for is_long, group in groups.items():
            if is_long is None:
                found.add(group, lm.next_hidden([row.transcript() for row in group]))
            else:
                for part in self._by_length(group):
                    found.add(part, self._start_batch(part, is_long))

    def _without_long_replies(self, rows: list[_Row], places: list[int]) -> list[int]:
        """Leaves out rows with long replies, if reading them again costs less than padding the others would."""
        counts = [len(rows[at].new_ids) for at in places]
        padding = len(counts) * max(counts, default=0) - sum(counts)
        if padding <= self._max_padding:
            return places
        long = {at for at, count in zip(places, counts, strict=True) if count > 2 * np.mean(counts)}
        is_cheaper = sum(len(rows[at].ids) for at in long) < padding
        return [at for at in places if at not in long] if is_cheaper else places

    def _by_length(self, rows: list[_Row]) -> list[list[_Row]]:
        """Parts long rows from short ones, wherever that saves more padding than a second batch costs."""
        keys = [tuple(row.ids) for row in rows]
        once = self._prepares and stores_prompts_once(self.lm, keys, max(map(len, keys)))
        lengths = np.sort([len(key) for key in (set(keys) if once else keys)])
        saved = (lengths[-1] - lengths) * np.arange(1, len(lengths) + 1)
        if saved.max() <= self._max_padding:
            return [rows]
        cut = lengths[saved.argmax()]
        halves = [row for row in rows if len(row.ids) <= cut], [row for row in rows if len(row.ids) > cut]
        return [part for half in halves for part in self._by_length(half)]

    def _start_batch(self, rows: list[_Row], is_long: bool) -> torch.Tensor:
        """Puts `rows` in a new batch, which takes over a running one if it can. Returns their states."""
        lm, runner = self.lm, self._runner
        merges = can_merge(lm)
        texts = [row.transcript().with_prefix(lm.prefix) for row in rows]
        states, prefill = runner.prefill(texts, merges)
        for row, text, (_, frozen) in zip(rows, texts, states, strict=True):
            row.offset = lm.vision.position_offset(lm, text) if lm.vision else 0
            if runner.frozen_blocks and frozen is not None:
                row.recording = Recording([*lm.prefix, *row.ids], [frozen])
                runner.frozen_blocks.recordings.append(row.recording)
        for old in list(self._running) if merges else ():
            widths = [len(lm.prefix) + max(len(row.ids) for row in each) for each in (old.rows, rows)]
            padding = max((widths[1] - widths[0]) * len(old.rows), (widths[0] - widths[1]) * len(rows))
            if old.is_long == is_long and padding <= self._max_padding:
                self._running.remove(old)
                rows = old.rows + rows
                prefill = old.batch.merged(prefill, max(widths))
        kind = fastest_batch(lm, prefill) if self._prepares else Batch
        self._running.append(_Running(kind(runner, prefill), rows, is_long))
        return torch.stack([each.last for each in states])

    def _is_long(self, row: _Row) -> bool:
        switch = self.lm.rope_switch
        return switch is not None and len(self.lm.prefix) + len(row.ids) > switch
