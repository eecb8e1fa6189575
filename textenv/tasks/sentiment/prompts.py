"""Openings of film reviews: generated from model-written parts, or cut from whole reviews."""

import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import replace

from textenv.data import Prompt, PromptSource, files
from textenv.errors import require
from textenv.tasks import packaged

_LABELLED = re.compile(r"([^\t]*)\t\s*\d+\s*")


def generated() -> list[dict[str, str]]:
    """Every fifth frame is held out with all its subjects, so no test opening is worded like a training one."""
    parts = packaged("review_openings")
    rows = []
    for (number, frame), subject in itertools.product(enumerate(parts["frames"], 1), parts["subjects"]):
        text = frame.replace("_", subject)
        rows.append({"prompt": text[0].upper() + text[1:], "split": "train" if number % 5 else "test"})
    return rows


def labelled_reviews(source: PromptSource) -> list[Prompt] | None:
    """The reviews in a TSV of text and label with no header, as SST-2 is shared. None for other sources."""
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
    if not name.lower().removesuffix(".gz").endswith(".tsv"):
        return None
    reviews: list[Prompt] = []
    for number, line in enumerate(files.lines(files.read_text(files.locate(name), name), name), 1):
        if not line.strip():
            continue
        match, origin = _LABELLED.fullmatch(line), f"{name}, line {number}"
        if match:
            reviews.append(Prompt(match[1], origin=origin))
        else:
            require(not reviews, f"{origin}: expected a review, a tab and a label, as on the lines above.")
            return None
    return reviews or None


def first_halves(reviews: Sequence[Prompt]) -> list[Prompt]:
    halves = []
    for review in reviews:
        require(review.text, f"{review.origin}: a whole review is plain text, but this is a chat.")
        words = (review.text or "").split()
        halves.append(replace(review, text=" ".join(words[: max(1, len(words) // 2)])))
    return halves
