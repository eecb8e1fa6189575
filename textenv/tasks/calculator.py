"""`TextGen-Calculator-v0`: sums that are too large for a small model, and a tool that adds."""

import random
from collections.abc import Callable, Sequence
from typing import Any

from textenv.config.options import option
from textenv.data import PromptSource
from textenv.envs.turns_task import TurnsTask
from textenv.errors import require_count
from textenv.scorers.weighted import Scorers
from textenv.tasks.math import correct
from textenv.turns.tools import Tool, by_name

__all__ = ["add", "warm_start"]

QUESTION = "What is {} + {}?"
DIGITS = 5
SUMS = {"train": 4000, "test": 400}


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    if not all(type(number) in (int, float) for number in (a, b)):
        raise TypeError("a and b must be numbers")
    return a + b


def sums() -> list[dict[str, Any]]:
    """Generated from a fixed seed. No sum is in both splits."""
    splits = [split for split, count in SUMS.items() for _ in range(count)]
    numbers = random.Random(0).sample(range(10 ** (DIGITS - 1), 10**DIGITS), 2 * len(splits))
    return [
        {"prompt": QUESTION.format(a, b), "answer": a + b, "split": split}
        for a, b, split in zip(numbers[::2], numbers[1::2], splits, strict=True)
    ]


def warm_start(count: int = 32) -> list[dict[str, Any]]:
    """Rows for supervised training that show the form of a call and of an answer, on one-digit sums.

    :param count: how many rows
    """
    require_count(count=count)
    draw = random.Random(0)
    tools = [tool.schema for tool in by_name([add]).values()]
    rows = []
    for _ in range(count):
        a, b = draw.randint(1, 9), draw.randint(1, 9)
        call = {"type": "function", "function": {"name": "add", "arguments": {"a": a, "b": b}}}
        messages = [
            {"role": "user", "content": QUESTION.format(a, b)},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "name": "add", "content": str(a + b)},
            {"role": "assistant", "content": f"It is {a + b}."},
        ]
        rows.append({"messages": messages, "tools": tools})
    return rows


class CalculatorTask(TurnsTask):
    """Add two five-digit numbers, with a tool that does it.

    :param prompts: questions with an `answer`; by default, generated sums
    :param scorer: by default `correct`: 1 if the last number in the model's own words is the answer, and else 0
    :param tools: by default `add`
    """

    scorer: Scorers | None = option(None, convert=lambda given: correct if given is None else given)
    tools: Sequence[Tool | Callable[..., Any]] = option((), convert=lambda given: given or [add])
    max_new_tokens: int = option(48)
    max_turns: int = option(2)

    def __init__(self, *, prompts: PromptSource | None = None, **options: Any) -> None:
        super().__init__(prompts=sums() if prompts is None else prompts, **options)
