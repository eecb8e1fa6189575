"""The sampler that runs the model itself. It says exactly what each token was drawn from."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from textenv.core.token_mask import TokenMask
from textenv.core.transcript import Ids, Transcript
from textenv.errors import require
from textenv.lm.decoder_choice import start_decoder
from textenv.lm.log_probs import penalized
from textenv.lm.model import LanguageModel
from textenv.lm.token_sets import compress
from textenv.lm.transfers import as_bits, download, upload
from textenv.sampling.distribution import Sampling, draw, nucleus
from textenv.sampling.protocol import Choices, decode


class MaskModel(NamedTuple):
    """A second model. Only its likeliest tokens, and the special ones, may be chosen."""

    lm: LanguageModel
    top_p: float
    at_least: int


@dataclass
class LocalSampler:
    """Decodes in this process, over a KV cache.

    :param deterministic: take the likeliest token
    :param record: keep what an update needs: the allowed tokens, and the frozen blocks' output
    :param masks: obeyed besides those that `choose` is given
    :param prepack: prepare faster linear layers, which pays off over several steps
    """

    lm: LanguageModel
    sampling: Sampling
    stop_ids: Collection[int]
    generator: torch.Generator | None = None
    deterministic: bool = False
    record: bool = False
    value_head: Callable[[torch.Tensor], torch.Tensor] | None = None
    masks: Sequence[TokenMask] = ()
    mask_model: MaskModel | None = None
    prepack: bool = True

    def start(self, transcripts: Sequence[Transcript]) -> "LocalStream":
        return LocalStream(self, transcripts)

    def load_weights(self, lm: LanguageModel, version: int) -> None:
        self.lm = lm
        if lm.frozen_blocks:
            lm.frozen_blocks.recordings.clear()

    def log_probs(self, transcripts: Sequence[Transcript]) -> list[np.ndarray]:
        """For each transcript, the log-prob with which each of its actions would have been chosen."""
        stream = self.start([Transcript(each.prompt) for each in transcripts])
        found: list[list[float]] = [[] for _ in transcripts]

        def step(live: list[int]) -> dict[int, Ids]:
            new_ids = {}
            log_probs, _ = stream.distribution(None)
            tokens = [transcripts[row].completion[len(found[row])] for row in live]
            picked = log_probs.gather(1, upload(tokens, log_probs.device)[:, None])[:, 0].cpu().numpy()
            _check_finite(picked)
            for row, log_prob in zip(live, picked.tolist(), strict=True):
                ids = transcripts[row].ids
                position, *later = transcripts[row].actions[len(found[row]) :]
                found[row].append(log_prob)
                if later:
                    new_ids[row] = ids[position : later[0]]
            return new_ids

        decode(stream, len(transcripts), step)
        return [np.array(row) for row in found]


class LocalStream:
    def __init__(self, sampler: LocalSampler, transcripts: Sequence[Transcript]) -> None:
        self.sampler = sampler
        self.transcripts = list(transcripts)
        # The rows that are not paused, and those that the decoders hold.
        self._live = self._decoded = list(range(len(transcripts)))
        self._start_decoders()

    def advance(self, rows: Sequence[int], new_ids: Sequence[Ids]) -> None:
        self.transcripts = [
            self.transcripts[row].with_action(ids[0]).with_reply(ids[1:]) if ids else self.transcripts[row]
            for row, ids in zip(rows, new_ids, strict=True)
        ]
        self._live = [index for index, ids in enumerate(new_ids) if ids]
        places = {row: place for place, row in enumerate(self._decoded)}
        decoded = [index for index, row in enumerate(rows) if row in places]
        # A model that cannot skip gaps drops its paused rows, and reads them again when they go on.
        for kept in (decoded, self._live) if set(self._live) <= set(decoded) else ():
            if self._decoders[0].can_advance([new_ids[index] for index in kept]):
                for decoder in self._decoders:
                    decoder.advance(
                        [places[rows[index]] for index in kept], [new_ids[index] for index in kept]
                    )
                self._decoded = kept
                return
        self._start_decoders()

    @torch.no_grad()
    def choose(self, masks: np.ndarray | None) -> Choices:
        sampler = self.sampler
        log_probs, allowed = self.distribution(masks)
        tokens = log_probs.argmax(1) if sampler.deterministic else draw(log_probs, sampler.generator)
        wanted = {"tokens": tokens, "log_probs": log_probs.gather(1, tokens[:, None])[:, 0]}
        if sampler.value_head:
            wanted["values"] = sampler.value_head(self._decoders[0].hidden)
        if sampler.record and allowed is not None:
            wanted["allowed"] = allowed if allowed.is_cpu else as_bits(allowed)
        # The step's one wait for the device.
        got = download(**wanted)
        _check_finite(got["log_probs"])
        choices = Choices(got["tokens"], got["log_probs"], got.get("values"))
        if (marks := got.get("allowed")) is None:
            return choices
        if marks.dtype != bool:
            marks = np.unpackbits(marks, axis=1, count=log_probs.shape[1]).view(bool)
        return choices._replace(allowed=[compress(row) for row in marks])

    @torch.no_grad()
    def distribution(self, masks: np.ndarray | None) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Log-probs [rows, vocabulary], and the tokens that are allowed."""
        sampling = self.sampler.sampling
        live = [self.transcripts[row] for row in self._live]
        completions = [each.completion for each in live] if sampling.repetition_penalty != 1 else []
        allowed = self._permitted([each.turn for each in live], masks)
        if self.sampler.mask_model:
            allowed = self._liked(self.sampler.mask_model, allowed)
        logits = penalized(self._decoders[0].logits(), completions, sampling.repetition_penalty)
        return sampling.log_probs(logits, allowed)

    def _start_decoders(self) -> None:
        sampler = self.sampler
        self._decoded = self._live
        live = [self.transcripts[row] for row in self._live]
        self._decoders = [start_decoder(sampler.lm, live, sampler.record, sampler.prepack)]
        if sampler.mask_model:
            self._decoders.append(start_decoder(sampler.mask_model.lm, live, False, sampler.prepack))

    def _permitted(self, completions: Sequence[Ids], given: np.ndarray | None) -> torch.Tensor | None:
        sampler = self.sampler
        masks = [mask(completions) for mask in sampler.masks] + ([] if given is None else [given])
        too_short = [row for row, ids in enumerate(completions) if len(ids) < sampler.sampling.min_new_tokens]
        if not (masks or too_short):
            return None
        allowed = np.ones((len(completions), sampler.lm.vocab_size), dtype=bool)
        for mask in masks:
            allowed &= np.asarray(mask, dtype=bool)[..., : sampler.lm.vocab_size]
        allowed[np.ix_(too_short, sorted(sampler.stop_ids))] = False
        require(allowed.any(1).all(), "The action mask and min_new_tokens leave no token to choose.")
        return upload(allowed, sampler.lm.device)

    def _liked(self, mask_model: MaskModel, allowed: torch.Tensor | None) -> torch.Tensor:
        logits = self._decoders[1].logits() / self.sampler.sampling.temperature
        if allowed is not None:
            logits.masked_fill_(~allowed, -math.inf)
        liked = nucleus(logits, mask_model.top_p, mask_model.at_least)
        special = {*self.sampler.stop_ids, *mask_model.lm.tokenizer.all_special_ids}
        columns = np.array([token for token in special if token < logits.shape[1]], dtype=np.int64)
        liked.index_fill_(1, upload(columns, liked.device), True)
        return liked if allowed is None else liked & allowed


def _check_finite(log_probs: np.ndarray) -> None:
    """One logit that is not finite makes NaN of its whole row."""
    if np.isnan(log_probs).any():
        raise FloatingPointError("The model's output is not finite. Lower learning_rate.")
