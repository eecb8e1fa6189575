"""Reads one of our classes from its source, so that `--help` need not wait for torch to be imported.

An outline has the class's bases, docstring, fields and `__init__` signature, and none of its behaviour.
"""

import ast
import copy
import functools
import importlib
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

# `loaded` or `outlined`.
Finder = Callable[[str, str], Any]


class _Foreign(type):
    """Stands for anything from another library."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_") or cls.__module__ == __name__:  # An outline, with a foreign base.
            raise AttributeError(name)
        return outlined(cls.__module__, name)

    def __getitem__(cls, _: object) -> Any:
        return cls


def loaded(module: str, name: str) -> Any:
    """The real thing."""
    return getattr(importlib.import_module(module), name)


@functools.cache
def outlined(module: str, name: str) -> Any:
    """What `name` is in `module`. For "__doc__", the module's docstring."""
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names:
        return loaded(module, name)
    if package != "textenv":
        return _Foreign(name, (), {"__module__": f"{module}.{name}"})
    if name == "__doc__":
        return ast.get_docstring(_tree(module))
    node = _definitions(module)[name]
    if isinstance(node, ast.ImportFrom):
        original = next(alias.name for alias in node.names if _bound(alias) == name)
        return outlined(node.module or "", original)
    if isinstance(node, ast.Import):
        library = next(alias.name for alias in node.names if _bound(alias) == name)
        is_light = library.partition(".")[0] in sys.stdlib_module_names
        return importlib.import_module(library) if is_light else outlined(library, name)
    node = _stripped(node)
    used = _names_in(node) & _definitions(module).keys() - {name}
    scope = {each: outlined(module, each) for each in used}
    scope["__name__"] = __name__
    exec(compile(ast.Module([node], []), module, "exec"), scope)
    return scope[name]


@functools.cache
def _tree(module: str) -> ast.Module:
    _, *inner = module.split(".")
    path = Path(__file__).parents[1].joinpath(*inner)
    return ast.parse((path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_bytes())


@functools.cache
def _definitions(module: str) -> dict[str, ast.stmt]:
    found: dict[str, ast.stmt] = {}
    for node in _tree(module).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            found |= dict.fromkeys(map(_bound, node.names), node)
        elif isinstance(node, ast.ClassDef | ast.FunctionDef):
            found[node.name] = node
        else:
            found |= dict.fromkeys(_assigned(node), node)
    return found


def _bound(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _assigned(node: ast.stmt) -> list[str]:
    targets = node.targets if isinstance(node, ast.Assign) else [getattr(node, "target", None)]
    return [target.id for target in targets if isinstance(target, ast.Name)]


def _names_in(node: ast.AST) -> set[str]:
    names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
    for each in ast.walk(node):
        if isinstance(each, ast.arg) and each.annotation:  # It may be in quotes.
            names.update(re.findall(r"(?<![\w.])\w+", ast.unparse(each.annotation)))
    return names


def _stripped(node: ast.stmt) -> ast.stmt:
    node = copy.copy(node)
    if isinstance(node, ast.FunctionDef):
        node.body = [ast.copy_location(ast.Pass(), node)]
        node.decorator_list = []
        node.returns = None
    elif isinstance(node, ast.ClassDef):
        is_dataclass = any("dataclass" in ast.unparse(each) for each in node.decorator_list)
        kept = [
            _stripped(each)
            for each in node.body
            if isinstance(each, ast.Expr)
            or getattr(each, "name", None) == "__init__"
            or (is_dataclass and isinstance(each, ast.AnnAssign))
            or "fixed_options" in _assigned(each)
        ]
        node.body = kept or [ast.copy_location(ast.Pass(), node)]
    return node
