"""Turns any source into rows, each with the place it came from. Gives no meaning to what a row holds."""

import glob
import io
import json
import os
import re
import tempfile
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any, TypeAlias

from textenv.data import files
from textenv.data.messages import TEMPLATE_COLUMNS, is_chat, is_message
from textenv.data.spreadsheets import read_table
from textenv.errors import InputError, require

Source: TypeAlias = str | os.PathLike[str] | Iterable[Any]
Rows = Iterator[tuple[str, Any]]

# What marks a header, or a row, where no column is named.
PROMPT_COLUMNS = ("prompt", "prompt.text", "text", "question", "messages", "instruction")
EXTENSIONS = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet")
SAVED_MARKS = ("dataset_dict.json", "dataset_info.json")
NOT_DATA = re.compile(r"(^|/)(\.|__)|(readme|licen[cs]e)[^/]*$|dataset_infos?\.json$", re.IGNORECASE)
NOT_SPACE = re.compile(r"\S")
ARROW_JSON = "arrow.json"


def read_rows(source: Source, expected: Collection[str] = PROMPT_COLUMNS) -> Rows:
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
        rows = _read_dataset(source)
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


def _read_path(name: str, expected: Collection[str]) -> Rows:
    """Reads a file, a folder or a pattern."""
    path = os.path.expanduser(name)  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112
        return _with_split_column(_folder_splits(Path(path), expected), name)
    is_pattern = "*" in name and not os.path.exists(path)  # noqa: PTH110
    matches = sorted(glob.glob(path, recursive=True)) if is_pattern else []  # noqa: PTH207
    return _read_files(matches or [name], expected)


def _read_files(names: Iterable[str], expected: Collection[str]) -> Rows:
    known = ", ".join(EXTENSIONS)
    for name in names:
        path, extension = files.locate(name), files.extension(name)
        require(
            extension in EXTENSIONS, f"{name}: unknown extension. Use one of {known}, with or without .gz."
        )
        if extension == ".parquet":
            yield from _read_parquet(files.read_bytes(path, name), name)
        elif extension in (".csv", ".tsv"):
            yield from read_table(files.read_text(path, name), name, expected)
        elif extension == ".json":
            yield from _read_json(files.read_text(path, name), name, expected)
        else:
            yield from _read_lines(files.read_text(path, name), name)


def _folder_splits(folder: Path, expected: Collection[str]) -> dict[str, Rows]:
    """Returns the rows of each split in a folder of shards, or in one that `save_to_disk` wrote."""
    is_saved = any((folder / mark).is_file() for mark in SAVED_MARKS) and any(folder.rglob("*.arrow"))
    shards = _data_files(folder, "*")
    if len(shards) != 1 or _data_files(folder, "data/*"):
        shards = _data_files(folder, "**/*")
    if not is_saved:
        require(shards, f"{folder} is a folder, with 0 data files.")
        listed = ", ".join(str(Path(shard).relative_to(folder)) for shard in shards)
        require(
            len(set(map(files.extension, shards))) == 1,
            f"{folder} is a folder of several formats, with {len(shards)} data files. Name one: {listed:.200}.",
        )
        if (
            len(shards) == 1
        ):  # A data set is often one file, a licence and a README, and that needs no library.
            return {"train": _read_files(shards, expected)}
    try:
        import datasets

        if is_saved:
            # The format that it was saved with may hide columns, or make tensors of them.
            saved = datasets.load_from_disk(str(folder.resolve())).with_format(None)
            if not isinstance(saved, Mapping):
                return {"train": _read_dataset(saved, f"{folder}, ")}
            return {split: _read_dataset(rows, f"{folder / split}, ") for split, rows in saved.items()}
        # Only the names: its own readers would turn `007` into 7 and `NA` into None, and copy all to a cache.
        with tempfile.TemporaryDirectory() as cache:
            # An absolute path, so that it is never taken for a name on the Hub.
            found = datasets.load_dataset_builder(str(folder.resolve()), cache_dir=cache).config.data_files
    except ImportError as error:
        raise InputError(f"{folder} has several files. Name one, or run: pip install datasets") from error
    except Exception as error:  # Its errors, Arrow's and YAML's have no narrower common base.
        raise InputError(f"{folder}: `datasets` cannot read this folder: {error}") from error
    ours = {Path(shard).resolve(): shard for shard in shards}
    splits = {
        str(split): [ours[path] for name in names if (path := Path(name).resolve()) in ours]
        for split, names in found.items()
    }
    if unused := sorted(set(shards).difference(*splits.values())):
        warnings.warn(f"{folder}: in no split, and so not read: {', '.join(unused):.300}.", stacklevel=2)
    return {split: _read_files(names, expected) for split, names in splits.items()}


def _data_files(folder: Path, pattern: str) -> list[str]:
    paths = (path for path in folder.glob(pattern) if files.extension(path.name) in EXTENSIONS)
    return sorted(str(path) for path in paths if not NOT_DATA.search(path.relative_to(folder).as_posix()))


