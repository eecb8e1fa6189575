"""Adds up where a thread's time goes."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class _Stopwatch(threading.local):
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.running: list[str] = []


_stopwatch = _Stopwatch()


@contextmanager
def timed(part: str) -> Iterator[None]:
    """Also a decorator. The time of a part that runs inside another counts only for the inner one."""
    start = time.perf_counter()
    _stopwatch.running.append(part)
    try:
        yield
    finally:
        elapsed = time.perf_counter() - start
        _stopwatch.seconds[_stopwatch.running.pop()] += elapsed
        if _stopwatch.running:
            _stopwatch.seconds[_stopwatch.running[-1]] -= elapsed


def take_seconds() -> dict[str, float]:
    """Of each part, since the last call."""
    taken = dict(_stopwatch.seconds)
    _stopwatch.seconds.clear()
    return taken
