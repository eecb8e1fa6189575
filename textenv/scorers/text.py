"""What scorers are given: plain text, or chat messages."""

from collections.abc import Mapping, Sequence
from typing import Any

from textenv.data.messages import content_text

Text = str | Sequence[Mapping[str, Any]]


class PlayedTurns(list[Mapping[str, Any]]):
    """The completion of an episode of turns: the model's messages, and the replies between them."""


def as_text(text: Text) -> str:
    """Of a chat, each message's content and then each of its tool calls, a line for each. Reasoning is left out.

    Of an episode's turns, only the model's own words: what a tool wrote is not its answer.
    """
    if isinstance(text, PlayedTurns):
        said = (content_text(each.get("content")) for each in text if each["role"] == "assistant")
        return "\n".join(filter(None, said))
    return text if isinstance(text, str) else "\n".join(map(_message_text, text))


def _message_text(message: Mapping[str, Any]) -> str:
    calls = [content_text(call.get("function", call)) for call in message.get("tool_calls") or ()]
    return "\n".join(filter(None, [content_text(message.get("content")), *calls]))
