"""A jsonargparse parser whose options come from the classes' own signatures."""

import dataclasses
import functools
import inspect
import itertools
import operator
import os
import sys
import typing
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import docstring_parser
import jsonargparse

from textenv.config.options import group_of, options_of
from textenv.errors import InputError, require, unknown


class Parser(jsonargparse.ArgumentParser):
    """Raises `InputError`, takes no abbreviations, and suggests the nearest name for an unknown one."""

    def __init__(self, prog: str, description: str | None) -> None:
        self.option_names: list[str] = []
        self._optional_groups: dict[str, type] = {}
        super().__init__(prog=prog, description=description, allow_abbrev=False)

    def option(self, name: str, kind: Any, default: Any, summary: str) -> None:
        self.option_names.append(name)
        if kind is bool:
            self.add_argument(f"--{name}", type=kind, nargs="?", const=True, default=default, help=summary)
        else:
            self.add_argument(f"--{name}", type=kind, default=default, help=summary.replace("%", "%%"))

    def options_from(
        self, cls: type, prefix: str, kinds: Mapping[str, Any] = {}, defaults: Any = None
    ) -> None:
        """`kinds` gives the type of options that take objects in Python; None leaves one out."""
        docstrings = [vars(base).get("__doc__") or "" for base in reversed(cls.__mro__)]
        documented = map(docstring_parser.parse, docstrings)
        summaries = {param.arg_name: param.description or "" for doc in documented for param in doc.params}
        for name, parameter in options_of(cls).items():
            kind = kinds.get(name, _kind_of(parameter))
            own_default = None if parameter.default is parameter.empty else parameter.default
            default = getattr(defaults, name, own_default)
            if kind is None:
                continue
            if group_of(parameter) and dataclasses.is_dataclass(default):
                self.options_from(type(default), f"{prefix}{name}.", defaults=default)
            elif group := group_of(parameter):
                self.optional_group(prefix + name, group, summaries.get(name, ""))
            else:
                plain = list(default) if isinstance(default, tuple) else default
                self.option(prefix + name, kind, plain, summaries.get(name, ""))

    def optional_group(self, name: str, group: type, summary: str) -> None:
        """Settings that are off, and null, until one of them is given."""
        self._optional_groups[name] = group
        summary += f" Its settings: {', '.join(options_of(group))}"
        self.option(name, dict[str, Any] | None, None, summary)

    def parse(self, arguments: Sequence[str], settings: Mapping[str, Any] = {}) -> dict[str, Any]:
        """Defaults, overridden by `settings`, overridden by `arguments`."""
        flags = arguments[: arguments.index("--")] if "--" in arguments else arguments
        for name in (flag[2:].partition("=")[0] for flag in flags if flag.startswith("--")):
            self._check(name)
        defaults = self.flatten(settings)
        for name in defaults:
            self._check(name)
        namespace = self.parse_object({}, _skip_validation=True)
        for name, value in defaults.items():
            namespace[name] = value
        parsed = self.parse_args(list(arguments), namespace=namespace)
        for name, group in self._optional_groups.items():
            if parsed[name] is not None:
                inner = Parser(self.prog, None)
                inner.options_from(group, f"{name}.")
                found = inner.parse([], {name: parsed[name]})
                parsed[name] = functools.reduce(operator.getitem, name.split("."), found)
        return parsed.as_dict()

    def flatten(self, settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        flat: dict[str, Any] = {}
        for key, value in settings.items():
            name = f"{prefix}{key}"
            if isinstance(value, dict) and name not in self.option_names:
                flat |= self.flatten(value, f"{name}.")
            elif value is not None or not any(known.startswith(f"{name}.") for known in self.option_names):
                flat[name] = value
        return flat

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise InputError(" ".join(message.split())) from ex

    def _check(self, name: str) -> None:
        if name != "help" and not any(f"{name}.".startswith(f"{known}.") for known in self.option_names):
            raise unknown("option", name, self.option_names)


def _kind_of(parameter: inspect.Parameter) -> Any:
    """Any, where Python also takes a loaded model: given that class, jsonargparse would offer to build one."""
    modules = [getattr(kind, "__module__", "") for kind in typing.get_args(parameter.annotation)]
    takes_model = any(module.startswith(("torch.", "transformers.")) for module in modules)
    return Any if takes_model or parameter.annotation is parameter.empty else parameter.annotation


def flag_value(arguments: Sequence[str], name: str) -> str | None:
    """The last value of `--name`, for the flags that decide which other options exist."""
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--") else [word])]
    values = [value for flag, value in itertools.pairwise(words) if flag == f"--{name}"]
    return values[-1] if values else None


def without_flags(arguments: Sequence[str], names: Sequence[str]) -> list[str]:
    kept = []
    words = iter(arguments)
    for word in words:
        flag, equals, _ = word.partition("=")
        if not (flag.startswith("--") and flag[2:] in names):
            kept.append(word)
        elif not equals:
            require(next(words, None) is not None, f"{flag} needs a value.")
    return kept


def quiet_libraries() -> None:
    from transformers.utils import logging

    logging.disable_progress_bar()
    logging.set_verbosity_error()


def say(message: str) -> None:
    if os.environ.get("RANK", "0") == "0":  # Of several processes, the first speaks for all.
        print(message, file=sys.stderr, flush=True)
