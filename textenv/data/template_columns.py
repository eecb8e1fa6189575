"""The columns that go to a chat template beside the messages."""

from collections.abc import Mapping
from typing import Any

from textenv.data.content import is_turn_list, parse_cell
from textenv.errors import InputError

TEMPLATE_COLUMNS = {"tools": list, "documents": list, "chat_template_kwargs": dict}


def parsed(name: str, value: Any) -> Any:
    """The cell as a Python value if it is JSON text for one, and None if it is blank."""
    if not isinstance(value, str):
        return None if isinstance(value, float) and value != value else value
    if value.strip() in ("", "null"):
        return None
    found = parse_cell(value) if value.lstrip().startswith(("[", "{")) else None
    return found if isinstance(found, TEMPLATE_COLUMNS[name]) else value


def check(name: str, value: Any, origin: str) -> None:
    kind = "list of schemas" if name == "tools" else TEMPLATE_COLUMNS[name].__name__
    if isinstance(value, str) or (name == "tools" and is_turn_list(value)):
        raise InputError(
            f"{origin}: {name!r} goes to the chat template, and must be a {kind} or the JSON of one, "
            f"but is {value!r:.100}. If it means something else, rename the column."
        )


def is_tool_list(value: object) -> bool:
    return isinstance(value, list) and any(isinstance(tool, Mapping) and _is_schema(tool) for tool in value)


def as_functions(tools: list[Any]) -> list[Any]:
    """ShareGPT lists bare schemas, and templates expect each under `function`."""
    return [
        {"type": "function", "function": tool} if isinstance(tool, Mapping) and "name" in tool else tool
        for tool in tools
    ]


def _is_schema(tool: Mapping[str, Any]) -> bool:
    return "function" in tool or "parameters" in tool