def _with_split_column(splits: dict[str, Rows], name: str) -> Rows:
    advice = "To read one split, name its folder, or its files, as in data/SPLIT-*."
    if len(splits) == 1:
        yield from next(iter(splits.values()))
        return
    # Only `train` is trained on, and only `test` is held out. Without either, all would be used alike.
    require("train" in splits, f"{name} has the splits {', '.join(splits)}, and none is 'train'. {advice}")
    for split, rows in splits.items():
        if split not in ("train", "validation", "test"):
            warnings.warn(f"{name}: the split {split!r} is not read. {advice}", stacklevel=2)
            continue
        label = "test" if split == "validation" and "test" not in splits else split
        for origin, row in rows:
            if not isinstance(row, Mapping):
                yield origin, {"text" if isinstance(row, str) else "messages": row, "split": label}
            elif any(value not in (None, "") for value in row.values()):
                yield origin, {**row, "split": label}


def _read_lines(text: str, name: str) -> Rows:
    """Reads plain text or JSON Lines."""
    is_json = files.extension(name) != ".txt"
    for number, line in enumerate(files.lines(text, name), 1):
        origin, content = f"{name}, line {number}", line.strip()
        if content and is_json:
            require(content not in "[{", f"{origin}: this is not a whole row. Rename the file to .json.")
            row, *others = _json_values(line.rstrip(), name, number)
            require(not others, f"{origin}: broken JSON: more follows the line's first value.")
            if line.count("[") + line.count("{") > files.MAX_DEPTH:
                files.check_row(row, origin)
            yield origin, row
        elif content:
            yield origin, line.removesuffix("\n")


def _read_json(text: str, name: str, expected: Collection[str]) -> Rows:
    """Reads an array of rows, an object with nothing but such an array, or one object after another."""
    rows = _json_values(text, name)
    if rows and isinstance(rows[0], list):
        require(len(rows) == 1, f"{name}: broken JSON: more follows the array of rows.")
        rows = rows[0]
    elif len(rows) == 1 and _is_wrapper(wrapper := rows[0], expected):
        rows, *others = wrapper.values()
        require(
            isinstance(rows, list) and not others,
            f"{name}: expected an array of rows, but found an object with the keys {', '.join(wrapper):.200}.",
        )
    for number, row in enumerate(rows, 1):
        origin = f"{name}, row {number}"
        files.check_row(row, origin)
        yield origin, row


def _json_values(text: str, name: str, first_line: int = 1) -> list[Any]:
    values, end = [], 0
    try:
        while start := NOT_SPACE.search(text, end):
            value, end = _DECODER.raw_decode(text, start.start())
            values.append(value)
    except json.JSONDecodeError as error:
        found = text[error.pos : error.pos + 20].partition("\n")[0] or "the end of the line"
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno} ({found})"
        raise InputError(f"{name}, line {first_line + error.lineno - 1}: broken JSON: {cause}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name}, from line {first_line}: broken JSON: {error}.") from error
    return values


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is repeated")
    return row


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeated_keys)


def _is_wrapper(value: Any, expected: Collection[str]) -> bool:
    """Whether a file's only value is an object around the data, and not a row."""
    if not isinstance(value, dict):
        return False
    wanted = {column.casefold().partition(".")[0] for column in expected}
    has_nested = any(isinstance(item, list | dict) for item in value.values())
    has_chat = any(isinstance(item, list) and item and is_message(item[0]) for item in value.values())
    return has_nested and not has_chat and wanted.isdisjoint(key.casefold() for key in value)


def _read_dataset(dataset: Iterable[Any], prefix: str = "") -> Rows:
    for number, row in enumerate(dataset, 1):
        yield f"{prefix}row {number}", _without_padding(row) if isinstance(row, dict) else row


def _read_parquet(data: bytes, name: str) -> Rows:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise InputError(f"{name}: Parquet needs pyarrow. Run: pip install pyarrow") from error
    try:
        file = pyarrow.parquet.ParquetFile(io.BytesIO(data))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        files.check_file_size(sum(group.total_byte_size for group in groups), name)
        limit = files.MAX_LINES
        require(file.metadata.num_rows <= limit, f"{name} is over the limit of {limit:,} rows.")
        schema = pyarrow.struct(file.schema_arrow)
        has_json = ARROW_JSON in str(schema)
        size = number = 0
        for batch in file.iter_batches(batch_size=256, use_threads=False):
            size += batch.nbytes  # The metadata counts a repeated value only once.
            files.check_file_size(size, name)
            for row in batch.to_pylist():
                number += 1
                origin = f"{name}, row {number}"
                files.check_row(row, origin)
                yield origin, _without_padding(_decoded(row, schema) if has_json else row)
    except (pyarrow.ArrowException, OSError, UnicodeError, OverflowError, json.JSONDecodeError) as error:
        raise InputError(f"{name}: broken Parquet: {error}") from error


def _decoded(value: Any, kind: Any) -> Any:
    """`datasets` stores values of no one shape, such as messages and tools, as JSON text."""
    if isinstance(value, str) and getattr(kind, "extension_name", None) == ARROW_JSON:
        return json.loads(value)
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decoded(item, kind.value_type) for item in value]
    if isinstance(value, dict) and kind.num_fields:
        return {key: _decoded(item, kind.field(key).type) for key, item in value.items()}
    return value


def _without_padding(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives an object its neighbours' keys, as nulls. A template would show one tool another's arguments."""
    return {
        key: _without_nulls(value) if key in TEMPLATE_COLUMNS or is_chat(value) else value
        for key, value in row.items()
    }


def _without_nulls(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if not isinstance(value, dict):
        return value
    kept = ("content",) if "role" in value else ()
    return {key: _without_nulls(item) for key, item in value.items() if item is not None or key in kept}
