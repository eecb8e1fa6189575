"""Describes the public API as plain values, the same way for the release's snapshot and for today's code."""

import contextlib
import dataclasses
import inspect
import io
import os
import pkgutil
import re
from pathlib import PurePath
from unittest import mock

import gymnasium as gym

from textenv.cli import main

PROPERTY = "property"


def is_ours(owner):
    return owner.__module__.partition(".")[0] == "textenv"


def describe(name):
    """The parameters of a function or a class, or else what kind of thing `name` is."""
    found = pkgutil.resolve_name(name)
    if inspect.ismodule(found):
        return "module"
    if inspect.isclass(found) and issubclass(found, BaseException):
        return "exception"
    if inspect.isclass(found):
        return spelled(options(found))
    return spelled(inspect.signature(found).parameters.values()) if inspect.isroutine(found) else "value"


def describe_member(cls, name):
    member = getattr(cls, name)
    if not (inspect.isfunction(member) or inspect.ismethod(member)):
        return PROPERTY
    parameters = inspect.signature(member).parameters.values()
    return spelled(each for each in parameters if each.name != "self")


def describe_env(env_id):
    """The entry point passes its keywords to the one class that it holds."""
    entry_point = gym.envs.registration.load_env_creator(gym.spec(env_id).entry_point)
    [task] = filter(inspect.isclass, vars(entry_point).values())
    own = inspect.signature(entry_point).parameters.values()
    return spelled([*(each for each in own if each.kind is not each.VAR_KEYWORD), *options(task)])


def options(cls):
    """The parameters of `cls`, and as keywords those of each base class that its `**kwargs` reach."""
    constructors = [
        vars(base)["__init__"] for base in cls.__mro__ if is_ours(base) and "__init__" in vars(base)
    ]
    if not constructors:
        return list(inspect.signature(cls).parameters.values())
    found = {}
    for depth, constructor in enumerate(constructors):
        _, *parameters = inspect.signature(constructor).parameters.values()
        named = [each for each in parameters if each.kind is not each.VAR_KEYWORD]
        for each in named:
            found.setdefault(each.name, each.replace(kind=each.KEYWORD_ONLY) if depth else each)
        if len(named) == len(parameters):
            break
    return [each for each in found.values() if each.name not in getattr(cls, "fixed_options", ())]


def spelled(parameters):
    """As in a signature, one string each: `["model", "*", "n_epochs=2"]`."""
    words = []
    for each in parameters:
        if each.kind is each.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        if each.kind is each.VAR_POSITIONAL:
            words.append("*args")
        elif each.kind is each.VAR_KEYWORD:
            words.append("**kwargs")
        elif each.default is each.empty:
            words.append(each.name)
        else:
            words.append(f"{each.name}={shown(each.default)}")
    return words


def shown(default):
    """With no address or path in it, and with no field that a later release may add."""
    if inspect.isclass(default):
        return default.__name__
    if dataclasses.is_dataclass(default):
        fields = [(field, getattr(default, field.name)) for field in dataclasses.fields(default)]
        changed = [f"{field.name}={shown(value)}" for field, value in fields if value != field.default]
        return f"{type(default).__name__}({', '.join(changed)})"
    if isinstance(default, PurePath):
        return default.name
    return "<function>" if callable(default) else repr(default)


def broken_promises(old, new):
    """Why a call that the parameters `old` allowed would fail with `new`, or mean something else."""
    if isinstance(old, str) or isinstance(new, str):
        return [] if old == new else [f"was {old}, and is {new}"]
    problems = []
    if _positional(new)[: len(_positional(old))] != _positional(old):
        problems.append(f"the order was {_positional(old)}, and is {_positional(new)}")
    old_words, new_words = _by_name(old), _by_name(new)
    for name, word in old_words.items():
        if name not in new_words:
            problems.append(f"{name} is gone")
        elif "=" in word and word != new_words[name]:
            problems.append(f"{word} became {new_words[name]}")
    for name, word in new_words.items():
        if name not in old_words and word.isidentifier():
            problems.append(f"{name} is new, and has no default")
    return problems


def _by_name(words):
    return {word.partition("=")[0]: word for word in words if word != "*"}


def _positional(words):
    end = next((index for index, word in enumerate(words) if word.startswith("*")), len(words))
    return list(_by_name(words[:end]))


def printed(arguments):
    """What a command prints, with no line of its help folded."""
    out = io.StringIO()
    with (
        mock.patch.dict(os.environ, COLUMNS="10000", NO_COLOR="1"),
        contextlib.redirect_stdout(out),
        contextlib.suppress(SystemExit),
    ):
        assert main(arguments) == 0
    return out.getvalue()


def flags(arguments):
    """Each flag and positional argument in a command's help, with the default that it shows."""
    found = {}
    for entry in re.split(r"\n  (?=\S)", printed([*arguments, "--help"]))[1:]:
        name = entry.split()[0].rstrip(",")
        default = re.search(r"default: (.*)\)$", entry, re.M)
        found[name] = default and default[1]
    return found


def listed():
    """The names under each heading of `textenv list`."""
    sections = re.findall(r"^(\w+)\n((?:  .*\n)+)", printed(["list"]), re.M)
    return {heading: re.findall(r"^  (\S+)", lines, re.M) for heading, lines in sections}
