"""Token-by-token forward passes over a KV cache. Choosing the tokens is the caller's job."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from transformers.modeling_outputs import BaseModelOutput

from textenv.core.transcript import Ids, Transcript
from textenv.errors import require
from textenv.lm.cpu.matmul import only_at, prepack_weights
from textenv.lm.frozen_blocks import Recording
from textenv.lm.kv_cache import preallocate
from textenv.lm.layout import pad, positions
from textenv.lm.model import LanguageModel
from textenv.lm.patching import Forwards


class Decoder:
    """`hidden` and `logits()` describe the next token of each row. Valid until the weights change.

    :param record: keep the frozen blocks' output for later passes over the same episodes
    :param pack: prepare faster linear layers, which pays off over several steps
    """

    @torch.no_grad()
    def __init__(
        self, lm: LanguageModel, prompts: Sequence[Ids], record: bool = False, pack: bool = True
    ) -> None:
        self.lm = lm.eval()
        self._linears = prepack_weights(lm.model, len(prompts)) if pack and lm.precision == "fp32" else {}
        self._frozen = lm.frozen_blocks if record else None
        self._blocks = lm.blocks if self._frozen else nn.ModuleList()
        self._attends = lm.is_encoder_decoder or hasattr(
            lm.model.config.get_text_config(), "num_attention_heads"
        )
        self._cache: Any = None
        self._recordings: list[Recording] = []

        prompts = [lm.prefix + prompt for prompt in prompts]
        distinct = {prompt: row for row, prompt in enumerate(dict.fromkeys(prompts))}
        ids, self._mask = pad(list(distinct), lm.device, left=not lm.is_encoder_decoder)
        real = self._mask.bool()
        sparse: Forwards = self._linears
        if not real.all():
            sparse = {module: only_at(forward, real) for module, forward in self._linears.items()}
        if lm.is_encoder_decoder:
            self._encoded = lm.encode(sparse, ids, self._mask)
            ids, sparse = torch.full_like(ids[:, :1], lm.start_id), self._linears
        last = torch.zeros_like(real)
        last[:, -1] = True
        frozen_outputs = self._run(ids, sparse | lm.ending_only_at(last))

        rows = [distinct[prompt] for prompt in prompts]
        if self._frozen:
            pieces = [frozen_outputs[row, real[row]] for row in range(len(distinct))]
            self._recordings = [Recording(list(p), [pieces[distinct[p]]]) for p in prompts]
            self._frozen.recordings += self._recordings
        if len(distinct) < len(prompts):
            self._select(rows)
        preallocate(self._cache)

    @torch.no_grad()
    def logits(self) -> torch.Tensor:
        """[rows, vocabulary]"""
        return self.lm.logits(self.hidden, layers=self._linears)

    @torch.no_grad()
    def advance(self, tokens: Sequence[int], rows: Sequence[int] | None = None) -> None:
        """Keeps only `rows` (all by default), and appends one token to each."""
        if rows is not None and len(rows) < len(self.hidden):
            self._select(rows)
            self._recordings = [self._recordings[row] for row in rows] if self._frozen else []
        ids = torch.tensor(tokens, device=self.lm.device)[:, None]
        if not self.lm.is_encoder_decoder:
            self._mask = torch.cat([self._mask, torch.ones_like(ids)], dim=1)
        frozen_outputs = self._run(ids, self._linears)
        for row, recording in enumerate(self._recordings):
            recording.ids.append(tokens[row])
            recording.pieces.append(frozen_outputs[row])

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
        require(
            self._cache is not None, f"{type(self.lm.model).__name__} returns no cache, which decoding needs."
        )
        self.hidden = states[:, -1].contiguous()
        return seen[0]

    def _select(self, rows: Sequence[int]) -> None:
        index = torch.tensor(rows, device=self.lm.device)
        self._cache.reorder_cache(index)
        self._mask, self.hidden = self._mask[index], self.hidden[index]
        if self.lm.is_encoder_decoder:
            self._encoded = self._encoded[index]


class FullPass:
    """A `Decoder` with no cache, for encoder-decoder episodes that are already under way."""

    def __init__(self, lm: LanguageModel, episodes: Sequence[Transcript]) -> None:
        self.lm = lm
        self._read(episodes)

    @torch.no_grad()
    def logits(self) -> torch.Tensor:
        return self.lm.logits(self.hidden)

    def advance(self, tokens: Sequence[int], rows: Sequence[int] | None = None) -> None:
        kept = self._episodes if rows is None else [self._episodes[row] for row in rows]
        self._read([episode.with_action(token) for episode, token in zip(kept, tokens, strict=True)])

    @torch.no_grad()
    def _read(self, episodes: Sequence[Transcript]) -> None:
        self._episodes, self.hidden = episodes, self.lm.next_hidden(episodes)


def start_decoding(
    lm: LanguageModel, episodes: Sequence[Transcript], record: bool, pack: bool
) -> Decoder | FullPass:
    if lm.is_encoder_decoder and any(episode.completion for episode in episodes):
        return FullPass(lm, episodes)
    return Decoder(lm, [episode.ids for episode in episodes], record, pack)
