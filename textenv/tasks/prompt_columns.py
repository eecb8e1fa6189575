"""Finds the columns that a task reads, and checks each of their cells before training."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from textenv.data import Prompt, PromptSource, read_rows
from textenv.data.rows import PROMPT_COLUMNS
from textenv.errors import InputError, require


def peek(source: PromptSource, expected: Collection[str] = ()) -> tuple[PromptSource, Any]:
    """The source, fit to be read again even if it was a generator, and its first row or None."""
    if not isinstance(source, str | os.PathLike):
        source = [row for _, row in read_rows(source)]
    return source, next((row for _, row in read_rows(source, (*PROMPT_COLUMNS, *expected))), None)


def with_column(
    prompts: Sequence[Prompt], name: str, candidates: Sequence[str], check: Callable[[object, str], object]
) -> list[Prompt]:
    """Copies the first of `candidates` that the prompts have to `name`. `check` gets a cell and its place."""
    columns = list(dict.fromkeys(column for prompt in prompts for column in prompt.fields))
    found = next((column for column in candidates if column in columns), None)
    if found is None:
        raise InputError(
            f"This task's reward needs a column {' or '.join(map(repr, candidates))}. "
            f"Beside the prompt, there is {', '.join(map(repr, columns)) or 'none'}."
        )
    for prompt in prompts:
        require(found in prompt.fields, f"{prompt.origin}: the row has no {found!r}.")
        check(prompt.fields[found], f"{prompt.origin}: {found!r}")
    return [replace(prompt, fields=prompt.fields | {name: prompt.fields[found]}) for prompt in prompts]
