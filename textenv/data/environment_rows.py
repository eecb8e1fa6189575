"""Rows for an environment's `reset`. They need no prompt, since the environment may write it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from textenv.data import guessing
from textenv.data.columns import Columns
from textenv.data.prompts import PromptSource, load_prompts
from textenv.data.records import Prompt
from textenv.data.rows import KNOWN_COLUMNS, read_rows, source_name
from textenv.errors import require


def load_rows(source: PromptSource, column: str | None = None) -> list[Prompt]:
    """Each has all its columns in `fields`. A row with no prompt has an empty list of messages."""
    source = list(source) if isinstance(source, Iterator) else source
    rows = list(read_rows(source, KNOWN_COLUMNS if column is None else [column]))
    require(rows, f"{source_name(source)} has no rows.")
    records = {origin: dict(row) for origin, row in rows if isinstance(row, Mapping)}
    is_table = len(records) == len(rows)
    if is_table and column is None and not guessing.usual_prompts(Columns(rows, source_name(source))):
        return [Prompt(messages=[], fields=row, origin=origin) for origin, row in records.items()]
    return [
        replace(each, fields=records.get(each.origin, {}) | each.fields)
        for each in load_prompts(source, column)
    ]
