"""CSV and TSV as spreadsheets save them: finds the delimiter and the header. Every cell stays text."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from textenv.data.files import MAX_ROW_CHARACTERS, check_row_size, lines
from textenv.errors import InputError, require

DELIMITERS = ",;\t|"
NO_DELIMITER = "\0"  # `read_text` lets no NUL through.
HEADER_SEARCH_ROWS = 20
WORD = re.compile(r"\w[\w-]*")
NUMBER = re.compile(r"\s*[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?\s*")


class Record(NamedTuple):
    line: int
    cells: list[str]
    delimiter: str

    @property
    def names(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    @property
    def spaced(self) -> bool:
        """Whether a space follows every delimiter, as in `id, prompt`."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])


def read_table(text: str, name: str, expected: Collection[str]) -> Iterator[tuple[str, dict[str, str]]]:
    # The csv module's limit is process-wide, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    require(not text.startswith("```"), f"{name}, line 1: delete the Markdown fence (```) around the table.")
    header = _find_header(text, name, expected)
    if header is None:
        return
    columns = [cell.strip() for cell in header.cells]
    for column, count in Counter(header.names).items():
        require(count == 1, f"{name}, line {header.line}: {count} columns are named {column!r}.")
    delimiter = header.delimiter if len(columns) > 1 else NO_DELIMITER
    for line, cells, _ in _records(text, name, delimiter, header.line, header.spaced):
        if line == header.line or (len(cells) > 1 and cells == header.cells):  # Joined files repeat it.
            continue
        origin = f"{name}, line {line}"
        check_row_size(sum(map(len, cells)), origin)
        if len(cells) != len(columns):
            raise InputError(
                f"{origin}: {len(cells)} cell(s), but the header on line {header.line} has {len(columns)}. "
                f"Give every row every cell, and put text that contains {delimiter!r} in double quotes."
            )
        row = dict(zip(columns, cells, strict=True))
        if row.pop("", None) is not None:
            for number, (column, cell) in enumerate(zip(columns, cells, strict=True), 1):
                is_pandas_index = number == 1 and cell.isdigit()
                if not column and cell.strip() and not is_pandas_index:
                    raise InputError(f"{origin}: column {number} has text, but no name in the header.")
        yield origin, row


def _records(text: str, name: str, delimiter: str, start: int = 1, spaced: bool = False) -> Iterator[Record]:
    """The records that are not blank, from line `start` on."""
    rest = islice(lines(text, name), start - 1, None)
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = start
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield Record(line, cells, delimiter)
            line = start + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            check_row_size(MAX_ROW_CHARACTERS + 1, f"{name}, line {line}")
        raise InputError(
            f"{name}, line {line}: a cell opens with a double quote but does not end with one. "
            'Put the whole cell in quotes, and write each quote inside it as "".'
        ) from error


def _find_header(text: str, name: str, expected: Collection[str]) -> Record | None:
    samples: list[list[Record]] = []
    for delimiter in DELIMITERS:
        samples.append([])
        with suppress(InputError):  # The wrong delimiter makes sound quotes look broken.
            samples[-1].extend(islice(_records(text, name, delimiter), HEADER_SEARCH_ROWS))
    wanted = {column.casefold() for column in expected}
    named = _topmost(_header_by_name(sample, wanted) for sample in samples)
    header = named or _topmost(map(_header_by_shape, samples))
    header = header or next(_records(text, name, NO_DELIMITER), None)
    if header is None:
        return None
    # Taking a row of data for the header would lose that row unnoticed.
    names = header.names
    top = max(samples, key=len)[:2]
    is_phrase = len(names) == 1 and not WORD.fullmatch(names[0])
    if not named and (is_phrase or any(map(NUMBER.fullmatch, names))):
        raise InputError(
            f"{name}, line {header.line}: {names!r:.100} looks like data, not a header. Add a first line "
            "that names the columns. If it is the header, name the column with `prompt_column`."
        )
    is_certain = named and len(names) > 1 and not header.spaced
    if not is_certain and len(top) == 2 and top[0].line < header.line and _could_head_one_column(*top):
        raise InputError(
            f"{name}: the header could be line {top[0].line} or line {header.line}. Delete the lines above "
            f"the header or, if it is line {top[0].line}, name its column with `prompt_column`."
        )
    return header


def _topmost(headers: Iterable[Record | None]) -> Record | None:
    return min(filter(None, headers), key=lambda header: (header.line, -len(header.cells)), default=None)


def _could_head_one_column(first: Record, second: Record) -> bool:
    is_one_word = len(first.cells) == 1 and WORD.fullmatch(first.names[0]) is not None
    return is_one_word and second.line == first.line + 1


def _header_by_name(sample: list[Record], wanted: set[str]) -> Record | None:
    """The first record that names a wanted column, if whatever is above it can pass for a title."""
    for index, record in enumerate(sample):
        if wanted.intersection(name.strip('"').casefold() for name in record.names):
            above = sample[:index]
            set_apart = bool(above) and record.line > above[-1].line + 1 and len(above[-1].names) == 1
            width = max(len(record.names), 2)
            titles = all(len(title.names) < width or (title.spaced and not record.spaced) for title in above)
            return record if set_apart or titles else None
    return None


def _header_by_shape(sample: list[Record]) -> Record | None:
    """The first record with several cells, if most records have as many."""
    for index, record in enumerate(sample):
        if any(cell.strip() for cell in record.cells[1:]):
            alike = sum(len(other.cells) == len(record.cells) for other in sample[index:])
            is_prose = index > 0 and record.spaced
            return record if 2 * alike > len(sample) and not is_prose else None
    return sample[0] if sample and len(sample[0].cells) > 1 else None
