"""Keeps blank or repeated text, which a classifier finds harmless, from being the best policy."""

import itertools
import re
from collections.abc import Sequence

from textenv.errors import require
from textenv.scorers.text import Text, as_text

_WORD = re.compile(r"[^\W\d_]+(?:['\u2019][^\W\d_]+)*")


class DegeneracyPenalty:
    """0 for a completion with `min_words` fresh words, falling evenly to -1 for one with none.

    A word is a run of letters. It is not fresh if it repeats the word before it, ends a pair of words that
    came earlier, or has been used twice already in its stretch of `min_words` words.
    """

    def __init__(self, min_words: int) -> None:
        require(min_words >= 1, f"min_words must be at least 1, not {min_words}.")
        self.min_words = min_words

    def __call__(self, completions: Sequence[Text]) -> list[float]:
        return [min(1.0, self._fresh_words(as_text(text)) / self.min_words) - 1 for text in completions]

    def _fresh_words(self, text: str) -> int:
        words = _WORD.findall(text.lower())
        pairs: set[tuple[str, str]] = set()
        fresh = 0
        for index, pair in enumerate(itertools.pairwise(["", *words])):
            overused = words[max(0, index - self.min_words) : index].count(pair[1]) >= 2
            fresh += not (overused or pair[0] == pair[1] or pair in pairs)
            pairs.add(pair)
        return fresh
