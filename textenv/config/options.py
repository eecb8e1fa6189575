"""Reads the options that a class takes from its own signatures, so that none is declared twice."""

import dataclasses
import inspect
import typing
from collections.abc import Iterable
from typing import Any

from textenv.config.trl_names import unknown_option
from textenv.errors import require


def options_of(cls: type) -> dict[str, inspect.Parameter]:
    """The named parameters of `cls`, and of each base class that its `**kwargs` reach.

    A class that takes `**unknown_options` only to refuse them passes nothing on, and those in a class's
    `fixed_options` are not the user's to set.
    """
    options: dict[str, inspect.Parameter] = {}
    for base in cls.__mro__[:-1]:
        if "__init__" not in vars(base):
            continue
        _, *parameters = inspect.signature(vars(base)["__init__"], eval_str=True).parameters.values()
        for parameter in parameters:
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                options.setdefault(parameter.name, parameter)
        if not any(each.kind is each.VAR_KEYWORD and each.name != "unknown_options" for each in parameters):
            break
    return {name: option for name, option in options.items() if name not in getattr(cls, "fixed_options", ())}


def group_of(parameter: inspect.Parameter) -> Any:
    """The settings dataclass that a parameter takes, or None."""
    kinds = (parameter.annotation, *typing.get_args(parameter.annotation))
    return next((kind for kind in kinds if dataclasses.is_dataclass(kind)), None)


def check_options(cls: type, names: Iterable[str]) -> None:
    options = options_of(cls)
    nested = [
        f"{name}.{field.name}"
        for name, parameter in options.items()
        if (group := group_of(parameter))
        for field in dataclasses.fields(group)
    ]
    for name in names:
        require(name not in getattr(cls, "fixed_options", ()), f"{cls.__name__} has no option {name!r}.")
        if name not in options:
            raise unknown_option(name, [*options, *nested])


def as_group(group: Any, value: Any) -> Any:
    """`value` as the settings dataclass `group`, if it is a dict of its fields."""
    if group is None or not isinstance(value, dict):
        return value
    check_options(group, value)
    options = options_of(group)
    return group(**{name: as_group(group_of(options[name]), item) for name, item in value.items()})
