"""Kills a command that does not answer a repeated Ctrl-C or SIGTERM.

Python runs a signal's handler only between bytecodes, and no thread runs while C code holds the GIL. But it
writes each signal's number to the wakeup pipe at once, so this file, run as a second process, reads that pipe.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Seconds in which the command may still end by itself.
GRACE = 3.0
# `timeout` sends its one SIGTERM both to the command and to the command's group.
SAME_REQUEST = 0.05

_pipes: list[int] = []


class Requests:
    """Counts the requests to stop."""

    def __init__(self, processes: int) -> None:
        # A launcher passes on the signal that its processes have already had.
        self._patience = 1 if processes == 1 else 2
        self._times: list[float] = []

    def insists(self, number: int) -> bool:
        """Whether this signal asks to stop at once."""
        now = time.monotonic()
        if not (number == signal.SIGTERM and self._times and now - self._times[-1] < SAME_REQUEST):
            self._times.append(now)
        return len(self._times) > self._patience


@contextmanager
def watched(processes: int = 1) -> Iterator[None]:
    if os.name != "posix" or threading.current_thread() is not threading.main_thread():
        yield
        return
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(processes)]
    # In its own session, so that Ctrl-C does not reach it.
    watchdog = subprocess.Popen(command, stdin=reader, stdout=subprocess.DEVNULL, start_new_session=True)
    os.close(reader)
    _pipes.append(writer)
    before = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    try:
        yield
    finally:
        signal.set_wakeup_fd(before)
        os.close(_pipes.pop())
        watchdog.kill()
        watchdog.wait()


def _leave_in_child() -> None:
    """The signals of a scorer's worker processes are no requests to the command."""
    while _pipes:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.close(_pipes.pop())


def _watch(command: int, processes: int) -> None:
    def kill() -> None:
        os.write(2, b"\nThe command does not answer, so it is killed. Its last checkpoint is kept.\n")
        os.kill(command, signal.SIGKILL)

    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A job scheduler sends it to every process.
    requests = Requests(processes)
    while received := os.read(0, 1):
        if received[0] in SIGNALS and requests.insists(received[0]):
            timer = threading.Timer(GRACE, kill)
            timer.daemon = True
            timer.start()


if __name__ == "__main__":
    _watch(*map(int, sys.argv[1:]))
elif os.name == "posix":
    os.register_at_fork(after_in_child=_leave_in_child)
