"""Forward passes over a KV cache. Choosing the tokens is the caller's job."""

import functools
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, cast

import torch
from transformers.cache_utils import Cache
from transformers.modeling_outputs import BaseModelOutput

from textenv.core.transcript import Ids, Transcript
from textenv.errors import require
from textenv.lm.adapters import low_rank_of, replaceable_modules
from textenv.lm.cpu.matmul import only_at, prepack_weights, with_low_rank
from textenv.lm.cpu.norms import fused_norms
from textenv.lm.cpu.siblings import siblings_of
from textenv.lm.frozen_blocks import Recording
from textenv.lm.kv_cache import hold_in, preallocate
from textenv.lm.layout import causal_mask, pad, positions
from textenv.lm.model import LanguageModel
from textenv.lm.patching import Forwards
from textenv.lm.transfers import upload

CPU = torch.device("cpu")
MIN_PADDING = 0.15


class States(NamedTuple):
    """What a pass gives.

    :param last: the head's input at each row's last token, [rows, width]
    :param frozen: the frozen blocks' output, [rows, tokens, width], if it is being recorded
    """

    last: torch.Tensor
    frozen: torch.Tensor | None


class Decoder:
    """`hidden` and `logits()` describe the next token of each row that is not paused. Valid until the weights change.

    It takes any model, and is the plain twin of the decoders that extend it.

    :param record: keep the frozen blocks' output for later passes over the same episodes
    :param prepack: prepare faster linear layers, which pays off over several steps
    """

    _mask: torch.Tensor

    @torch.no_grad()
    def __init__(
        self, lm: LanguageModel, transcripts: Sequence[Transcript], record: bool = False, prepack: bool = True
    ) -> None:
        self.lm = lm.eval()
        self._linears: Forwards = {}
        self._head_linears: Forwards = {}
        self._cache: Cache | None = None
        if not lm.can_cache or (lm.is_encoder_decoder and any(each.actions for each in transcripts)):
            # Such a decoder takes no positions, so texts of different lengths cannot share a cache.
            self.hidden = lm.next_hidden(transcripts)
            return
        if prepack and not lm.shards:
            self._linears = _prepared_linears(lm, len(transcripts))
            used = lm.head.modules() if lm.has_plain_head else self._linears
            self._head_linears = {module: self._linears[module] for module in used if module in self._linears}
        self._frozen = lm.frozen_blocks if record else None
        self._blocks = lm.blocks
        text_config = lm.model.config.get_text_config()
        self._attends = lm.is_encoder_decoder or hasattr(text_config, "num_attention_heads")
        self._widest_row = lm.widest_row
        self._recordings: list[Recording] = []
        self._has_gaps = False
        self._rows = len(transcripts)
        self._read([lm.prefix + each.ids for each in transcripts])

    @torch.no_grad()
    def logits(self) -> torch.Tensor:
        """[rows, vocabulary]"""
        return self.lm.logits(self.hidden, layers=self._head_linears)

    def can_advance(self, new_ids: Sequence[Ids]) -> bool:
        """If not, a new decoder must read the whole transcripts."""
        if self._cache is None:
            return False
        longest = max(map(len, new_ids))
        if longest == 1 and all(new_ids) and not self._has_gaps:
            return True
        # Rows that get fewer tokens than others have gaps, which a model must skip as it does in a packed row.
        return self._takes_mask(self._width + longest)

    @torch.no_grad()
    def advance(self, rows: Sequence[int], new_ids: Sequence[Ids]) -> None:
        """Keeps only `rows`, and appends to each its `new_ids`. A row with none is paused, and keeps its cache."""
        if len(rows) < self._rows:
            self._select(rows)
            self._recordings = [self._recordings[row] for row in rows] if self._frozen else []
            self._rows = len(rows)
        ids, real = pad(new_ids, CPU, left=True)
        self._has_gaps |= not real.all()
        self.hidden, frozen_outputs = self._append(ids, real)
        self._width += ids.shape[1]
        if not all(new_ids):
            self.hidden = self.hidden[upload(real[:, -1].nonzero()[:, 0], self.lm.device)]
        for row, recording in enumerate(self._recordings):
            if new_ids[row] and frozen_outputs is not None:
                recording.ids += new_ids[row]
                recording.pieces.append(frozen_outputs[row, -len(new_ids[row]) :])

    def _read(self, texts: Sequence[Ids]) -> None:
        """Reads each distinct text once."""
        lm = self.lm
        distinct = {text: row for row, text in enumerate(dict.fromkeys(texts))}
        ids, real = pad(list(distinct), CPU, left=not lm.is_encoder_decoder)
        self._width = ids.shape[1]
        self._mask = upload(real, lm.device)
        ids = upload(ids, lm.device)
        layers = self._linears_at(real)
        if lm.is_encoder_decoder:
            self._encoded = lm.encode(layers, ids, self._mask)
            ids = torch.full_like(ids[:, :1], lm.start_id)
            layers = self._linears
        last = torch.zeros_like(real, dtype=torch.bool)
        last[:, -1] = True
        hidden, frozen_outputs = self._run(layers | lm.ending_only_at(last), **self._inputs(ids))
        if self._frozen and frozen_outputs is not None:
            pieces = [frozen_outputs[row, -len(text) :] for text, row in distinct.items()]
            self._recordings = [Recording(list(text), [pieces[distinct[text]]]) for text in texts]
            self._frozen.recordings += self._recordings
        sources = [distinct[text] for text in texts]
        self.hidden = hidden[upload(sources, lm.device)]
        hold_in(self._cache, lm.compute_dtype)
        self._fan_out(sources)

    def _fan_out(self, sources: list[int]) -> None:
        """From a cache of the distinct texts to one of all rows. `sources` has each row's text."""
        if len(sources) > len(self._mask):
            self._select(sources)
        preallocate(self._cache)

    def _select(self, rows: Sequence[int]) -> None:
        index = upload(rows, self.lm.device)
        assert self._cache is not None
        self._cache.reorder_cache(cast(torch.LongTensor, index))
        self._mask = self._mask[index]
        if self.lm.is_encoder_decoder:
            self._encoded = self._encoded[index]

    def _append(self, ids: torch.Tensor, real: torch.Tensor) -> States:
        """Both are [rows, tokens], padded on the left, and still on the CPU."""
        if not self.lm.is_encoder_decoder:
            self._mask = torch.cat([self._mask, upload(real, self.lm.device)], dim=1)
        return self._run(self._linears_at(real), **self._inputs(upload(ids, self.lm.device)))

    def _inputs(self, ids: torch.Tensor) -> dict[str, Any]:
        """For the last tokens of `_mask`."""
        if self.lm.is_encoder_decoder:
            encoded = BaseModelOutput(self._encoded)
            return {"decoder_input_ids": ids, "encoder_outputs": encoded, "attention_mask": self._mask}
        width = self._mask.shape[1]
        start = width - ids.shape[1]
        # A recurrent model has its past in its state, and takes a mask of the new tokens alone.
        mask = self._mask if self._attends else self._mask[:, start:]
        if start and not ids.is_cpu and self._takes_mask(width):
            # Given no full mask, transformers waits for the device to see whether it needs one.
            mask = causal_mask(mask, torch.arange(start, width, device=ids.device))
        return {"input_ids": ids, "position_ids": positions(self._mask)[:, start:], "attention_mask": mask}

    def _run(self, layers: Forwards, **inputs: Any) -> States:
        records = self._frozen.capture(self._blocks) if self._frozen else nullcontext([None])
        with records as seen:
            states, self._cache = self.lm.run(layers, **inputs, cache=self._cache, use_cache=True)
        name = type(self.lm.model).__name__
        require(self._cache is not None, f"{name} returns no cache, which decoding needs.")
        return States(states[:, -1].contiguous(), seen[0])

    def _linears_at(self, real: torch.Tensor) -> Forwards:
        """A CPU gains by leaving the padding out, if there is enough of it to pay for the copies."""
        if self.lm.device != CPU or real.sum() > (1 - MIN_PADDING) * real.numel():
            return self._linears
        return only_at(self._linears, real)

    def _takes_mask(self, width: int) -> bool:
        return self.lm.can_pack and width <= self._widest_row


