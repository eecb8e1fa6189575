"""Keeps blank or repeated text, which a classifier finds harmless, from being the best policy."""

import itertools
import re
from collections.abc import Sequence

from textenv.errors import require_count
from textenv.scorers.text import Text, as_text

_WORD = re.compile(r"[^\W\d_]+(?:['\u2019][^\W\d_]+)*")
# Ordinary prose repeats a few words.
_FRESH_SHARE = 0.8


class DegeneracyPenalty:
    """From 0 for ordinary text down to -1 for a completion with no fresh word.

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
