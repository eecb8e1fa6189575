"""What scorers are given: plain text, or chat messages."""

from collections.abc import Mapping, Sequence
from typing import Any

Text = str | Sequence[Mapping[str, Any]]


def as_text(text: Text) -> str:
    return text if isinstance(text, str) else "\n".join(message["content"] for message in text)
