"""From rows to prompts: finds the prompt column and checks what is in it."""

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from textenv.data import guessing, pairs, records
from textenv.data.columns import ROW, Columns, Keys, cell
from textenv.data.content import (
    Content,
    checked,
    from_turns,
    is_transcript,
    is_turn_list,
    refuse_table_as_lists,
    split_answer,
    text_of,
)
from textenv.data.inline import check_quoted
from textenv.data.layouts import Layout
from textenv.data.records import Prompt
from textenv.data.rows import KNOWN_COLUMNS, Source, read_rows
from textenv.errors import InputError, require

PromptSource: TypeAlias = Source
OPTION = "`prompt_column` (`column` in load_prompts)"


def load_prompts(source: PromptSource, column: str | None = None) -> list[Prompt]:
    """Reads prompts from a list, a file, a folder, a `datasets.Dataset` or `hf://datasets/OWNER/NAME/FILE`.

    `column` names the column that holds them, or a dotted path into it; left out, it is found when plain.
    A conversation that ends with an answer gives the turns before it, and the answer as the field `reference`.
    Anything that cannot be used raises `InputError`, naming the file, line and cause.
    """
    require(column is None or isinstance(column, str), f"The prompt column must be a name, not {column!r}.")
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "The prompt source"
    rows = list(read_rows(source, KNOWN_COLUMNS if column is None else [column]))
    require(rows, f"{name} has no prompts.")
    refuse_table_as_lists(rows[0][1], rows[0][0], KNOWN_COLUMNS)
    if len(rows) == 1 and is_turn_list(rows[0][1]) and ".jsonl" in Path(name.lower()).suffixes:
        raise InputError(
            f"{name}: its one line could be a list of prompts or the turns of one dialogue. For prompts, rename "
            'the file to .json. For a dialogue, write each turn as {"role": ..., "content": ...}.'
        )
    check_quoted(source, rows, column)
    columns = Columns(rows, name)
    keys = []
    if column is not None and (columns.records or not isinstance(rows[0][1], Prompt)):
        keys = columns.named(column, OPTION)
    elif columns.records:
        keys = _guess(columns)
    if keys in guessing.sides(columns) and column is None:
        reader = pairs.PairReader(columns)
        return _collect((_prompt_of_pair(reader, row, origin) for origin, row in rows), name)
    layout = Layout(columns, keys, is_named=column is not None, joins_input=False)
    return _collect((_to_prompt(row, layout, origin) for origin, row in rows), name)


def _guess(columns: Columns) -> Keys:
    """The prompts' column, which is that of the chosen answers if pairs hold the prompts."""
    candidates = guessing.usual_prompts(columns)
    if len(candidates) != 1 and _has_paired_dialogues(columns):
        return guessing.sides(columns)[0]
    keys = columns.only(candidates or guessing.unusual_prompts(columns), "prompts", OPTION)
    guessing.refuse_answered(columns, keys, OPTION)
    return guessing.fuller_conversation(columns, keys) or keys


def _has_paired_dialogues(columns: Columns) -> bool:
    if not (sides := guessing.sides(columns)):
        return False
    if isinstance(columns.example(sides[0]), list):
        return True
    return any(is_transcript(cell(row, sides[0])) for row in columns.records)


def _collect(results: Iterable[Prompt | str], name: str) -> list[Prompt]:
    loaded = records.collect(results, name)
    if loaded.skipped:
        warnings.warn(f"{name}: {loaded.summary()}.", stacklevel=3)
    return loaded.items


def _prompt_of_pair(reader: pairs.PairReader, row: Any, origin: str) -> Prompt | str:
    pair = reader.read(row, origin)
    if isinstance(pair, str):
        return pair
    if pair.prompt is None:
        return records.NO_PROMPT
    return replace(pair.prompt, fields={"chosen": pair.chosen, "rejected": pair.rejected, **pair.fields})


def _to_prompt(row: Any, layout: Layout, origin: str) -> Prompt | str:
    if isinstance(row, str):
        _refuse_empty(checked(row, origin, "prompt"), origin)
        return Prompt(row, origin=origin)
    if isinstance(row, Prompt):
        _refuse_empty(checked(row.content, row.origin or origin, "prompt"), row.origin or origin)
        return row if row.origin else replace(row, origin=origin)
    fields: dict[str, Any] = {}
    if isinstance(row, ROW):
        content, fields = layout.take(row, origin)
        if layout.holds_conversations and content == []:
            return records.NO_PROMPT
        content = layout.finish(content, fields, origin)
    else:
        content = checked(from_turns(row) if is_turn_list(row) else row, origin, "prompt")
    _refuse_empty(content, origin)
    if isinstance(content, str):
        return Prompt(content, None, fields, origin)
    if not _is_prefilled(fields):
        content, answer = split_answer(content)
        if answer and all(message["role"] == "system" for message in content):
            return records.NO_PROMPT
        if answer and layout.is_prompt_column:
            # It names no row, so that it is shown once.
            warnings.warn(
                "A chat in the column 'prompt' ends with an assistant's turn, which is read as the reference. "
                "For the model to go on from it, give the row chat_template_kwargs: {continue_final_message: true}.",
                stacklevel=1,
            )
        if answer:
            fields.setdefault("reference", text_of(answer))
        if answer and any(message.get("tool_calls") for message in answer):
            fields.setdefault("reference_messages", answer)
    return Prompt(None, content, fields, origin)


def _is_prefilled(fields: Mapping[str, Any]) -> bool:
    """Whether the last assistant turn is a beginning, for the model to go on from."""
    options = fields.get("chat_template_kwargs")
    return isinstance(options, Mapping) and bool(options.get("continue_final_message"))


def _refuse_empty(content: Content, origin: str) -> None:
    if records.is_empty(content):
        raise InputError(f"{origin}: the prompt is empty.")
