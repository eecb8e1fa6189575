"""Imports and builds the code that a setting names: an algorithm, a scorer, a wrapper or a tool."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from textenv.config import kinds
from textenv.config.keys import expand_environment
from textenv.errors import InputError, require, unknown

ALGORITHMS = {name.lower(): name for name in ("PPO", "A2C", "GRPO", "RLOO", "NLPO", "Quark", "Distill")}

_files_run: ContextVar[dict[Path, Any]] = ContextVar("files_run")


@contextmanager
def each_file_once() -> Iterator[None]:
    """Inside, a file is run once. Its names then share its state, as an environment and its tools may need."""
    token = _files_run.set({})
    try:
        yield
    finally:
        _files_run.reset(token)


def imported(path: str) -> Any:
    """Imports `package.module.name`, `package.module:name` or `file.py:name`."""
    where, name = split_path(path)
    require(where, f"Cannot import {path!r}. Write package.module.name or file.py:name.")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        module = _run_file(Path(where)) if where.endswith(".py") else importlib.import_module(where)
    except (ImportError, OSError, SyntaxError) as error:
        raise InputError(f"Cannot import {path!r}: {error}") from error
    if not hasattr(module, name):
        raise unknown(f"name in {where}:", name, [each for each in vars(module) if each[0] != "_"])
    return getattr(module, name)


def split_path(path: str) -> tuple[str, str]:
    """The module or file, and the name in it."""
    where, _, name = path.rpartition(":" if ":" in path else ".")
    return where, name


def is_ours(path: str) -> bool:
    where, _ = split_path(path)
    return where.partition(".")[0] == "textenv" and not where.endswith((".py", ".__main__"))


def is_spec(value: Any) -> bool:
    return isinstance(value, dict) and "class_path" in value


def built(spec: Any, *first: Any) -> Any:
    """Returns what an import path or `{class_path, init_args}` names. A class is built, with `first` first."""
    target, options = with_arguments(spec, *first)
    return target(*first, **options) if inspect.isclass(target) or options or first else target


def built_scorers(spec: Any) -> Any:
    """Builds one scorer, a list of them, or a dict of them by name."""
    if isinstance(spec, list):
        return [built(each) for each in spec]
    if isinstance(spec, dict) and not is_spec(spec):
        return {name: built(each) for name, each in spec.items()}
    return None if spec is None else built(spec)


def with_arguments(spec: Any, *first: Any, partial: bool = False) -> tuple[Any, dict[str, Any]]:
    """Returns what a spec names, and its `init_args`, checked against its signature. `partial` allows more."""
    spec = {"class_path": spec} if isinstance(spec, str) else spec
    require(
        is_spec(spec) and spec.keys() <= {"class_path", "init_args"} and isinstance(spec["class_path"], str),
        f"Expected an import path, or class_path and init_args, but got {spec!r}.",
    )
    path, options = spec["class_path"], spec.get("init_args") or {}
    require(isinstance(options, dict), f"init_args must hold `name: value`, in {spec!r}.")
    target = imported(path)
    if not (inspect.isclass(target) or options or first):
        return target, {}
    signature = inspect.signature(target)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    options = dict(expand_environment(options))
    for name, value in options.items():
        if not (takes_any or name in signature.parameters):
            raise unknown(f"option of {path}:", name, signature.parameters)
        if name == "scorer" or is_spec(value):
            options[name] = built_scorers(value)
        elif name in signature.parameters:
            options[name] = _fitted(f"{name} of {path}", value, signature.parameters[name].annotation)
    try:
        (signature.bind_partial if partial else signature.bind)(*first, **options)
    except TypeError as error:
        raise InputError(f"Cannot build {path}: {error}. Give it under init_args.") from error
    return target, options


def _fitted(name: str, value: Any, kind: Any) -> Any:
    """Gives its declared type to an argument of the user's own class, which was read before that was known."""
    classes = kinds.plain_classes(kind) - {kinds.NoneType}
    if isinstance(value, list):
        return [_fitted(name, item, kinds.item_kind(kind, list)) for item in value]
    if classes == {str} and isinstance(value, int | float):
        require(type(value) is int, f"{name} takes text, but YAML reads {value!r}. Put it in quotes.")
        return str(value)
    return kinds.validate(name, value, kind) if value is not None and classes <= {int, float, bool} else value


def _run_file(path: Path) -> Any:
    modules = _files_run.get({})
    if path in modules:
        return modules[path]
    name = f"textenv_user_{path.stem}"
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    modules[path] = module
    return module
