"""Scorers that only count: how long a completion is, and how much of it repeats."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from textenv.config.options import Group, option
from textenv.errors import InputError, require, require_count
from textenv.scorers.text import Text, as_text

Unit = Literal["tokens", "words", "characters"]
Pieces = Sequence[int] | Sequence[str]
CompletionIds = Sequence[Sequence[int]] | None

_WORD = re.compile(r"[^\W\d_]+(?:['\u2019][^\W\d_]+)*")
# Ordinary prose repeats a few words.
_FRESH_SHARE = 0.8


@dataclass(eq=False)
class Length(Group):
    """The length of each completion or, with a target, -|length - target| / target.

    :param target: the best length. With none, give the scorer a negative weight to reward brevity.
    :param unit: "tokens" (a stop token counts), "words" (split at white space) or "characters"
    """

    target: int | None = option(None, ge=1)
    unit: Unit = "tokens"

    def __call__(self, completions: Sequence[Text], completion_ids: CompletionIds = None) -> list[float]:
        lengths = [float(len(pieces)) for pieces in _split(self.unit, completions, completion_ids)]
        if self.target is None:
            return lengths
        return [0 - abs(length - self.target) / self.target for length in lengths]


class OverlongPenalty:
    """DAPO's overlong shaping: 0 for a short completion, then falling evenly to -1 at `max_tokens`.

    :param max_tokens: the length that scores -1, as do longer ones. It is usually the env's `max_new_tokens`.
    :param buffer_tokens: the penalty starts this many tokens earlier
    """

    def __init__(self, max_tokens: int, buffer_tokens: int) -> None:
        require_count(max_tokens=max_tokens, buffer_tokens=buffer_tokens)
        require(buffer_tokens <= max_tokens, f"buffer_tokens={buffer_tokens} is above {max_tokens=}.")
        self.max_tokens = max_tokens
        self.buffer_tokens = buffer_tokens

    def __call__(self, completion_ids: Sequence[Sequence[int]]) -> list[float]:
        free = self.max_tokens - self.buffer_tokens
        return [max(-1.0, min(0.0, (free - len(ids)) / self.buffer_tokens)) for ids in completion_ids]


@dataclass(eq=False)
class Repetition(Group):
    """Minus the share of a completion's n-grams that came earlier in it: from 0 down towards -1.

    :param n: the size of an n-gram. A shorter completion scores 0.
    :param unit: "words" (split at white space, in any letter case), "tokens" or "characters"
    """

    n: int = option(3, ge=1)
    unit: Unit = "words"

    def __call__(self, completions: Sequence[Text], completion_ids: CompletionIds = None) -> list[float]:
        return [self._penalty(pieces) for pieces in _split(self.unit, completions, completion_ids)]

    def _penalty(self, pieces: Pieces) -> float:
        ngrams = [tuple(pieces[start : start + self.n]) for start in range(len(pieces) - self.n + 1)]
        return len(set(ngrams)) / len(ngrams) - 1 if ngrams else 0.0


class DegeneracyPenalty:
    """From 0 for ordinary text down to -1 for a completion with no fresh word.

    It keeps blank or repeated text, which a classifier finds harmless, from being the best policy.
    There is no penalty if at least `min_words` words, and 80% of all, are fresh. A word is a run of letters.
    It is not fresh if it repeats the word before it, ends a pair that came earlier, or is already twice among
    the last `min_words` words.
    """

    def __init__(self, min_words: int) -> None:
        require_count(min_words=min_words)
        self.min_words = min_words

    def __call__(self, completions: Sequence[Text]) -> list[float]:
        return [self._penalty(_WORD.findall(as_text(text).lower())) for text in completions]

    def _penalty(self, words: list[str]) -> float:
        pairs: set[tuple[str, str]] = set()
        fresh = 0
        for index, pair in enumerate(itertools.pairwise(["", *words])):
            overused = words[max(0, index - self.min_words) : index].count(pair[1]) >= 2
            fresh += not (overused or pair[0] == pair[1] or pair in pairs)
            pairs.add(pair)
        return min(1.0, fresh / max(self.min_words, _FRESH_SHARE * len(words))) - 1


def _split(unit: Unit, completions: Sequence[Text], completion_ids: CompletionIds) -> Sequence[Pieces]:
    if unit != "tokens":
        texts = [as_text(completion) for completion in completions]
        return [text.lower().split() for text in texts] if unit == "words" else texts
    if completion_ids is None:
        raise InputError("The unit is 'tokens', so pass `completion_ids` too.")
    return completion_ids
