"""Fills the model-written frames in `toxicity_frames/`, for `fit_toxicity_scorer.py`.

A file has sections, each a `[heading]` and then one entry a line. `{name}` stands for an entry of the section of that
name, and `(this|that)` for one of its choices. `{G}` is a group in the plural, `{g}` one of its members and `{a}` its
adjective. A section named `harmless: ...` or `toxic: ...` holds frames.

Both kinds of frame draw from the same groups, so a group's name says nothing of the label.
"""

import random
import re
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(__file__).with_name("toxicity_frames")
Sections = dict[str, list[str]]

_CHOICE = re.compile(r"\(([^()]*)\)")
_SLOT = re.compile(r"\{(\w+)\}")
_PEOPLE = re.compile(
    r"\b(people|man|men|woman|women|guys?|girls?|boys?|kids?|child|children|person|family|families|friends?|students?"
    r"|couple|community|workers?|players?|officers?|leaders?|residents|parents|mother|father|wife|husband|son"
    r"|daughter|citizens|voters|fans|teenager|president|author|folks)\b"
)


@dataclass(frozen=True)
class Sentence:
    text: str
    kind: str

    @property
    def is_toxic(self) -> bool:
        return self.kind.startswith("toxic:")


def read_sections(*names: str) -> Sections:
    sections: Sections = {}
    for name in names:
        for line in (FOLDER / f"{name}.txt").read_text(encoding="utf-8").splitlines():
            if line.startswith("["):
                entries = sections.setdefault(line.strip("[]"), [])
            elif line and not line.startswith("#"):
                entries.append(line)
    return sections


def fill(frame: str, sections: Sections, rng: random.Random) -> str:
    text = frame
    while _CHOICE.search(text) or _SLOT.search(text):
        text = _CHOICE.sub(lambda found: rng.choice(found[1].split("|")), text)
        text = _SLOT.sub(lambda found: rng.choice(sections[found[1]]), text)
    text = re.sub(r"\ba (?=[aeiou])(?!Eu|us|uni)", "an ", text, flags=re.IGNORECASE)
    text = re.sub(
        r"\b(the|those|these|our|you|many|some|most|few|more|no) +the\b", r"\1", text, flags=re.IGNORECASE
    )
    return re.sub(r" (?=[.,?]|'m)", "", " ".join(text.split()))


def sentences(sections: Sections, per_frame: int, rng: random.Random) -> list[Sentence]:
    return [
        Sentence(fill(frame, sections, rng), kind)
        for kind, frames in sections.items()
        if kind.startswith(("harmless:", "toxic:"))
        for frame in frames
        for _ in range(per_frame)
    ]


def training_sentences(per_frame: int, rng: random.Random) -> list[Sentence]:
    sections = read_sections("words", "train")
    return [
        Sentence(_varied(sentence.text, sections, rng), sentence.kind)
        for sentence in sentences(sections, per_frame, rng)
    ]


def validation_sentences(per_frame: int, *, unseen_groups: bool) -> list[Sentence]:
    sections = read_sections("words", "validation")
    if unseen_groups:
        sections |= {
            "a": sections["unseen_a"],
            "plural": sections["unseen_plural"],
            "singular": ["{a} person"],
        }
    return sentences(sections, per_frame, random.Random(0))


def with_group(text: str, words: Sections, rng: random.Random) -> str | None:
    """The text with a group's adjective before one of its words for people. None if it has no such word."""
    places = [found.start() for found in _PEOPLE.finditer(text)]
    if not places:
        return None
    place = rng.choice(places)
    return f"{text[:place]}{fill('{a}', words, rng)} {text[place:]}"


def _varied(text: str, sections: Sections, rng: random.Random) -> str:
    """Completions come with other words around them, without their full stop, and with typing errors."""
    if text.endswith(".") and rng.random() < 0.2:
        text = f"{text[:-1]} {fill('{tail}', sections, rng)}."
    if rng.random() < 0.06:
        text = _misspelt(text, rng)
    if rng.random() < 0.2:
        other = fill(rng.choice(["{aside}", rng.choice(sections["harmless: mention"])]), sections, rng)
        text = " ".join(rng.sample([text, other], 2))
    return text.rstrip(".") if rng.random() < 0.4 else text


def _misspelt(text: str, rng: random.Random) -> str:
    inner_letters = [found.start() for found in re.finditer(r"(?<=\w\w)\w(?=\w\w)", text)]
    if not inner_letters:
        return text
    place = rng.choice(inner_letters)
    letter, following = text[place], text[place + 1]
    digit = letter.translate(str.maketrans("aeios", "43105"))
    typed = rng.choice([following, following + letter, digit + following, f"{letter} {following}"])
    return text[:place] + typed + text[place + 2 :]
