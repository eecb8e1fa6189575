"""Chooses the next token of a batch of episodes, and says exactly what it drew from."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from textenv.errors import require
from textenv.lm.decoding import start_decoding
from textenv.lm.model import LanguageModel
from textenv.lm.sampling import Sampling, draw
from textenv.lm.token_sets import TokenSet, compress
from textenv.lm.tokens import Tokens


class Choice(NamedTuple):
    token: int
    log_prob: float
    value: float
    allowed: TokenSet | None


@dataclass
class Actor:
    """Valid until the weights change.

    :param training: also keep what an update needs: values, the allowed tokens and the trunk's output
    """

    lm: LanguageModel
    sampling: Sampling
    stop_ids: Collection[int]
    generator: torch.Generator
    deterministic: bool = False
    training: bool = False
    value_head: Callable[[torch.Tensor], torch.Tensor] | None = None

    def start(self, episodes: Sequence[Tokens], pack: bool = True) -> None:
        self.episodes = list(episodes)
        self._decoder = start_decoding(self.lm, episodes, self.training, pack)

    def advance(self, tokens: Sequence[int], rows: Sequence[int]) -> None:
        """Keeps only `rows`, and appends one token to each."""
        self.episodes = [self.episodes[row].plus(token) for row, token in zip(rows, tokens, strict=True)]
        self._decoder.advance(tokens, rows)

    @torch.no_grad()
    def choose(self, allowed: torch.Tensor | None = None) -> list[Choice]:
        log_probs, allowed = self.sampling.log_probs(self._decoder.logits(), self._allowed(allowed))
        if log_probs[:, 0].isnan().any():
            raise FloatingPointError("The model's output is not finite. Lower learning_rate.")
        tokens = log_probs.argmax(1) if self.deterministic else draw(log_probs, self.generator)
        picked = log_probs.gather(1, tokens[:, None])[:, 0]
        values = self.value_head(self._decoder.hidden) if self.value_head else torch.zeros_like(picked)
        sets: Sequence[TokenSet | None] = [None] * len(tokens)
        if self.training and allowed is not None:
            sets = [compress(row) for row in allowed.cpu().numpy()]
        return list(map(Choice, tokens.tolist(), picked.tolist(), values.tolist(), sets))

    def _allowed(self, allowed: torch.Tensor | None) -> torch.Tensor | None:
        shortest = self.sampling.min_new_tokens
        too_short = [row for row, episode in enumerate(self.episodes) if len(episode.completion) < shortest]
        if too_short and self.stop_ids:
            shape = len(self.episodes), self.lm.vocab_size
            allowed = torch.ones(shape, dtype=torch.bool) if allowed is None else allowed.clone()
            allowed[torch.tensor(too_short)[:, None], sorted(self.stop_ids)] = False
        if allowed is None:
            return None
        require(allowed.any(1).all(), "The action mask and min_new_tokens leave no token to choose.")
        return allowed.to(self.lm.device)
