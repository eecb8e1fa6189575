"""Cuts work into batches."""

import math
from collections.abc import Callable, Iterable, Sequence, Sized
from typing import TypeVar

Item = TypeVar("Item")
Text = TypeVar("Text", bound=Sized)
Result = TypeVar("Result")


def batched(items: Sequence[Item], size: int) -> list[list[Item]]:
    return [list(items[start : start + size]) for start in range(0, len(items), size)]


def map_by_length(
    compute: Callable[[list[Text]], Iterable[Result]], items: Sequence[Text], size: int
) -> list[Result]:
    """A result for each item, in order. Items of like length are computed together, which saves padding."""
    results: dict[int, Result] = {}
    for rows in batched(sorted(range(len(items)), key=lambda row: len(items[row])), size):
        results.update(zip(rows, compute([items[row] for row in rows]), strict=True))
    return [results[row] for row in range(len(items))]


def even_rows(count: int, most: int) -> int:
    """The batch size, at most `most`, that covers `count` episodes with the least waste."""
    return math.ceil(count / math.ceil(count / most))
