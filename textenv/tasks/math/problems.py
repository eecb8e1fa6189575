"""Generated arithmetic. `7 + 5` and `5 + 7` are on the same side of the split."""

import itertools
import random
from typing import Any

TEST_SHARE = 0.2


def generated() -> list[dict[str, Any]]:
    def pairs(largest: int) -> list[tuple[int, int]]:
        return list(itertools.combinations_with_replacement(range(2, largest + 1), 2))

    facts = [{f"{a} + {b}": a + b, f"{b} + {a}": a + b} for a, b in pairs(30)]
    facts += [{f"{b} - {a}": b - a} for a, b in pairs(30)]
    facts += [{f"{a} * {b}": a * b, f"{b} * {a}": a * b} for a, b in pairs(12)]
    draw = random.Random(0).random
    splits = ["test" if draw() < TEST_SHARE else "train" for _ in facts]
    return [
        {"question": f"What is {expression}?", "answer": value, "split": split}
        for fact, split in zip(facts, splits, strict=True)
        for expression, value in fact.items()
    ]
