"""From rows to prompts: finds the prompt column and checks what is in it."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from textenv.data.rows import PROMPT_COLUMNS, Source, is_blank, read_rows
from textenv.data.tables import NUMBER
from textenv.errors import InputError, require

PromptSource: TypeAlias = Source
HALF_CHARACTER = re.compile("[\ud800-\udfff]")
CHAT_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content)["']""")


@dataclass(frozen=True, slots=True)
class Prompt:
    """Plain `text` or chat `messages`, with the row's other columns and the place it came from."""

    text: str | None = None
    messages: list[dict[str, Any]] | None = None
    fields: dict[str, Any] = field(default_factory=dict)
    origin: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        if (self.text is None) == (self.messages is None):
            raise InputError("A Prompt takes exactly one of `text` and `messages`.")

    @property
    def content(self) -> str | list[dict[str, Any]]:
        return self.text if self.text is not None else self.messages or []


def load_prompts(source: PromptSource, column: str | None = None) -> list[Prompt]:
    """Reads prompts from a list, a file, a `datasets.Dataset` or `hf://datasets/OWNER/NAME/FILE`.

    `column` names the column that holds them, or a dotted path into it; left out, it is found when plain.
    Anything that cannot be used raises `InputError`, naming the file, line and cause.
    """
    require(column is None or isinstance(column, str), f"The prompt column must be a name, not {column!r}.")
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "The prompt source"
    rows = list(read_rows(source, PROMPT_COLUMNS if column is None else [column]))
    require(rows, f"{name} has no prompts.")
    records = [row for _, row in rows if isinstance(row, Mapping)]
    if not records and column is not None and not isinstance(rows[0][1], Prompt):
        raise InputError(f"{name} has no columns, so the prompt column {column!r} cannot be used.")
    path = _find_column(records, column, name) if records else []
    return [_to_prompt(row, path, origin) for origin, row in rows]


def _find_column(rows: list[Mapping[str, Any]], column: str | None, name: str) -> list[str]:
    """The keys that lead from a row to its prompt."""
    # For each column, its first value that is not null.
    examples: dict[str, Any] = {}
    for row in rows:
        for key, value in row.items():
            if examples.get(key) is None:
                examples[key] = value
    if column is not None:
        paths = [path] if (path := _resolve(examples, column)) else []
    elif path := _resolve(examples, "prompt"):
        paths = [path + _resolve(examples[path[0]], "text")]
    else:
        paths = [path for usual in PROMPT_COLUMNS if (path := _resolve(examples, usual))]
        paths = paths or [[key] for key in {key for row in rows for key in row if _is_text(row[key])}]
    if len(paths) == 1:
        return paths[0]
    problem = "cannot tell which column holds the prompts" if column is None else f"no column {column!r}"
    raise InputError(
        f"{name}: {problem}. The columns are {', '.join(map(repr, _column_names(examples))):.1000}. "
        "Name one with `prompt_column` (`column` in load_prompts)."
    )


def _resolve(row: Any, column: str) -> list[str]:
    """The row's own spelling of a name or dotted path, whatever its letter case; empty if it has none."""
    if not isinstance(row, Mapping):
        return []
    if column in row:
        return [column]
    if matches := [key for key in row if str(key).strip().casefold() == column.strip().casefold()]:
        return matches[:1]
    head, _, rest = column.partition(".")
    outer = _resolve(row, head) if rest else []
    inner = _resolve(row[outer[0]], rest) if outer else []
    return outer + inner if inner else []


def _column_names(row: Mapping[str, Any]) -> list[str]:
    names = []
    for key, value in row.items():
        inner = [name for name in value if _is_text(value[name])] if isinstance(value, Mapping) else []
        names += [f"{key}.{name}" for name in inner] or [key]
    return names


def _is_text(value: object) -> bool:
    """Whether a value could be a prompt. A table's numbers arrive as strings, and do not count."""
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], Mapping) and "role" in value[0]
    return isinstance(value, str) and not is_blank(value) and not NUMBER.fullmatch(value)


def _to_prompt(row: Any, path: list[str], origin: str) -> Prompt:
    if isinstance(row, Prompt):
        _check_content(row.content, row.origin or origin)
        return row if row.origin else replace(row, origin=origin)
    content, fields = row, {}
    if isinstance(row, Mapping):
        for step in path:
            if not (key := _resolve(content, step)):
                raise InputError(f"{origin}: the row has no {'.'.join(path)!r}.")
            content = content[key[0]]
        taken = key[0] if len(path) == 1 else None
        fields = {name: value for name, value in row.items() if name != taken}
        if path == ["messages"] and isinstance(content, str) and CHAT_AS_TEXT.match(content):
            raise InputError(f"{origin}: the messages are stored as one string. Save them as JSON Lines.")
    _check_content(content, origin)
    if isinstance(content, str):
        return Prompt(text=content, fields=fields, origin=origin)
    return Prompt(messages=[dict(message) for message in content], fields=fields, origin=origin)


def _check_content(content: object, origin: str) -> None:
    if isinstance(content, list | tuple):
        for number, message in enumerate(content, 1):
            for key in ("role", "content"):
                if not (isinstance(message, Mapping) and isinstance(message.get(key), str)):
                    raise InputError(
                        f"{origin}: chat message {number} needs a string {key!r}, as in "
                        f'{{"role": "user", "content": "Hello"}}, but is {message!r:.100}.'
                    )
            require(message["role"].strip(), f"{origin}: chat message {number} has an empty role.")
        content = "".join(message["content"] for message in content)
    if is_blank(content):
        raise InputError(f"{origin}: the prompt is empty.")
    if not isinstance(content, str):
        found = f"{type(content).__name__} {content!r:.100}"
        raise InputError(f"{origin}: a prompt is text or a list of chat messages, but this is {found}.")
    if HALF_CHARACTER.search(content):  # Tokenizers fail on these, far from the row.
        raise InputError(f"{origin}: the prompt contains half of a Unicode surrogate pair.")
