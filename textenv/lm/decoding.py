"""Forward passes over a KV cache. Choosing the tokens is the caller's job."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import cast

import torch
from transformers.cache_utils import Cache
from transformers.modeling_outputs import BaseModelOutput

from textenv.core.transcript import Ids, Transcript
from textenv.errors import require
from textenv.lm.cpu.matmul import only_at, prepack_weights
from textenv.lm.frozen_blocks import Recording
from textenv.lm.kv_cache import hold_in, preallocate
from textenv.lm.layout import pad, positions
from textenv.lm.model import LanguageModel
from textenv.lm.patching import Forwards


class Decoder:
    """`hidden` and `logits()` describe the next token of each row that is not paused. Valid until the weights change.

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
        self._cache: Cache | None = None
        if not lm.can_cache or (lm.is_encoder_decoder and any(each.actions for each in transcripts)):
            # Such a decoder takes no positions, so texts of different lengths cannot share a cache.
            self.hidden = lm.next_hidden(transcripts)
            return
        if prepack and lm.precision == "fp32":
            self._linears = prepack_weights(lm.model, len(transcripts))
        elif prepack:
            self._linears = lm.cast_once()
        self._frozen = lm.frozen_blocks if record else None
        self._blocks = lm.blocks
        text_config = lm.model.config.get_text_config()
        self._attends = lm.is_encoder_decoder or hasattr(text_config, "num_attention_heads")
        self._recordings: list[Recording] = []
        self._has_gaps = False
        self._read([lm.prefix + each.ids for each in transcripts])

    @torch.no_grad()
    def logits(self) -> torch.Tensor:
        """[rows, vocabulary]"""
        return self.lm.logits(self.hidden, layers=self._linears)

    def can_advance(self, new_ids: Sequence[Ids]) -> bool:
        """If not, a new decoder must read the whole transcripts."""
        if self._cache is None:
            return False
        longest = max(map(len, new_ids))
        if longest == 1 and all(new_ids) and not self._has_gaps:
            return True
        # Rows that get fewer tokens than others have gaps, which a model must skip as it does in a packed row.
        return self.lm.can_pack and self._mask.shape[1] + longest <= self.lm.widest_row

    @torch.no_grad()
    def advance(self, rows: Sequence[int], new_ids: Sequence[Ids]) -> None:
        """Keeps only `rows`, and appends to each its `new_ids`. A row with none is paused, and keeps its cache."""
        if len(rows) < len(self._mask):
            self._select(rows)
            self._recordings = [self._recordings[row] for row in rows] if self._frozen else []
        ids, mask = pad(new_ids, self.lm.device, left=True)
        is_ragged = min(map(len, new_ids)) < ids.shape[1]
        self._has_gaps |= is_ragged
        if not self.lm.is_encoder_decoder:
            self._mask = torch.cat([self._mask, mask], dim=1)
        layers = self._linears
        if is_ragged:
            layers = {module: only_at(forward, mask.bool()) for module, forward in layers.items()}
        frozen_outputs = self._run(ids, layers)
        if not all(new_ids):
            self.hidden = self.hidden[[row for row, each in enumerate(new_ids) if each]]
        for row, recording in enumerate(self._recordings):
            if new_ids[row]:
                recording.ids += new_ids[row]
                recording.pieces.append(frozen_outputs[row, -len(new_ids[row]) :])

    def _read(self, texts: Sequence[Ids]) -> None:
        """Reads each distinct text once."""
        lm = self.lm
        distinct = {text: row for row, text in enumerate(dict.fromkeys(texts))}
        ids, self._mask = pad(list(distinct), lm.device, left=not lm.is_encoder_decoder)
        real = self._mask.bool()
        layers = self._linears
        if not real.all():
            layers = {module: only_at(forward, real) for module, forward in layers.items()}
        if lm.is_encoder_decoder:
            self._encoded = lm.encode(layers, ids, self._mask)
            ids = torch.full_like(ids[:, :1], lm.start_id)
            layers = self._linears
        last = torch.zeros_like(real)
        last[:, -1] = True
        frozen_outputs = self._run(ids, layers | lm.ending_only_at(last))
        if self._frozen:
            pieces = [frozen_outputs[row, real[row]] for row in range(len(distinct))]
            self._recordings = [Recording(list(text), [pieces[distinct[text]]]) for text in texts]
            self._frozen.recordings += self._recordings
        if len(distinct) < len(texts):
            self._select([distinct[text] for text in texts])
            self.hidden = self.hidden[[distinct[text] for text in texts]]
        hold_in(self._cache, lm.compute_dtype)
        preallocate(self._cache)

    def _run(self, ids: torch.Tensor, layers: Forwards) -> torch.Tensor:
        if self.lm.is_encoder_decoder:
            inputs = {"decoder_input_ids": ids, "encoder_outputs": BaseModelOutput(self._encoded)}
        else:
            inputs = {"input_ids": ids, "position_ids": positions(self._mask)[:, -ids.shape[1] :]}
        # A recurrent model has its past in its state, and takes a mask of the new tokens alone.
        mask = self._mask if self._attends else self._mask[:, -ids.shape[1] :]
        with self._frozen.capture(self._blocks) if self._frozen else nullcontext([torch.empty(0)]) as seen:
            states, self._cache = self.lm.run(
                layers, **inputs, attention_mask=mask, cache=self._cache, use_cache=True
            )
        name = type(self.lm.model).__name__
        require(self._cache is not None, f"{name} returns no cache, which decoding needs.")
        self.hidden = states[:, -1].contiguous()
        return seen[0]

    def _select(self, rows: Sequence[int]) -> None:
        index = torch.tensor(rows, device=self.lm.device)
        assert self._cache is not None
        self._cache.reorder_cache(cast(torch.LongTensor, index))
        self._mask = self._mask[index]
        if self.lm.is_encoder_decoder:
            self._encoded = self._encoded[index]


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
        return torch.cat([parts[side] for side in sides])[order.to(self.lm.device)]


def start_decoder(
    lm: LanguageModel, transcripts: Sequence[Transcript], record: bool, prepack: bool
) -> Decoder | SplitDecoder:
    return (SplitDecoder if lm.rope_switch else Decoder)(lm, transcripts, record, prepack)
