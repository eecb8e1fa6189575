"""Chooses the next token of a batch of episodes, and says exactly what it drew from."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from textenv.core.token_mask import TokenMask
from textenv.core.transcript import Transcript
from textenv.errors import require
from textenv.lm.decoding import start_decoding
from textenv.lm.log_probs import penalized
from textenv.lm.model import LanguageModel
from textenv.lm.token_sets import TokenSet, compress
from textenv.sampling.distribution import Sampling, draw, nucleus


class Choice(NamedTuple):
    token: int
    log_prob: float
    value: float
    allowed: TokenSet | None


class MaskModel(NamedTuple):
    """A second model. Only its likeliest tokens, and the special ones, may be chosen."""

    lm: LanguageModel
    top_p: float
    at_least: int


@dataclass
class Actor:
    """Valid until the weights change.

    :param training: also keep what an update needs: values, the allowed tokens and the frozen blocks' output
    """

    lm: LanguageModel
    sampling: Sampling
    stop_ids: Collection[int]
    generator: torch.Generator
    deterministic: bool = False
    training: bool = False
    value_head: Callable[[torch.Tensor], torch.Tensor] | None = None
    masks: Sequence[TokenMask] = ()
    guide: MaskModel | None = None

    def start(self, episodes: Sequence[Transcript], pack: bool = True) -> None:
        self.episodes = list(episodes)
        self._decoder = start_decoding(self.lm, episodes, self.training, pack)
        self._guide_decoder = self.guide and start_decoding(self.guide.lm, episodes, False, pack)

    def advance(self, tokens: Sequence[int], rows: Sequence[int]) -> None:
        """Keeps only `rows`, and appends one token to each."""
        self.episodes = [
            self.episodes[row].with_action(token) for row, token in zip(rows, tokens, strict=True)
        ]
        self._decoder.advance(tokens, rows)
        if self._guide_decoder:
            self._guide_decoder.advance(tokens, rows)

    @torch.no_grad()
    def choose(self, action_masks: np.ndarray | None = None) -> list[Choice]:
        log_probs, allowed = self._distribution(action_masks)
        tokens = log_probs.argmax(1) if self.deterministic else draw(log_probs, self.generator)
        picked = log_probs.gather(1, tokens[:, None])[:, 0]
        values = self.value_head(self._decoder.hidden) if self.value_head else torch.zeros_like(picked)
        sets: Sequence[TokenSet | None] = [None] * len(tokens)
        if self.training and allowed is not None:
            sets = [compress(row) for row in allowed.cpu().numpy()]
        return list(map(Choice, tokens.tolist(), picked.tolist(), values.tolist(), sets))

    @torch.no_grad()
    def log_probs(self, episodes: Sequence[Transcript]) -> list[np.ndarray]:
        """For each episode, the log-prob with which each of its tokens would have been chosen."""
        self.start([Transcript.of(episode.prompt, ()) for episode in episodes], pack=False)
        found = [np.zeros(len(episode.completion)) for episode in episodes]
        live = list(range(len(episodes)))
        for step in range(max(map(len, found))):
            for row, log_probs in zip(live, self._distribution(None)[0], strict=True):
                found[row][step] = log_probs[episodes[row].completion[step]].item()
            kept = [index for index, row in enumerate(live) if len(found[row]) > step + 1]
            if live := [live[index] for index in kept]:
                self.advance([episodes[row].completion[step] for row in live], kept)
        return found

    def _distribution(self, action_masks: np.ndarray | None) -> tuple[torch.Tensor, torch.Tensor | None]:
        allowed = self._guided(self._permitted(action_masks))
        earlier = [episode.completion for episode in self.episodes]
        logits = penalized(self._decoder.logits(), earlier, self.sampling.repetition_penalty)
        log_probs, allowed = self.sampling.log_probs(logits, allowed)
        if log_probs[:, 0].isnan().any():
            raise FloatingPointError("The model's output is not finite. Lower learning_rate.")
        return log_probs, allowed

    def _permitted(self, action_masks: np.ndarray | None) -> torch.Tensor | None:
        completions = [episode.completion for episode in self.episodes]
        masks = [mask(completions) for mask in self.masks] + ([] if action_masks is None else [action_masks])
        too_short = [row for row, ids in enumerate(completions) if len(ids) < self.sampling.min_new_tokens]
        if not (masks or too_short):
            return None
        allowed = np.ones((len(completions), self.lm.vocab_size), dtype=bool)
        for mask in masks:
            allowed &= np.asarray(mask, dtype=bool)[..., : self.lm.vocab_size]
        allowed[np.ix_(too_short, sorted(self.stop_ids))] = False
        require(allowed.any(1).all(), "The action mask and min_new_tokens leave no token to choose.")
        return torch.from_numpy(allowed).to(self.lm.device)

    def _guided(self, allowed: torch.Tensor | None) -> torch.Tensor | None:
        if not (self.guide and self._guide_decoder):
            return allowed
        logits = self._guide_decoder.logits() / self.sampling.temperature
        if allowed is not None:
            logits.masked_fill_(~allowed, -math.inf)
        liked = nucleus(logits, self.guide.top_p, self.guide.at_least)
        special = {*self.stop_ids, *self.lm.tokenizer.all_special_ids}
        liked[:, [token for token in special if token < self.lm.vocab_size]] = True
        return liked if allowed is None else liked & allowed
