"""Runs users' code off the main thread, so that rows wait side by side and a hang can be left behind."""

import inspect
import queue
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from types import FrameType
from typing import Any, TypeVar

from textenv.core import event_loop

Value = TypeVar("Value")


class Hang(Exception):
    """A call that did not return in time. `frames` say where it was, outermost first."""

    def __init__(self, seconds: float | None, frames: list[tuple[FrameType, int]]) -> None:
        super().__init__(f"no answer within {seconds:g} s")
        self.frames = frames


class Worker:
    """One thread that runs jobs in order. Python's own pools are joined at exit, which a hung job would block."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._last: Future[Any] | None = None
        self._thread = threading.Thread(target=self._serve, name="textenv-turns", daemon=True)
        self._thread.start()

    @property
    def is_busy(self) -> bool:
        return self._last is not None and not self._last.done()

    def submit(self, job: Callable[[], Value]) -> Future[Value]:
        self._last = Future()
        self._jobs.put((job, self._last))
        return self._last

    def call(self, job: Callable[[], Any], timeout: float | None) -> Any:
        """What `job` returns, awaited if it is async. It raises `Hang` after `timeout` seconds."""
        future = self.submit(job)
        if not wait([future], timeout).done:
            frame = sys._current_frames().get(self._thread.ident or 0)
            raise Hang(timeout, list(traceback.walk_stack(frame))[::-1] if frame else [])
        return awaited(future.result(), timeout)

    def stop(self) -> None:
        """The thread ends once its jobs are done."""
        self._jobs.put(None)

    def _serve(self) -> None:
        while item := self._jobs.get():
            job, future = item
            future.set_running_or_notify_cancel()
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)


def awaited(result: Any, timeout: float | None) -> Any:
    if not inspect.isawaitable(result):
        return result
    future = event_loop.submit(result)
    if not wait([future], timeout).done:
        hang = Hang(timeout, _frames_of(result))
        future.cancel()
        raise hang
    return future.result()


def result_of(future: Future[Value]) -> Value:
    while not future.done():
        wait([future], timeout=0.2)  # An endless wait would miss a signal that came just before it began.
    return future.result()


def _frames_of(awaitable: Awaitable[Any] | None) -> list[tuple[FrameType, int]]:
    frame = getattr(awaitable, "cr_frame", None)
    return [(frame, frame.f_lineno), *_frames_of(getattr(awaitable, "cr_await", None))] if frame else []
