"""Turns any source into rows, each with the place it came from. Gives no meaning to what a row holds."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, TypeAlias

from textenv.data import arrow_rows, files, folders
from textenv.data.json_rows import read_json, read_json_lines
from textenv.data.tables import read_table
from textenv.errors import InputError, require

Source: TypeAlias = str | os.PathLike[str] | Iterable[Any]
PROMPT_COLUMNS = ("prompt", "prompt.text", "text", "question", "messages")
# What marks a header, or a row, for the readers that know what the columns mean.
KNOWN_COLUMNS = (*PROMPT_COLUMNS, "instruction")


def read_rows(source: Source, expected: Collection[str] = PROMPT_COLUMNS) -> Iterator[tuple[str, Any]]:
    """Yields `(origin, row)`, such as `("mine.csv, line 2", {"prompt": "Hello"})`.

    A row is a dict for a table, a string for a line of text, and whatever is there for JSON or a list.
    Blank lines and rows are skipped, except in a list. `expected` holds column names that mark a
    table's header, to tell it from a title above it.
    """
    if isinstance(source, str | os.PathLike):
        rows = _read_path(os.fspath(source), expected)
    elif isinstance(source, Mapping):
        keys = ", ".join(map(str, source))
        raise InputError(f"Expected rows, but got a mapping. Pick one of its splits or keys: {keys:.200}.")
    # A set has no repeatable order, and iterating over a data frame gives its column names.
    elif not isinstance(source, Iterable) or isinstance(source, bytes | Set) or hasattr(source, "columns"):
        raise InputError(f"Expected a file name, a list or a Dataset, but got {type(source).__name__}.")
    elif hasattr(source, "features"):
        rows = arrow_rows.read_dataset(source)
    else:
        rows = ((f"row {number}", row) for number, row in enumerate(source, 1))
    is_list = isinstance(source, Sequence) and not isinstance(source, str)
    for origin, row in rows:
        if is_list or not (isinstance(row, dict) and all(map(is_blank, row.values()))):
            yield origin, row


def source_name(source: Source) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "The data"


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _read_path(name: str, expected: Collection[str]) -> Iterator[tuple[str, Any]]:
    if not folders.is_many_files(name):
        return _read_file(name, expected)
    return folders.read_folder(name, EXTENSIONS, lambda file: _read_file(file, expected))


def _read_file(name: str, expected: Collection[str]) -> Iterator[tuple[str, Any]]:
    path, extension = files.locate(name), files.extension(name)
    known = ", ".join(EXTENSIONS)
    require(extension in EXTENSIONS, f"{name}: unknown extension. Use one of {known}, with or without .gz.")
    if extension == ".parquet":
        return arrow_rows.read_parquet(files.read_bytes(path, name), name)
    return TEXT_READERS[extension](files.read_text(path, name), name, expected)


def _read_lines(text: str, name: str, expected: Collection[str]) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(files.lines(text, name), 1):
        if line.strip():
            yield f"{name}, line {number}", line.removesuffix("\n")


TEXT_READERS = {
    ".txt": _read_lines,
    ".csv": read_table,
    ".tsv": read_table,
    ".json": read_json,
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
}
EXTENSIONS = (*TEXT_READERS, ".parquet")
