"""Openings of film reviews: generated from model-written parts, or cut from whole reviews."""

import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import replace

from textenv.data import Prompt, PromptSource, files
from textenv.errors import require

SUBJECTS = (
    "this movie",
    "the film",
    "the sequel",
    "this thriller",
    "the remake",
    "this comedy",
    "the documentary",
    "her latest picture",
    "this western",
    "the first episode",
)
# Every fifth is held out with all its subjects, so no test opening has the wording of a training one.
FRAMES = (
    "I rented _ last night, and",
    "I had low hopes for _, and it",
    "The acting in _ is",
    "Half an hour into _, I",
    "My sister made me watch _, which",
    "The trouble with _ is that",
    "Critics disliked _, but",
    "What struck me about _ was",
    "The script of _ feels",
    "I nearly walked out of _, but",
    "After seeing _ twice, I think",
    "_ starts slowly and",
    "_ was made on a tiny budget, and",
    "Nobody warned me that _ would",
    "The ending of _ left me",
    "I wanted to like _, and",
    "At nearly three hours, _",
    "Compared with the book, _",
    "The director of _ seems to",
    "For all its flaws, _",
    "We saw _ in an empty cinema, and",
    "The plot of _ is thin, and the",
    "If you ask me, _ is",
    "The music in _ is so",
    "_ has a famous cast, yet",
    "I fell asleep during _ the first time, but",
    "There is a scene in _ where",
    "Ten years on, _ still",
    "The dialogue in _ sounds",
    "I paid full price for _ and",
    "Some people call _ boring. I",
    "_ tries hard to be",
    "My kids sat through _ and",
    "On paper, _ should be",
    "The lead actor in _ gives",
    "I do not usually write reviews, but _",
    "_ is not what the trailer promised. It",
    "When the credits of _ rolled,",
    "The special effects in _ look",
    "It is hard to believe that _",
    "_ lost money at the box office because",
    "I expected _ to be",
    "The characters in _ are",
    "Whoever edited _ must have",
    "The second half of _ turns into",
    "Despite a weak opening, _",
    "A friend lent me _, saying it was",
    "_ is the kind of thing that",
    "To be honest, _ made me",
    "I have mixed feelings about _, since",
)
_LABELLED = re.compile(r"([^\t]*)\t\s*\d+\s*")


def generated() -> list[dict[str, str]]:
    rows = []
    for (number, frame), subject in itertools.product(enumerate(FRAMES, 1), SUBJECTS):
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