def _prepared_linears(lm: LanguageModel, rows: int) -> Forwards:
    """Weights are cast or packed once for all steps, and a LoRA update is added in place."""
    forwards = lm.cast_once()
    if lm.precision == "fp32":
        forwards |= prepack_weights(lm.model, rows, lambda: siblings_of(lm))
        forwards |= fused_norms(lm.model)
    head = set(lm.head.modules())
    for module in replaceable_modules(lm.model):
        if update := low_rank_of(module):
            base = module.get_submodule("base_layer")
            down, up, scale = update
            dtype = torch.float32 if module in head else lm.compute_dtype
            update = (down.to(dtype), up.to(dtype), scale)
            forwards[module] = functools.partial(with_low_rank, forwards.pop(base, base), update)
    return forwards


class SplitDecoder:
    """For LongRoPE: the short and the long texts each have a decoder. One that turns long is read again."""

    def __init__(
        self, lm: LanguageModel, transcripts: Sequence[Transcript], record: bool, prepack: bool
    ) -> None:
        self.lm = lm
        self._texts = [lm.prefix + each.ids for each in transcripts]
        self._decoders = {
            side: Decoder(lm, [transcripts[row] for row in rows], record, prepack)
            for side, rows in self._sides().items()
        }

    @property
    def hidden(self) -> torch.Tensor:
        return self._joined({side: decoder.hidden for side, decoder in self._decoders.items()})

    def logits(self) -> torch.Tensor:
        return self._joined({side: decoder.logits() for side, decoder in self._decoders.items()})

    def can_advance(self, new_ids: Sequence[Ids]) -> bool:
        longest = max(new_ids, key=len)
        if not all(new_ids):
            return False
        if any(self.lm.is_long(text) != self.lm.is_long((*text, *longest)) for text in self._texts):
            return False
        return all(decoder.can_advance(new_ids) for decoder in self._decoders.values())

    def advance(self, rows: Sequence[int], new_ids: Sequence[Ids]) -> None:
        new = dict(zip(rows, new_ids, strict=True))
        for side, own in self._sides().items():
            if kept := [index for index, row in enumerate(own) if row in new]:
                self._decoders[side].advance(kept, [new[own[index]] for index in kept])
            else:
                del self._decoders[side]
        self._texts = [self._texts[row] + tuple(ids) for row, ids in new.items()]

    def _sides(self) -> dict[bool, list[int]]:
        sides: dict[bool, list[int]] = {}
        for row, text in enumerate(self._texts):
            sides.setdefault(self.lm.is_long(text), []).append(row)
        return sides

    def _joined(self, parts: dict[bool, torch.Tensor]) -> torch.Tensor:
        sides = self._sides()
        order = torch.tensor([row for rows in sides.values() for row in rows]).argsort()
        return torch.cat([parts[side] for side in sides])[upload(order, self.lm.device)]
