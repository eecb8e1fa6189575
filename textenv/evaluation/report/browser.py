"""The episodes that a page has room for, and the browser that `episodes.js` fills with them."""

from collections.abc import Iterator

from textenv.evaluation.episodes import Episode
from textenv.evaluation.page import Html, asset, note, script_data, tag
from textenv.evaluation.run import Run

MOST_ROLLOUTS = 64
MOST_BYTES = 6_000_000
# So that long episodes still leave room for several stages of the run.
MOST_BYTES_PER_ROLLOUT = MOST_BYTES // 6


def shown_episodes(run: Run) -> dict[int, list[Episode]]:
    """By rollout, in order."""
    shown: dict[int, list[Episode]] = {}
    room = MOST_BYTES
    for rollout in list(dict.fromkeys(_by_interest(run)))[:MOST_ROLLOUTS]:
        own_room = MOST_BYTES_PER_ROLLOUT
        if room < own_room / 2:
            break
        for episode in sorted(run.episodes(rollout), key=lambda each: each.get("kept_as") == "sample"):
            size = len(script_data(episode).encode(errors="replace"))
            if size <= min(room, own_room):
                shown.setdefault(rollout, []).append(episode)
                room -= size
                own_room -= size
    return dict(sorted(shown.items()))


def browser(run: Run, shown: dict[int, list[Episode]]) -> list[Html]:
    if not shown:
        return []
    alarms = [alarm for alarm in run.alarms if alarm.cleared is None and alarm.rollout in shown]
    data = {
        "episodes": [episode for episodes in shown.values() for episode in episodes],
        "start": alarms[0].rollout if alarms else max(shown),
    }
    parts = [
        asset("episodes.html"),
        tag("script", script_data(data), type="application/json", id="episode-data"),
    ]
    if not any("tokens" in episode for episode in data["episodes"]):  # type: ignore[attr-defined]
        parts.append(
            note("An earlier release made this run. It kept a few texts, and nothing of their tokens.")
        )
    elif len(shown) < len(run.rollouts):
        count = f"{len(shown)} of the {len(run.rollouts):,} rollouts"
        parts.append(note(f"This page holds {count}. All the episodes that were kept are in episodes.jsonl."))
    return parts


def _by_interest(run: Run) -> Iterator[int]:
    """The ends, where the alarms were, and then ever finer steps between."""
    numbers = list(run.rollouts)
    yield from (*numbers[-1:], *numbers[:1])
    for alarm in run.alarms:
        yield from (each for each in (alarm.rollout, alarm.since) if each in run.rollouts)
    if numbers:
        for parts in (2**power for power in range(1, MOST_ROLLOUTS.bit_length())):
            yield from (numbers[len(numbers) * part // parts] for part in range(1, parts, 2))
