"""From rows to prompts: finds the prompt column and checks what is in it."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from textenv.data import pairs, records
from textenv.data.columns import Columns, Keys, take
from textenv.data.content import (
    check_content,
    from_turns,
    is_transcript,
    is_turn_list,
    refuse_chat_as_text,
    refuse_table_as_lists,
    text_of,
)
from textenv.data.records import Prompt
from textenv.data.rows import PROMPT_COLUMNS, Source, read_rows
from textenv.errors import InputError, require

PromptSource: TypeAlias = Source
OPTION = "`prompt_column` (`column` in load_prompts)"


def load_prompts(source: PromptSource, column: str | None = None) -> list[Prompt]:
    """Reads prompts from a list, a file, a `datasets.Dataset` or `hf://datasets/OWNER/NAME/FILE`.

    `column` names the column that holds them, or a dotted path into it; left out, it is found when plain.
    Anything that cannot be used raises `InputError`, naming the file, line and cause.
    """
    require(column is None or isinstance(column, str), f"The prompt column must be a name, not {column!r}.")
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "The prompt source"
    rows = list(read_rows(source, PROMPT_COLUMNS if column is None else [column]))
    require(rows, f"{name} has no prompts.")
    refuse_table_as_lists(rows[0][1], rows[0][0], PROMPT_COLUMNS)
    if len(rows) == 1 and is_turn_list(rows[0][1]) and ".jsonl" in Path(name.lower()).suffixes:
        raise InputError(
            f"{name}: its one line could be a list of prompts or the turns of one dialogue. For prompts, rename "
            'the file to .json. For a dialogue, write each turn as {"role": ..., "content": ...}.'
        )
    columns = Columns(rows, name)
    keys = []
    if column is not None and (columns.records or not isinstance(rows[0][1], Prompt)):
        keys = columns.named(column, OPTION)
    elif columns.records:
        candidates = columns.usual_prompts() or columns.with_text()
        if len(candidates) != 1 and _has_paired_dialogues(columns):
            return _prompts_of_pairs(rows, columns)
        keys = columns.only(candidates, "prompts", OPTION)
    return [_to_prompt(row, keys, origin) for origin, row in rows]


def _has_paired_dialogues(columns: Columns) -> bool:
    if not pairs.has_pairs(columns):
        return False
    [[key]] = columns.present(["chosen"])
    return any(isinstance(row.get(key), list) or is_transcript(row.get(key, "")) for row in columns.records)


def _prompts_of_pairs(rows: list[tuple[str, Any]], columns: Columns) -> list[Prompt]:
    keys = pairs.prompt_keys(columns)
    loaded = records.collect((_prompt_of_pair(row, keys, origin) for origin, row in rows), columns.name)
    if loaded.skipped:
        warnings.warn(f"{columns.name}: {loaded.summary()}.", stacklevel=3)
    return loaded.items


def _prompt_of_pair(row: Any, keys: Keys, origin: str) -> Prompt | str:
    pair = pairs.read_pair(row, keys, origin)
    if isinstance(pair, str):
        return pair
    if pair.prompt is None:
        return records.NO_PROMPT
    return replace(pair.prompt, fields={"chosen": pair.chosen, "rejected": pair.rejected, **pair.fields})


def _to_prompt(row: Any, keys: Keys, origin: str) -> Prompt:
    if isinstance(row, Prompt):
        _check(row.content, row.origin or origin)
        return row if row.origin else replace(row, origin=origin)
    content = row
    fields: dict[str, Any] = {}
    if isinstance(row, Mapping):
        content, fields = take(row, keys, origin)
        if keys == ["messages"]:
            refuse_chat_as_text(content, origin)
    elif is_turn_list(row):
        content = from_turns(row)
        if content[-1]["role"] == "assistant":
            fields = {"reference": content.pop()["content"]}
    _check(content, origin)
    content = content if isinstance(content, str) else [dict(message) for message in content]
    return records.make_prompt(content, fields, origin)


def _check(content: object, origin: str) -> None:
    check_content(content, origin, "prompt")
    require(text_of(content).strip(), f"{origin}: the prompt is empty.")
