"""Reads dialogues with an act for each turn, and cuts them into prompts."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from textenv.data import Prompt, PromptSource, read_rows
from textenv.envs.task import TEST_SHARE
from textenv.errors import InputError, require
from textenv.tasks import DATA

EXAMPLES = DATA / "dialogue_examples.jsonl"
# DailyDialog numbers them from 1.
ACTS = ("inform", "question", "directive", "commissive")
END_OF_TURN = "__eou__"
FORMATS = (
    f"A dialogue is a line of turns that end in {END_OF_TURN}, a tab, its topic, a tab and its acts; "
    "or a row with the lists `dialog` and `act`."
)


@dataclass(frozen=True)
class Dialogue:
    turns: tuple[str, ...]
    acts: tuple[str, ...]
    split: str | None
    origin: str


def is_dialogue(row: Any) -> bool:
    return END_OF_TURN in row if isinstance(row, str) else isinstance(row, Mapping) and "dialog" in row


def read_dialogues(source: PromptSource) -> list[Dialogue]:
    return [_dialogue(row, origin) for origin, row in read_rows(source)]


def windows(dialogues: Sequence[Dialogue], context_turns: int, separator: str) -> list[Prompt]:
    """A prompt for each turn that has `context_turns` before it."""
    longest = max(len(dialogue.turns) for dialogue in dialogues)
    require(
        longest > context_turns, f"context_turns={context_turns}, but no dialogue has over {longest} turns."
    )
    return [
        Prompt(
            "".join(turn + separator for turn in dialogue.turns[end - context_turns : end]),
            fields={"reference": dialogue.turns[end], "intent": dialogue.acts[end], "split": dialogue.split},
            origin=f"{dialogue.origin}, turn {end + 1}",
        )
        for dialogue in _with_splits(dialogues)
        for end in range(context_turns, len(dialogue.turns))
    ]


def act_name(act: object, where: str = "An intent") -> str:
    names = {str(number): name for number, name in enumerate(ACTS, 1)} | {name: name for name in ACTS}
    key = str(act).lower()
    require(key in names, f"{where} must be 1 to 4 or one of {', '.join(ACTS)}, not {act!r:.40}.")
    return names[key]


def _dialogue(row: Any, origin: str) -> Dialogue:
    if isinstance(row, str) and is_dialogue(row) and len(cells := row.split("\t")) >= 3:
        turns = cells[0].rstrip().removesuffix(END_OF_TURN).split(END_OF_TURN)
        row = {"dialog": turns, "act": cells[2].split()}
    is_row = isinstance(row, Mapping)
    if not is_row or not all(isinstance(row.get(key), list | tuple) for key in ("dialog", "act")):
        raise InputError(f"{origin}: this is not a dialogue with its acts. {FORMATS}")
    turns, acts = row["dialog"], row["act"]
    require(len(turns) == len(acts), f"{origin}: there are {len(turns)} turns, but {len(acts)} acts.")
    require(all(isinstance(turn, str) and turn.strip() for turn in turns), f"{origin}: a turn has no text.")
    names = tuple(act_name(act, f"{origin}: an act") for act in acts)
    return Dialogue(tuple(turn.strip() for turn in turns), names, row.get("split"), origin)


def _with_splits(dialogues: Sequence[Dialogue]) -> Sequence[Dialogue]:
    """Holds out whole dialogues: one window's reference is in the next one's prompt."""
    if any(dialogue.split in ("train", "test") for dialogue in dialogues):
        return dialogues
    # By the opening, since corpora repeat a dialogue with another ending.
    keys = [hashlib.sha256(ascii(dialogue.turns[:2]).encode()).digest() for dialogue in dialogues]
    distinct = sorted(set(keys))
    held_out = set(distinct[: min(math.ceil(TEST_SHARE * len(distinct)), len(distinct) - 1)])
    return [
        replace(dialogue, split="test" if key in held_out else "train")
        for dialogue, key in zip(dialogues, keys, strict=True)
    ]
