"""Finds a column in rows, whatever its letter case, and says which there are when it cannot."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from textenv.data.rows import PROMPT_COLUMNS, is_blank
from textenv.data.tables import NUMBER
from textenv.errors import InputError, require

# The keys that lead from a row to a value. Empty for a column that is not there.
Keys = list[str]


class Columns:
    """The columns of those rows that have any. `name` is the source's, for messages."""

    def __init__(self, rows: Iterable[tuple[str, Any]], name: str) -> None:
        self.name = name
        self.records = [row for _, row in rows if isinstance(row, Mapping)]
        # For each column, its first value that is not null.
        self.examples: dict[str, Any] = {}
        for row in self.records:
            for key, value in row.items():
                if self.examples.get(key) is None:
                    self.examples[key] = value

    def present(self, names: Iterable[str]) -> list[Keys]:
        return [keys for name in names if (keys := resolve(self.examples, name))]

    def named(self, column: str, option: str) -> Keys:
        require(isinstance(column, str), f"{option} must be a name, not {column!r}.")
        require(self.records, f"{self.name} has no columns, so the column {column!r} cannot be used.")
        if not (keys := resolve(self.examples, column)):
            raise self.error(f"no column {column!r}", f"Name one with {option}.")
        return keys

    def usual_prompts(self) -> list[Keys]:
        if keys := resolve(self.examples, "prompt"):
            return [keys + resolve(self.examples[keys[0]], "text")]
        return self.present(PROMPT_COLUMNS)

    def with_text(self) -> list[Keys]:
        found = {key for row in self.records for key in row if _is_text(row[key])}
        return [[key] for key in self.examples if key in found and key != "split"]

    def only(self, candidates: Sequence[Keys], holds: str, option: str) -> Keys:
        if len(candidates) != 1:
            raise self.error(f"cannot tell which column holds the {holds}", f"Name one with {option}.")
        return candidates[0]

    def error(self, problem: str, advice: str) -> InputError:
        names = []
        for key, value in self.examples.items():
            inner = [name for name in value if _is_text(value[name])] if isinstance(value, Mapping) else []
            names += [f"{key}.{name}" for name in inner] or [key]
        listed = ", ".join(map(repr, names))
        return InputError(f"{self.name}: {problem}. The columns are {listed:.1000}. {advice}")


def resolve(row: Any, column: str) -> Keys:
    """The row's own spelling of a name or dotted path."""
    if not isinstance(row, Mapping):
        return []
    if column in row:
        return [column]
    if matches := [key for key in row if str(key).strip().casefold() == column.strip().casefold()]:
        return matches[:1]
    head, _, rest = column.partition(".")
    outer = resolve(row, head) if rest else []
    inner = resolve(row[outer[0]], rest) if outer else []
    return outer + inner if inner else []


def take(row: Mapping[str, Any], keys: Keys, origin: str) -> tuple[Any, dict[str, Any]]:
    """The value at `keys`, and the row's other columns. An object that holds the value stays among them."""
    value: Any = row
    for step in keys:
        if not (key := resolve(value, step)):
            raise InputError(f"{origin}: the row has no {'.'.join(keys)!r}.")
        value = value[key[0]]
    taken = key[0] if len(keys) == 1 else None
    return value, {name: cell for name, cell in row.items() if name != taken}


def _is_text(value: object) -> bool:
    """Whether a value could be a prompt. A table's numbers arrive as strings, and do not count."""
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], Mapping) and "role" in value[0]
    return isinstance(value, str) and not is_blank(value) and not NUMBER.fullmatch(value)
