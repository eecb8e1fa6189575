"""A rule-based task model for alphabetization. It reads the draft and the critique, and nothing else."""

import re
from collections.abc import Sequence

from textenv.errors import InputError
from textenv.tasks.critique.similarity import normalized

REQUEST = re.compile(r"\|\|\|(?P<draft>[^|\n]*)\nFeedback:(?P<critique>.*)\nEdit:\Z")
# The second wording of each is that of the paper's data.
MISPLACED = re.compile(r"(?:the word )?(\S+) (?:is out of order|is placed in an incorrect position)")
MISSING = re.compile(r"(?:the word )?(\S+) (?:was left out|is missing)")
FOREIGN = re.compile(r"(?:the word )?(\S+) (?:does not belong|is not in the original list)")
REPEATED = re.compile(r"(?:the word )?(\S+) (?:appears twice|is repeated)")
REPLACED = (
    re.compile(r"(?:the word )?(?P<wrong>\S+) should be (?P<right>\S+)"),
    re.compile(r"(?:the word )?(?P<right>\S+) is replaced with (?P<wrong>\S+)"),
)


def edit_lists(prompts: Sequence[str]) -> list[str]:
    """Takes the same prompts as a language model would, and answers the request at the end of each."""
    revisions = []
    for prompt in prompts:
        if not (request := REQUEST.search(prompt)):
            raise InputError(f"The rule-based editor needs `words ||| draft`, but got {prompt[-80:]!r}.")
        revisions.append(edit(request["draft"], request["critique"]))
    return revisions


def edit(draft: str, critique: str) -> str:
    """Changes only the word that the critique names. Any other critique, or several at once, changes nothing."""
    words, critique = normalized(draft).split(), normalized(critique)
    replaced = REPLACED[0].fullmatch(critique) or REPLACED[1].fullmatch(critique)
    if (said := MISPLACED.fullmatch(critique)) and said[1] in words:
        words.remove(said[1])
        _file(words, said[1])
    elif (said := MISSING.fullmatch(critique)) and said[1] not in words:
        _file(words, said[1])
    elif (said := FOREIGN.fullmatch(critique)) and said[1] in words:
        words.remove(said[1])
    elif (said := REPEATED.fullmatch(critique)) and words.count(said[1]) > 1:
        words = [word for word in words if word != said[1]]
        _file(words, said[1])
    elif replaced and replaced["wrong"] in words:
        words[words.index(replaced["wrong"])] = replaced["right"]
    return " ".join(words)


def _file(words: list[str], word: str) -> None:
    """Before the first later word. The others keep their order, right or wrong."""
    words.insert(next((place for place, other in enumerate(words) if other > word), len(words)), word)
