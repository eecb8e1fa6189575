"""Turns Ctrl-C and SIGTERM into a request that training answers at its next whole step."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from stable_baselines3.common.callbacks import BaseCallback

from textenv import distributed
from textenv.cli.watchdog import SIGNALS, Requests
from textenv.errors import Interrupted


@contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """By default SIGTERM ends Python on the spot, and what an environment has started would be left running."""

    def interrupt(number: int, _: object) -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)  # `timeout` sends it twice.
        raise Interrupted("\nterminated", number)

    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


class StopRequests(BaseCallback):
    """A context manager, and a callback that ends training after a signal. A second one ends it at once."""

    def __init__(self) -> None:
        super().__init__()
        self.received: int | None = None
        self._requests = Requests(distributed.size())
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._before = {number: signal.signal(number, self._note) for number in SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def exit_if_asked(self, message: str) -> None:
        """Every process must call it."""
        if received := [number for number in distributed.all_gather([self.received]) if number]:
            raise Interrupted(message, received[0])

    def _on_step(self) -> bool:
        return self.received is None

    def _note(self, number: int, _: object) -> None:
        if self._requests.insists(number):
            raise Interrupted("\nStopped without saving. --resume goes on from the last checkpoint.", number)
        self.received = self.received or number
        # Not `print`: the signal may have come in the middle of one.
        os.write(2, b"\nStopping after this step, to save. Ctrl-C or SIGTERM again stops without saving.\n")
