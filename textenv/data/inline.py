"""Catches a prompt that YAML has split at its colon, as in `- Translate to French: good day`."""

import json
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from textenv.data import guessing
from textenv.data.rows import KNOWN_COLUMNS, Source
from textenv.errors import InputError

KNOWN = (*KNOWN_COLUMNS, *guessing.RARER_PROMPT_COLUMNS)
_is_yaml = ContextVar("is_yaml", default=False)


@contextmanager
def written_in_yaml() -> Iterator[None]:
    """Inside, a row that could be a split prompt is refused. Only a task knows which columns it reads."""
    token = _is_yaml.set(True)
    try:
        yield
    finally:
        _is_yaml.reset(token)


def check_quoted(source: Source, rows: Sequence[tuple[str, Any]], column: str | None = None) -> None:
    """Only a list can have come from YAML, and only a row of one key can be such a prompt."""
    if not isinstance(source, list | tuple):
        return
    single = [each for each in rows if isinstance(each[1], dict) and len(each[1]) == 1]
    # For each key, the first row that has it.
    firsts = {key: each for each in reversed(single) for key in each[1]}
    is_uniform = len(single) == len(rows) and len(firsts) == 1
    for key, (origin, row) in reversed(firsts.items()):
        value = row[key]
        name = str(key).strip().casefold()
        is_named = column is not None and name == column.strip().casefold().partition(".")[0]
        is_nested = isinstance(value, list | dict) and " " not in name
        if key in KNOWN or name in ("prompt", (column or "prompt").casefold()) or is_named or is_nested:
            continue
        line = f"{key}: {'' if value is None else value}".strip()
        problem = (
            f"{origin}: the row has no 'prompt', only the column {key!r:.100}. If it is all one prompt, "
            f"quote it in YAML: - {json.dumps(line[:200], ensure_ascii=False)}. "
            "If that is a column, name it with `prompt_column`."
        )
        # One word could be either: `sentence: ...` or `summarize: ...`. A program more likely means a column.
        is_column = name.isidentifier() and (key == name or name in KNOWN or len(rows) > 1)
        if _is_yaml.get() or not (is_uniform and is_column):
            raise InputError(problem)
        warnings.warn(problem, stacklevel=3)
