"""What scorers are given: plain text, or chat messages."""

from collections.abc import Mapping, Sequence
from typing import Any

from textenv.data.messages import content_text

Text = str | Sequence[Mapping[str, Any]]


def as_text(text: Text) -> str:
    """Of a chat, each message's content and then each of its tool calls, a line for each. Reasoning is left out."""
    return text if isinstance(text, str) else "\n".join(map(_message_text, text))


def _message_text(message: Mapping[str, Any]) -> str:
    calls = [content_text(call.get("function", call)) for call in message.get("tool_calls") or ()]
    return "\n".join(filter(None, [content_text(message.get("content")), *calls]))
