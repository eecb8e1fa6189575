"""Short local news reports, generated from model-written parts, each with a one-sentence summary."""

import itertools
import random
from collections.abc import Sequence

TOWNS = ("Ashford", "Milton", "Newport", "Dover", "Preston", "Clifton", "Salem", "Bristol", "Kent", "Hudson")
PLACES = ("library", "market", "museum", "bridge", "station", "school", "theatre", "clinic", "pool", "park")
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
# What happened, as the report tells it, and as the summary does.
EVENTS = (
    ("It was shut on {day} after a flood.", "closed on {day} after a flood"),
    ("A fire forced it to close on {day}.", "closed on {day} after a fire"),
    ("After long repairs, it reopened on {day}.", "reopened on {day} after repairs"),
    ("On {day} it won a prize for its design.", "won a design prize on {day}"),
    ("A storm damaged it on {day}.", "was damaged by a storm on {day}"),
    ("On {day} it received a large grant.", "received a grant on {day}"),
    ("The council sold it on {day}.", "was sold by the council on {day}"),
    ("It lost power for hours on {day}.", "lost power on {day}"),
)
OPENINGS = (
    "Many people in {town} use the {place}.",
    "The {place} in {town} is forty years old.",
    "{town} has only one {place}.",
    "There is news about the {place} in {town}.",
)
ASIDES = (
    "The mayor made no comment.",
    "Residents were surprised.",
    "A meeting is planned for next month.",
    "Local shops stayed open.",
    "More details are expected soon.",
    "Traffic was normal.",
)


def generated() -> list[dict[str, str]]:
    """No place of a town is in both splits."""
    draw = random.Random(0).random  # The only method whose stream every Python keeps.

    def pick(choices: Sequence[str]) -> str:
        return choices[int(draw() * len(choices))]

    rows = []
    for (row, town), (column, place), (told, gist) in itertools.product(
        enumerate(TOWNS), enumerate(PLACES), EVENTS
    ):
        facts = {"town": town, "place": place, "day": pick(DAYS)}
        rows.append(
            {
                "document": " ".join([pick(OPENINGS), told, pick(ASIDES)]).format(**facts),
                "summary": f"The {place} in {town} {gist.format(**facts)}.",
                "split": "train" if (row + column) % 5 else "test",
            }
        )
    return rows
