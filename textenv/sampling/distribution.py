"""The distribution that tokens are drawn from, and the draw."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from textenv.errors import require, require_count


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn. Training follows the same distribution; a model's own defaults play no part.

    :param temperature: divides the logits
    :param top_k: keep only this many of the likeliest tokens
    :param top_p: then keep the fewest likeliest tokens that hold this much probability
    :param min_new_tokens: bar the stop tokens until the completion is this long
    :param repetition_penalty: first of all, weakens the logits of tokens that the completion already has:
        it divides a positive one and multiplies a negative one. The prompt's tokens do not count.
    """

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    min_new_tokens: int = 0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        require(
            0 < self.temperature < math.inf,
            f"temperature must be above 0, not {self.temperature}. "
            "For greedy text, generate with `deterministic`.",
        )
        require_count(top_k=self.top_k)
        require(0 < self.top_p <= 1, f"top_p must be above 0 and at most 1, not {self.top_p}.")
        require(self.min_new_tokens >= 0, f"min_new_tokens must be at least 0, not {self.min_new_tokens}.")
        require(
            0 < self.repetition_penalty < math.inf,
            f"repetition_penalty must be above 0, not {self.repetition_penalty}. 1 is no penalty.",
        )

    def log_probs(
        self, logits: torch.Tensor, allowed: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Log-probs [rows, vocabulary] over the `allowed` tokens that top-k and top-p keep, and those tokens."""
        if self.temperature != 1:
            logits = logits / self.temperature
        if allowed is not None:
            logits = logits.masked_fill(~allowed, -math.inf)
        if self.top_k is not None and self.top_k < logits.shape[1]:
            logits = logits.masked_fill(logits < logits.topk(self.top_k).values[:, -1:], -math.inf)
        if self.top_p < 1:
            logits = logits.masked_fill(~nucleus(logits, self.top_p), -math.inf)
        filtered = allowed is not None or self.top_k is not None or self.top_p < 1
        return logits.log_softmax(1), (logits > -math.inf) if filtered else None


def nucleus(logits: torch.Tensor, mass: float, at_least: int = 1) -> torch.Tensor:
    """Marks the fewest likeliest tokens of each row that hold `mass`, and any that tie with the last."""
    # Only values are needed, and numpy sorts those ten times faster than torch does on a CPU.
    ranked = -(torch.from_numpy(np.sort(-logits.numpy())) if logits.is_cpu else (-logits).sort().values)
    held = ranked.softmax(1).cumsum(1)
    last = torch.searchsorted(held, held[:, -1:] * mass)
    return logits >= ranked.gather(1, last.clamp(min=at_least - 1).clamp(max=logits.shape[1] - 1))


def draw(log_probs: torch.Tensor, generator: torch.Generator | None) -> torch.Tensor:
    """One token for each row. A row of NaN gives any token, so that the caller can say what went wrong."""
    if not log_probs.is_cpu:
        # The first of exponential clocks to ring. `multinomial` does the same, but NaN there ends a GPU's process.
        times = torch.empty_like(log_probs).exponential_(generator=generator)
        return (log_probs.exp() / times.clamp_(min=torch.finfo(times.dtype).tiny)).argmax(1)
    # Inverting the cumulative sum is 25 times faster than `multinomial` on a CPU.
    cumulative = log_probs.softmax(1).cumsum_(1)
    targets = (1 - torch.rand(len(log_probs), 1, generator=generator)) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, targets)[:, 0].clamp_(max=log_probs.shape[1] - 1)
