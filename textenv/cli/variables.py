"""Variables in YAML: a top-level `globals` block gives the value of each `{{ name }}`. Nothing is evaluated."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from textenv.config.values import Unquoted, is_null, typed
from textenv.errors import require, unknown

_WRITTEN = re.compile(r"\{\{\s*([A-Za-z_]\w*)\s*\}\}")
# Private-use characters, which YAML reads as plain text. It would take the braces for a mapping.
_MARKED = re.compile("\ue000(\\w+)\ue001")
_HAS_GLOBALS = re.compile(r"^globals\s*:", re.MULTILINE)


def load(text: str, parse: Callable[[str], Any], given: Callable[[str], str | None]) -> tuple[Any, list[str]]:
    """The settings, and the variables' names. `given(name)` is a variable's value from the command line."""
    if not _HAS_GLOBALS.search(text):
        return parse(text), []
    settings = parse(_WRITTEN.sub("\ue000\\1\ue001", text))
    declared = settings.pop("globals", None)
    declared = {} if is_null(declared) else declared
    require(isinstance(declared, dict), "`globals` must hold variables as `name: value` lines.")
    values: dict[str, Any] = {}
    for name, value in declared.items():
        flag = given(name)
        values[name] = _filled(value, values) if flag is None else _read_flag(flag, value, parse)
    return _filled(settings, values), list(values)


def _read_flag(flag: str, default: Any, parse: Callable[[str], Any]) -> Any:
    if isinstance(default, list | dict):
        return parse(flag)
    return flag if isinstance(typed(default), str) else Unquoted(flag)


def _filled(value: Any, values: Mapping[str, Any]) -> Any:
    def look_up(found: re.Match[str]) -> Any:
        if found[1] not in values:
            raise unknown("variable", found[1], values)
        require(not is_null(values[found[1]]), f"The variable {found[1]!r} has no value. Give --{found[1]}.")
        return values[found[1]]

    if isinstance(value, dict):
        return {_filled(key, values): _filled(item, values) for key, item in value.items()}
    if isinstance(value, list):
        return [_filled(item, values) for item in value]
    if not isinstance(value, str):
        return value
    whole = _MARKED.fullmatch(value)
    if whole:
        return look_up(whole)
    return _MARKED.sub(lambda found: str(look_up(found)), value) if _MARKED.search(value) else value
