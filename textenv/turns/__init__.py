"""Text environments and tools, for `TextGen-Turns-v0`."""

from textenv.turns.tools import Tool

__all__ = ["Tool"]
