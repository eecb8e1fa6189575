"""What a model can call."""

import inspect
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from textenv.errors import InputError, require


@dataclass(frozen=True)
class Tool:
    """A tool with a schema of your own. A function with type hints and a docstring needs no such wrapper.

    :param function: plain or async; it gets the call's arguments as keywords
    :param schema: `{"type": "function", "function": {"name": ..., "description": ..., "parameters": ...}}`
    :param close: called when an env that has this tool is closed
    """

    function: Callable[..., Any]
    schema: dict[str, Any]
    close: Callable[[], Any] | None = None

    @property
    def name(self) -> str:
        return self.schema["function"]["name"]


def by_name(tools: Iterable[Tool | Callable[..., Any]]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for tool in map(_as_tool, tools):
        require(tool.name not in named, f"Two tools are named {tool.name!r}.")
        named[tool.name] = tool
    return named


def public_methods(instance: object) -> list[Callable[..., Any]]:
    """The tools of one of TRL's environments. They are listed on the class, so that no property runs."""
    names = [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction)]
    reserved = ("reset", "get_reward", "close")
    return [getattr(instance, name) for name in names if name[0] != "_" and name not in reserved]


def result_text(result: object) -> str:
    if isinstance(result, dict | list):
        return json.dumps(result, ensure_ascii=False, default=str, skipkeys=True)
    return str(result)


def _as_tool(tool: Tool | Callable[..., Any]) -> Tool:
    from transformers.utils import get_json_schema

    if isinstance(tool, Tool):
        return tool
    require(
        callable(tool) and not inspect.isclass(tool), f"A tool is a function or a Tool, not {tool!r:.80}."
    )
    try:
        return Tool(tool, get_json_schema(tool))
    except Exception as error:  # Its own errors share no base class.
        raise InputError(
            f"The tool {getattr(tool, '__name__', tool)!r} cannot be described to a model: {error}\n"
            "It needs type hints, and a docstring with a line for each argument under 'Args:'."
        ) from error
