"""Finds the environment and the tools that a config names."""

import inspect
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from textenv.cli import names
from textenv.turns.session import close_quietly
from textenv.turns.tools import Tool


def resolved(options: Mapping[str, Any], opened: ExitStack) -> dict[str, Any]:
    """Those of the env's `options` that name an environment or tools, as the task takes them.

    A tool may have started a server before there is any env to close it, so `opened` does that too.
    """
    found: dict[str, Any] = {}
    for name in ("environment", "environment_factory"):
        spec = options.get(name)
        if name == "environment_factory" and isinstance(spec, dict) and "class_path" not in spec:
            found[name] = {str(key): _factory(each) for key, each in spec.items()}
        elif spec is not None:
            found[name] = _factory(spec)
    if options.get("tools"):
        found["tools"] = [tool for spec in options["tools"] for tool in _tools(spec, opened)]
    return found


def _factory(spec: Any) -> Any:
    """Something that makes one environment each time it is called."""
    target, arguments = names.with_arguments(spec)
    if not (arguments or (isinstance(spec, dict) and "init_args" in spec)):
        return target
    factory = partial(target, **arguments)
    if inspect.isclass(target):
        return factory
    # A function returns either a factory, as `from_gymnasium` does, or an environment.
    made = factory()
    if inspect.isclass(made) or not hasattr(made, "reset"):
        return made
    if callable(getattr(made, "close", None)):
        close_quietly(made.close, type(made).__name__)
    return factory


def _tools(spec: Any, opened: ExitStack) -> list[Any]:
    """One name may stand for several, as `mcp_tools` does."""
    found = names.built(spec)
    tools = list(found) if isinstance(found, list | tuple) else [found]
    for tool in tools:
        if isinstance(tool, Tool) and tool.close:
            opened.callback(close_quietly, tool.close, f"The tool {tool.name}")
    return tools
