"""Turns any source into rows, each with the place it came from. Gives no meaning to what a row holds."""

import io
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any, TypeAlias

from textenv.data import files
from textenv.data.json_rows import read_json, read_json_lines
from textenv.data.tables import read_table
from textenv.errors import InputError, require

Source: TypeAlias = str | os.PathLike[str] | Iterable[Any]
PROMPT_COLUMNS = ("prompt", "prompt.text", "text", "question", "messages")


def read_rows(source: Source, expected: Collection[str] = PROMPT_COLUMNS) -> Iterator[tuple[str, Any]]:
    """Yields `(origin, row)`, such as `("mine.csv, line 2", {"prompt": "Hello"})`.

    A row is a dict for a table, a string for a line of text, and whatever is there for JSON or a list.
    Blank lines and rows are skipped, except in a list. `expected` holds column names that mark a
    table's header, to tell it from a title above it.
    """
    if isinstance(source, str | os.PathLike):
        rows = _read_file(os.fspath(source), expected)
    elif isinstance(source, Mapping):
        keys = ", ".join(map(str, source))
        raise InputError(f"Expected rows, but got a mapping. Pick one of its splits or keys: {keys:.200}.")
    # A set has no repeatable order, and iterating over a data frame gives its column names.
    elif not isinstance(source, Iterable) or isinstance(source, bytes | Set) or hasattr(source, "columns"):
        raise InputError(f"Expected a file name, a list or a Dataset, but got {type(source).__name__}.")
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


def _read_file(name: str, expected: Collection[str]) -> Iterator[tuple[str, Any]]:
    name = _only_file_in(name) if os.path.isdir(name) else name  # noqa: PTH112  Unlike Path's, it never raises.
    path, extension = files.locate(name), _extension(name)
    if extension == ".parquet":
        return _read_parquet(files.read_bytes(path, name), name)
    known = ", ".join([*TEXT_READERS, ".parquet"])
    require(extension in TEXT_READERS, f"{name}: unknown extension. Use one of {known}, with or without .gz.")
    return TEXT_READERS[extension](files.read_text(path, name), name, expected)


def _extension(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def _only_file_in(folder: str) -> str:
    """A data set is often a folder of one file, a licence and a README."""
    names = sorted(
        path.name
        for path in Path(folder).iterdir()
        if _extension(path.name) in (*TEXT_READERS, ".parquet")
        and not re.search(r"^\.|readme|licen[cs]e", path.name, re.IGNORECASE)
    )
    listed = f" Name one: {', '.join(names):.200}." if names else ""
    require(len(names) == 1, f"{folder} is a folder, with {len(names)} data files.{listed}")
    return str(Path(folder, names[0]))


def _read_lines(text: str, name: str, expected: Collection[str]) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(files.lines(text, name), 1):
        if line.strip():
            yield f"{name}, line {number}", line.removesuffix("\n")


def _read_parquet(data: bytes, name: str) -> Iterator[tuple[str, Any]]:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise InputError(f"{name}: Parquet needs pyarrow. Run: pip install 'textenv[parquet]'") from error
    try:
        file = pyarrow.parquet.ParquetFile(io.BytesIO(data))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        files.check_file_size(sum(group.total_byte_size for group in groups), name)
        limit = files.MAX_LINES
        require(file.metadata.num_rows <= limit, f"{name} is over the limit of {limit:,} rows.")
        size = number = 0
        for batch in file.iter_batches(batch_size=256, use_threads=False):
            size += batch.nbytes  # The metadata counts a repeated value only once.
            files.check_file_size(size, name)
            for row in batch.to_pylist():
                number += 1
                origin = f"{name}, row {number}"
                files.check_row_size(_characters(row), origin)
                yield origin, row
    except (pyarrow.ArrowException, OSError, UnicodeError, OverflowError) as error:
        raise InputError(f"{name}: broken Parquet: {error}") from error


def _characters(value: object) -> int:
    if isinstance(value, dict | list):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 0


TEXT_READERS = {
    ".txt": _read_lines,
    ".csv": read_table,
    ".tsv": read_table,
    ".json": read_json,
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
}
