"""Gives an unquoted YAML value the type that its setting takes.

YAML's own rules look at the spelling alone, so that `no` is false, `010` is 8, `1:30` is 90 and `1e5` is no
whole number. Here `no` is a word in a list of words, and false for a switch.
"""

import inspect
import re
import types
import typing
import warnings
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Any

from textenv.config.importing import imported, is_ours
from textenv.config.options import options_of
from textenv.errors import InputError

NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?[\d_]*|\.\d[\d_]*)([eE][-+]?\d{1,3})?$", re.ASCII)
_LEADING_ZERO = re.compile(r"[-+]?0[\d_]+$")
_OTHER_BASE = re.compile(r"[-+]?0(x[\da-fA-F]+|b[01]+)$")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|nan)$", re.IGNORECASE)
# In rows and messages that are written among the settings.
_TEXT_KEYS = ("prompt", "content", "completion")
_BOOLEANS = {"true": True, "false": False}
_SWITCHES = _BOOLEANS | {"yes": True, "on": True, "no": False, "off": False}


class Unquoted(str):
    """A value as it was spelled, with no quotes around it."""


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, Unquoted) and value in ("null", "Null", "NULL", "~"))


def is_switch_value(text: str) -> bool:
    return text.lower() in _SWITCHES or is_null(Unquoted(text))


def alternatives(kind: Any) -> list[Any]:
    """The members of a union. A `Literal` counts as the types of its values."""
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        return [each for member in typing.get_args(kind) for each in alternatives(member)]
    if typing.get_origin(kind) is typing.Literal:
        return [type(value) for value in typing.get_args(kind)]
    return [Any if kind is inspect.Parameter.empty else kind]


def item_kinds(kind: Any) -> Iterator[Any]:
    """What each list that `kind` allows would hold."""
    for each in alternatives(kind):
        origin = typing.get_origin(each)
        if inspect.isclass(origin) and issubclass(origin, Iterable) and not issubclass(origin, Mapping):
            yield (*typing.get_args(each), Any)[0]


def typed(value: Any, kind: Any = Any, name: str = "") -> Any:
    """`value`, with nothing `Unquoted` left in it. What does not fit `kind` is left for its reader to refuse."""
    if isinstance(value, dict):
        return _typed_mapping(value, kind)
    if isinstance(value, list):
        return [typed(item, next(item_kinds(kind), Any)) for item in value]
    kinds = alternatives(kind)
    takes_no_text = {*kinds} <= {int, float, bool, type(None)}
    if isinstance(value, Unquoted) or (isinstance(value, str) and takes_no_text):
        value = _scalar(Unquoted(value), kinds, name)
    if isinstance(value, str) and takes_no_text:
        wanted = "true or false" if bool in kinds else "a number" if float in kinds else "a whole number"
        raise InputError(f"{name or 'A list'} takes {wanted}, not {value!r}.")
    return value


def fitted(value: Any, kind: Any, name: str) -> Any:
    """For an argument of the user's own class, which was read before its type could be known."""
    kinds = {*alternatives(kind)} - {type(None)}
    if isinstance(value, list):
        return [fitted(item, next(item_kinds(kind), Any), name) for item in value]
    if kinds == {int} and isinstance(value, float) and value.is_integer():
        return int(value)
    if kinds == {str} and isinstance(value, bool | float):
        raise InputError(f"{name} takes text, but YAML reads its value as {value!r}. Put it in quotes.")
    if kinds == {str} and isinstance(value, int):
        return str(value)
    return typed(value, kind)


def _typed_mapping(value: dict[Any, Any], kind: Any) -> dict[Any, Any]:
    path = value.get("class_path")
    arguments = value.get("init_args")
    if isinstance(path, str) and is_ours(path) and isinstance(arguments, dict):
        target = imported(path)
        known = options_of(target) if inspect.isclass(target) else inspect.signature(target).parameters
        kinds = {name: parameter.annotation for name, parameter in known.items()}
        arguments = {str(name): typed(item, kinds.get(name, Any), name) for name, item in arguments.items()}
        value = value | {"init_args": arguments}
    mappings = [each for each in alternatives(kind) if typing.get_origin(each) in (dict, Mapping)]
    key_kind, item_kind = typing.get_args(mappings[0]) if mappings else (Any, Any)
    kinds = dict.fromkeys(_TEXT_KEYS, str | None) if item_kind is Any else {}
    return {
        typed(key, key_kind): typed(item, kinds.get(key, item_kind), str(key)) for key, item in value.items()
    }


def _scalar(spelled: Unquoted, kinds: list[Any], name: str) -> Any:
    text = str(spelled)
    takes_text = str in kinds
    if is_null(spelled) and (type(None) in kinds or not takes_text):
        return None
    if bool in kinds and text.lower() in _SWITCHES:
        return _SWITCHES[text.lower()]
    number = _number(text)
    is_padded = bool(_LEADING_ZERO.match(text))
    if takes_text:
        is_number = number is not None and (type(number) in kinds or float in kinds)
        return number if is_number and not is_padded else text
    if number is not None and float in kinds and int not in kinds:
        return float(number)
    if NUMBER.match(text) and int in kinds and float not in kinds:
        exact = Decimal(text.replace("_", ""))
        return int(exact) if exact == int(exact) else number
    if number is not None:
        return text if is_padded and int not in kinds else number
    if name and text.lower() in _SWITCHES.keys() - _BOOLEANS.keys() and Any in kinds:
        meaning = str(_SWITCHES[text.lower()]).lower()
        warnings.warn(f"`{name}: {text}` is read as {meaning}. Write {meaning}, or quote it.", stacklevel=2)
        return _SWITCHES[text.lower()]
    return _BOOLEANS.get(text.lower(), text)


def _number(text: str) -> int | float | None:
    if _OTHER_BASE.match(text):
        return int(text, 0)
    if _NOT_FINITE.match(text):
        return float(text.replace(".", ""))
    if not NUMBER.match(text):
        return None
    digits = text.replace("_", "")
    return int(digits) if digits.lstrip("+-").isdigit() else float(digits)
