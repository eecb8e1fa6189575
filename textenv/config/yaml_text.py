"""Reads and writes the YAML of settings. No key may repeat, and unquoted values keep their spelling.

A `{{ name }}` is filled from the file's `globals` block. Nothing is evaluated.
"""

import re
from collections.abc import Mapping
from typing import Any

import yaml

from textenv.errors import InputError, require, unknown

# Aliases can make a few lines stand for more values than memory holds.
MAX_VALUES = 5_000_000
NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?[\d_]*|\.\d[\d_]*)([eE][-+]?\d{1,3})?$", re.ASCII)
_WRITTEN = re.compile(r"\{\{\s*([A-Za-z_]\w*)\s*\}\}")
# Private-use characters, which YAML reads as plain text. It would take the braces for a mapping.
_MARKED = re.compile("\ue000(\\w+)\ue001")
_HAS_GLOBALS = re.compile(r"^globals\s*:", re.MULTILINE)


class Unquoted(str):
    """A value as it was spelled, with no quotes around it. Its option's type decides what it means."""


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, Unquoted) and value in ("null", "Null", "NULL", "~"))


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Types no value, as `yaml.BaseLoader` does, but keeps `<<` and tells `13` from `"13"`."""

    yaml_implicit_resolvers: dict[str | None, Any] = {  # noqa: RUF012
        "<": [("tag:yaml.org,2002:merge", re.compile("<<$"))],
        "": [("tag:yaml.org,2002:null", re.compile("$"))],
        None: [("!unquoted", re.compile(""))],
    }


class _Dumper(yaml.SafeDumper):
    """Quotes the text "1e5", which PyYAML would not take for a number."""


_Loader.add_constructor("!unquoted", lambda _, node: Unquoted(node.value))
_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", NUMBER, list("-+0123456789."))


def load(text: str, name: str) -> Any:
    try:
        nodes = [node for node in yaml.compose_all(text, _Loader) if node.value != ""]
        require(len(nodes) <= 1, f"{name} holds {len(nodes)} YAML documents. Remove the `---` between them.")
        if not nodes:
            return None
        size = _checked_size(nodes[0], name, {})
        require(size <= MAX_VALUES, f"{name} holds over {MAX_VALUES:,} values, with its aliases.")
        return _Loader("").construct_document(nodes[0])
    except RecursionError as error:
        raise InputError(f"Cannot read {name}: it is nested too deeply, or an alias holds itself.") from error
    except yaml.YAMLError as error:
        problem = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        advice = ""
        if re.search(r"^ *\t", text, re.MULTILINE):
            advice = " Indent with spaces, not tabs."
        elif "${" in text and "flow" in problem:
            advice = " Inside brackets or braces, put quotes around a text that holds ${NAME}."
        elif "mapping values are not allowed" in problem:
            advice = " If that colon is part of a text, quote the text. If not, check the indentation."
        raise InputError(f"Cannot read {name}: {problem}.{advice}") from error


def load_with_variables(text: str, origin: str, flags: Mapping[str, str]) -> tuple[Any, list[str]]:
    """Returns the settings in a YAML text, and its variables' names. `flags` override the variables' values."""
    if not _HAS_GLOBALS.search(text):
        return load(text, origin), []
    settings = load(_WRITTEN.sub("\ue000\\1\ue001", text), origin)
    declared = settings.pop("globals", None)
    declared = {} if is_null(declared) else declared
    require(isinstance(declared, dict), "`globals` must hold variables as `name: value` lines.")
    values: dict[str, Any] = {}
    for name, value in declared.items():
        if name not in flags:
            values[name] = _filled(value, values)
        elif isinstance(value, list | dict):
            values[name] = load(flags[name], f"--{name}")
        else:  # The flag is read as it would be in the default's place, in quotes or not.
            values[name] = flags[name] if type(value) is str else Unquoted(flags[name])
    return _filled(settings, values), list(values)


def dump(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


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


def _checked_size(node: yaml.Node, name: str, sizes: dict[int, int]) -> int:
    """The number of values under `node`. Call it before `<<` is merged, whose keys may be overridden."""
    if isinstance(node, yaml.ScalarNode):
        return 1
    if id(node) not in sizes:
        children = node.value
        if isinstance(node, yaml.MappingNode):
            _check_keys([key for key, _ in node.value if isinstance(key, yaml.ScalarNode)], name)
            children = [value for _, value in node.value]
        sizes[id(node)] = 1 + sum(_checked_size(child, name, sizes) for child in children)
    return sizes[id(node)]


def _check_keys(keys: list[yaml.ScalarNode], name: str) -> None:
    lines: dict[str, int] = {}
    for key in keys:
        line = key.start_mark.line + 1
        require(
            key.value not in lines,
            f"{name}, line {line}: the key {key.value!r} repeats that of line {lines.get(key.value)}. "
            "Keep one, or join the two.",
        )
        lines[key.value] = line
