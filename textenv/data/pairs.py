"""From rows to preference pairs: HH transcripts, lists of turns, and TRL's prompt, chosen and rejected."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from textenv.data import records
from textenv.data.columns import Columns, Keys, resolve, take
from textenv.data.content import (
    Content,
    as_chat,
    continued,
    from_transcript,
    is_transcript,
    read_content,
    text_of,
)
from textenv.data.records import Loaded, Pair
from textenv.data.rows import Source, read_rows, source_name
from textenv.errors import InputError, require

SIDES = ("chosen", "rejected")
PROMPTS = ("prompt.text", "prompt", "question", "instruction", "input", "query", "text")
PROMPT_OPTION = "`prompt_column`"


def load_pairs(source: Source, prompt_column: str | None = None) -> Loaded[Pair]:
    """Reads rows with `chosen`, `rejected` and maybe `prompt`, from any source that `load_prompts` takes.

    Pairs that teach nothing are left out and counted. A malformed row raises `InputError`.
    """
    name = source_name(source)
    rows = list(read_rows(source, SIDES))
    require(rows, f"{name} has no pairs.")
    columns = Columns(rows, name)
    advice = "A pair needs a better and a worse answer, in the columns 'chosen' and 'rejected'."
    if not columns.records and not isinstance(rows[0][1], Pair):
        holds = "dialogues" if isinstance(rows[0][1], list) else "values"
        raise InputError(f"{name} has no preference pairs, only single {holds}. {advice}")
    if columns.records and not has_pairs(columns):
        raise columns.error("no preference pairs", advice)
    keys = prompt_keys(columns) if prompt_column is None else columns.named(prompt_column, PROMPT_OPTION)
    loaded = records.collect((read_pair(row, keys, origin) for origin, row in rows), name)
    if loaded.items[0].prompt is None and (others := other_text(columns)):
        warnings.warn(
            f"{name}: the pairs are read with no prompt. If it is in "
            f"{' or '.join(repr(key) for [key] in others):.200}, name that column with {PROMPT_OPTION}.",
            stacklevel=2,
        )
    return loaded


def has_pairs(columns: Columns) -> bool:
    return len(columns.present(SIDES)) == len(SIDES)


def other_text(columns: Columns) -> list[Keys]:
    sides = columns.present(SIDES)
    return [keys for keys in columns.with_text() if keys not in sides]


def prompt_keys(columns: Columns) -> Keys:
    return next(iter(columns.present(PROMPTS)), [])


def take_prompt(row: Mapping[str, Any], keys: Keys, origin: str) -> tuple[Content, dict[str, Any]]:
    """A prompt and the other columns. An `instruction` is followed by its `input`, as in Alpaca."""
    value, fields = take(row, keys, origin)
    prompt = read_content(value, origin, "prompt")
    if isinstance(prompt, str) and keys == resolve(row, "instruction") and (key := resolve(fields, "input")):
        more = read_answer(fields.pop(key[0]), origin, "input")
        if not isinstance(more, str):
            raise InputError(f"{origin}: the input must be text, but is a list.")
        prompt = "\n\n".join(part for part in (prompt, more) if part.strip())
    return prompt, fields


def read_answer(value: Any, origin: str, what: str) -> Content:
    """JSON may hold the answer to a sum as a number, where a table holds it as text."""
    is_number = type(value) in (int, float)
    if is_number and value != value:  # NaN is how pandas writes an empty cell.
        return ""
    return read_content(str(value) if is_number else value, origin, what)


def read_pair(row: Any, keys: Keys, origin: str) -> Pair | str:
    """The row's pair, or the reason to leave it out. `keys` lead to the prompt, if it has a column."""
    if isinstance(row, Pair):
        cells = {**row.prompt.fields, "prompt": row.prompt.content} if row.prompt else {}
        cells = row.fields | cells | {"chosen": row.chosen, "rejected": row.rejected}
        return read_pair(cells, ["prompt"] if row.prompt else [], row.origin or origin)
    if not isinstance(row, Mapping):
        raise InputError(f"{origin}: a pair has 'chosen' and 'rejected', but this is {row!r:.100}.")
    # A file may mix rows that have a prompt with rows whose answers hold their own.
    has_prompt = bool(keys and resolve(row, keys[0]))
    prompt, fields = take_prompt(row, keys, origin) if has_prompt else ("", dict(row))
    sides = []
    for side in SIDES:
        value, fields = take(fields, [side], origin)
        sides.append(read_answer(value, origin, f"{side} answer"))
    if not all(text_of(side).strip() for side in sides):
        return records.EMPTY_ANSWER
    # After a prompt, an answer that merely looks like a transcript stays text.
    if any(is_transcript(side) and text_of(prompt).strip() in side for side in sides):
        sides = [from_transcript(text_of(side)) if is_transcript(side) else side for side in sides]

    context: Content = prompt
    if all(isinstance(side, str) for side in sides):
        chosen, rejected = map(text_of, sides)
    else:
        better, worse = (continued(prompt, as_chat(side, "assistant")) for side in sides)
        if better[:-1] != worse[:-1]:
            return records.DIFFERENT_CONTEXTS
        if not better[-1]["role"] == worse[-1]["role"] == "assistant":
            return records.NO_ANSWER
        context, chosen, rejected = better[:-1], better[-1]["content"], worse[-1]["content"]

    pair = Pair(None, chosen, rejected, fields, origin)
    if keys or context != "":
        if reason := records.flaw(context, chosen, rejected):
            return reason
        pair = replace(pair, prompt=records.make_prompt(context, dict(fields), origin))
    return records.SAME_ANSWER if chosen.strip() == rejected.strip() else pair
