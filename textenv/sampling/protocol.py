"""What any source of tokens offers, and the one loop that drives it."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from textenv.core.stop_rules import StopRules
from textenv.core.transcript import Ids, Transcript
from textenv.lm.model import LanguageModel
from textenv.lm.token_sets import TokenSet


class Choices(NamedTuple):
    """The next token of each row of a stream.

    :param log_probs: under the distribution that was really sampled
    :param values: the critic's estimates. With None, an agent that needs them computes them later.
    :param allowed: the tokens that each row could have drawn. None stands for all of them.
    """

    tokens: np.ndarray
    log_probs: np.ndarray
    values: np.ndarray | None = None
    allowed: Sequence[TokenSet] | None = None


class Stream(Protocol):
    """A batch of episodes that are under way."""

    def choose(self, masks: np.ndarray | None) -> Choices:
        """`masks` [rows, vocabulary] marks the tokens that may be chosen."""

    def advance(self, rows: Sequence[int], new_ids: Sequence[Ids]) -> None:
        """Keeps only `rows`, and appends to each its action and then any tokens that the env added.

        A row with no new ids is paused: it waits for a reply, and `choose` leaves it out until it gets some.
        """


class Sampler(Protocol):
    """Draws a policy's tokens."""

    def start(self, transcripts: Sequence[Transcript]) -> Stream:
        """The stream is valid until the weights change."""

    def load_weights(self, lm: LanguageModel, version: int) -> None:
        """Later streams sample from `lm`, which has taken `version` optimiser steps."""


def decode(stream: Stream, rows: int, step: Callable[[list[int]], Mapping[int, Ids]]) -> None:
    """Runs until every row has ended. `step(live rows)` returns the new ids of each one that goes on or waits."""
    kept = live = list(range(rows))
    while live:
        new_ids = step(live)
        places = [place for place, row in enumerate(kept) if row in new_ids]
        kept = [kept[place] for place in places]
        live = [row for row in kept if new_ids[row]]
        if live:
            stream.advance(places, [new_ids[row] for row in kept])


def complete(sampler: Sampler, prompts: Sequence[Ids], rules: StopRules) -> list[str]:
    """The text that follows each prompt, with no env."""
    stream = sampler.start([Transcript(prompt) for prompt in prompts])
    completions: list[list[int]] = [[] for _ in prompts]

    def step(live: list[int]) -> dict[int, Ids]:
        for row, token in zip(live, stream.choose(None).tokens.tolist(), strict=True):
            completions[row].append(token)
        return {row: (completions[row][-1],) for row in live if not rules.new_finish_reason(completions[row])}

    decode(stream, len(prompts), step)
    return [rules.text(ids) for ids in completions]
