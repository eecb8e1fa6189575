"""Short local news reports, generated from model-written parts, each with a one-sentence summary."""

import itertools
import random
from collections.abc import Sequence

from textenv.tasks import packaged


def generated() -> list[dict[str, str]]:
    """No place of a town is in both splits."""
    draw = random.Random(0).random  # The only method whose stream every Python keeps.

    def pick(choices: Sequence[str]) -> str:
        return choices[int(draw() * len(choices))]

    parts = packaged("news_reports")
    rows = []
    cases = itertools.product(enumerate(parts["towns"]), enumerate(parts["places"]), parts["events"])
    for (row, town), (column, place), (told, gist) in cases:
        facts = {"town": town, "place": place, "day": pick(parts["days"])}
        document = " ".join([pick(parts["openings"]), told, pick(parts["asides"])]).format(**facts)
        summary = f"The {place} in {town} {gist.format(**facts)}."
        split = "train" if (row + column) % 5 else "test"
        rows.append({"document": document, "summary": summary, "split": split})
    return rows
