"""Generates lists to alphabetize: a sorted list, a draft with errors in it, and a critique that names one."""

import random
from collections.abc import Callable
from typing import Any

from textenv.errors import require, require_count
from textenv.tasks import packaged
from textenv.tasks.critique.editor import edit

WORDS: list[str] = packaged("alphabetize")["words"]
MAX_WORDS = 100
NO_CHANGE = "no change needed"

# Each changes `draft` at `word`, and returns the critique. `foreign` is a word that the list lacks.
Corruption = Callable[[list[str], str, str, random.Random], str]


def _move(draft: list[str], word: str, foreign: str, rng: random.Random) -> str:
    elsewhere = [place for place in range(len(draft)) if draft[place] != word]
    draft.remove(word)
    draft.insert(rng.choice(elsewhere), word)
    return f"{word} is out of order"


def _delete(draft: list[str], word: str, foreign: str, rng: random.Random) -> str:
    draft.remove(word)
    return f"{word} was left out"


def _insert(draft: list[str], word: str, foreign: str, rng: random.Random) -> str:
    draft.insert(rng.randint(0, len(draft)), foreign)
    return f"{foreign} does not belong"


def _replace(draft: list[str], word: str, foreign: str, rng: random.Random) -> str:
    draft[draft.index(word)] = foreign
    return f"{foreign} should be {word}"


def _duplicate(draft: list[str], word: str, foreign: str, rng: random.Random) -> str:
    draft.insert(rng.randint(0, len(draft)), word)
    return f"{word} appears twice"


CORRUPTIONS: dict[str, Corruption] = {
    "move": _move,
    "delete": _delete,
    "insert": _insert,
    "replace": _replace,
    "duplicate": _duplicate,
}


def word_lists(
    count: int, *, seed: int = 0, min_words: int = 4, max_words: int = 7, errors: int = 1
) -> list[dict[str, Any]]:
    """Rows of `text` (words ||| draft), `summary` (the sorted list), `critique` and `kind`.

    A larger `count` gives the same rows, and then more. One draft in six is right, and the others have `errors`
    errors, of kinds drawn evenly. The critique and the kind are those of the last error made.
    """
    require_count(count=count)
    require(
        1 <= errors < min_words <= max_words <= MAX_WORDS,
        f"Lists need 1 <= errors < min_words <= max_words <= {MAX_WORDS}, "
        f"but have {errors}, {min_words} and {max_words}.",
    )
    rng = random.Random(seed)
    return [_row(rng.sample(WORDS, rng.randint(min_words, max_words)), errors, rng) for _ in range(count)]


def edited_lists(count: int, *, seed: int = 3, random_share: float = 0.25) -> list[dict[str, str]]:
    """Rows of `text` (words ||| draft), `critique` and `summary` (the draft after the edit that it asks for).

    :param seed: of the lists. The env's own have the seeds 0 and 1.
    :param random_share: of the critiques, which are drawn at random in place of the gold one. An editor that
        only ever sees the right list as its target has no reason to read them.
    """
    require(0 <= random_share <= 1, f"random_share must be from 0 to 1, not {random_share}.")
    rng = random.Random(f"critiques {seed}")
    rows = []
    for row in word_lists(count, seed=seed):
        words, draft = row["text"].split(" ||| ")
        critique = row["critique"]
        if rng.random() < random_share:
            critique = _random_critique(words.split(), draft.split(), rng)
        rows.append({"text": row["text"], "critique": critique, "summary": edit(draft, critique)})
    return rows


def _random_critique(words: list[str], draft: list[str], rng: random.Random) -> str:
    """Like a critic's mistakes, it is well worded and names words that are there."""
    kind = rng.choice([*CORRUPTIONS, "none"])
    if kind == "none":
        return NO_CHANGE
    return CORRUPTIONS[kind](list(words), rng.choice(words), rng.choice(draft), rng)


def _row(words: list[str], errors: int, rng: random.Random) -> dict[str, Any]:
    answer = sorted(words)
    draft = answer
    kind, critique = "none", NO_CHANGE
    is_wrong = rng.randint(0, len(CORRUPTIONS)) > 0
    while is_wrong and draft == answer:  # Two moves can undo each other.
        draft = list(answer)
        unused = [word for word in WORDS if word not in words]
        for word in rng.sample(words, errors):
            kind = rng.choice(list(CORRUPTIONS))
            similar = [other for other in unused if other[0] == word[0]] if kind == "replace" else []
            foreign = rng.choice(similar or unused)
            unused.remove(foreign)
            critique = CORRUPTIONS[kind](draft, word, foreign, rng)
    text = f"{' '.join(words)} ||| {' '.join(draft)}"
    return {"text": text, "summary": " ".join(answer), "critique": critique, "kind": kind}
