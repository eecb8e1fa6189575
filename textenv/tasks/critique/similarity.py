"""The measures of alphabetization. They ignore letter case, punctuation and the width of spaces."""

import string
from collections.abc import Sequence

from textenv.scorers.overlap import References, as_references

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def normalized(text: str) -> str:
    return " ".join(text.lower().translate(_NO_PUNCTUATION).split())


def edit_distance(first: str, second: str) -> int:
    """Levenshtein's, on characters."""
    above = list(range(len(second) + 1))
    for row, mine in enumerate(first, 1):
        costs = [row]
        for column, theirs in enumerate(second):
            costs.append(min(above[column] + (mine != theirs), above[column + 1] + 1, costs[-1] + 1))
        above = costs
    return above[-1]


def similarity(completions: Sequence[str], reference: Sequence[References]) -> list[float]:
    """1 less the edit distance over the longer length, for the nearest reference."""
    return [
        max(_similarity(normalized(text), normalized(answer)) for answer in as_references(answers))
        for text, answers in zip(completions, reference, strict=True)
    ]


def exact_match(completions: Sequence[str], reference: Sequence[References]) -> list[float]:
    return [
        float(normalized(text) in map(normalized, as_references(answers)))
        for text, answers in zip(completions, reference, strict=True)
    ]


def improvement(
    completions: Sequence[str], draft: Sequence[str], reference: Sequence[References]
) -> list[float]:
    """1 for a right revision, even of a draft that was right. Otherwise the change in similarity."""
    pairs = zip(similarity(completions, reference), similarity(draft, reference), strict=True)
    return [1.0 if after == 1 else after - before for after, before in pairs]


def _similarity(text: str, answer: str) -> float:
    return 1.0 if text == answer else 1 - edit_distance(text, answer) / max(len(text), len(answer))
