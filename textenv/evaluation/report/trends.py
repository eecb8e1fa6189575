"""Says whether a noisy curve has moved, and from when."""

import math
from typing import NamedTuple

import numpy as np

from textenv.evaluation.page import Line

FEWEST_POINTS = 4
CLEAR_ERRORS = 3


class Trend(NamedTuple):
    """`direction` is 1, -1, or 0 where the noise could explain the change. `peak` is one that was lost again."""

    first: float
    last: float
    direction: int
    since: int
    peak: tuple[int, float] | None


def trend(line: Line, better: int = 1) -> Trend | None:
    """Compares the start of `line` with its last fifth. None if it is too short to tell."""
    points = np.array([point for point in line if math.isfinite(point[1])])
    if len(points) < FEWEST_POINTS:
        return None
    rollouts, values = points.T
    # From second differences, which a steady rise does not add to. For normal noise their mean size is 1.95 sigma.
    noise = np.abs(np.diff(values, 2)).mean() / 1.95
    window, late = math.ceil(len(values) / 10), math.ceil(len(values) / 5)
    # Learning is fastest at the start, so the first stretch ends where the curve leaves its first value.
    early = int(np.cumprod(np.abs(values[:window] - values[0]) <= CLEAR_ERRORS * noise).sum())
    first, last = values[:early].mean(), values[-late:].mean()
    margin = max(CLEAR_ERRORS * noise * math.sqrt(1 / early + 1 / late), 1e-6, 0.01 * abs(first))
    direction = int(np.sign(last - first)) if abs(last - first) > margin else 0

    smoothed = np.convolve(values, np.ones(window) / window, "valid")
    centres = rollouts[window // 2 :][: len(smoothed)].astype(int).tolist()
    unmoved = np.flatnonzero(direction * (smoothed - first) <= abs(last - first) / 5)
    since = centres[min(max(unmoved, default=0) + 1, len(centres) - 1)]
    top = int(np.argmax(better * smoothed))
    gained, lost = better * (smoothed[top] - first), better * (smoothed[top] - last)
    # The best of many points is high by chance, so a peak must stand out further.
    has_peaked = min(gained, lost) > 1.5 * margin and lost > gained / 4
    return Trend(first, last, direction, since, (centres[top], smoothed[top]) if has_peaked else None)
