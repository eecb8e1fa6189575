"""Runs one episode of a program: a plain function, an async one, or a command."""

import contextlib
import copy
import inspect
import json
import os
import signal
import subprocess
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import IO, Any, NamedTuple, TypeAlias

from textenv.config.keys import hide, redact
from textenv.core import event_loop, user_code
from textenv.data import Prompt
from textenv.data.images import with_data_urls
from textenv.turns.calls import frames_of
from textenv.turns.programs.server import Mailbox, Server

Program: TypeAlias = Callable[..., Any] | Sequence[str]

GIVEN = ("base_url", "api_key", "seed", "prompt")
MAX_RESULT_BYTES = 2**20
MAX_ERROR_BYTES = 2000


class Exit(NamedTuple):
    """A function's result or a command's last line, or how it failed."""

    result: Any = None
    error: str = ""


class ProgramRun:
    """Starts a program. Its calls, and at last its `Exit`, arrive in `mailbox`."""

    def __init__(self, program: Program, server: Server, row: Prompt, seed: int) -> None:
        self.mailbox = Mailbox(server)
        self.has_ended = threading.Event()
        self._task: Future[None] | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._where: Callable[[], list[str]] = list
        self._thread: threading.Thread | None = None
        given = with_data_urls(copy.deepcopy({"seed": seed, **row.fields, "prompt": row.content or None}))
        if not callable(program):
            self._start_command(program, server.base_url, given)
            return
        given |= {"base_url": server.base_url, "api_key": self.mailbox.key}
        parameters = inspect.signature(program).parameters.values()
        # A column that only some rows have is None for the others.
        given = {each.name: None for each in parameters if is_required(each)} | given
        if all(each.kind is not each.VAR_KEYWORD for each in parameters):
            given = {each.name: given[each.name] for each in parameters if each.name in given}
        if inspect.iscoroutinefunction(program):
            self._task = event_loop.submit(self._await(lambda: program(**given)))
        else:
            self._start_thread(self._call, program, given)

    def without_keys(self, text: str) -> str:
        return str(redact(hide(text, [self.mailbox.key])))

    def where(self) -> str:
        """Returns the lines that a function is running, or the end of a command's error output."""
        return "\n".join(self._where())

    def close(self) -> None:
        """Ends the program. A plain function first has time to leave by itself, since its calls now fail."""
        self.mailbox.close()
        if self._task:
            self._task.cancel()
        if self._process:
            self._kill()
        elif self._thread and not self.has_ended.is_set():
            threading.Thread(target=self._interrupt, daemon=True).start()

    def _start_thread(self, target: Callable[..., None], *args: object) -> None:
        self._thread = threading.Thread(target=target, args=args, name="textenv-program", daemon=True)
        self._thread.start()

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # Off the main thread, any exception is only this program's failure.
            lines = user_code.user_lines(traceback.walk_tb(error.__traceback__))
            self.mailbox.put(Exit(error="\n".join([f"raised {type(error).__name__}: {error}", *lines])))
        finally:
            self.has_ended.set()

    def _call(self, function: Callable[..., Any], given: dict[str, Any]) -> None:
        thread = threading.get_ident()
        self._where = lambda: user_code.thread_lines(thread)
        with self._reporting():
            result = function(**given)
            if inspect.isawaitable(result):
                self._task = event_loop.submit(self._await(lambda: result))
                self._task.result()
            else:
                self.mailbox.put(Exit(result))

    async def _await(self, start: Callable[[], Any]) -> None:
        with self._reporting():
            awaitable = start()
            self._where = lambda: user_code.user_lines(frames_of(awaitable))
            self.mailbox.put(Exit(await awaitable))

    def _interrupt(self) -> None:
        if not self.has_ended.wait(user_code.CLEANUP_SECONDS) and self._thread and self._thread.ident:
            user_code.raise_timeout_in(self._thread.ident)

    def _start_command(self, command: Sequence[str], base_url: str, given: dict[str, Any]) -> None:
        variables = {"OPENAI_BASE_URL": base_url, "OPENAI_API_KEY": self.mailbox.key}
        # Or openai-agents would upload each episode, with its key, and a proxy would be sent the requests.
        variables["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
        for name in ("NO_PROXY", "no_proxy"):
            variables[name] = (
                f"127.0.0.1,{os.environ.get('no_proxy', os.environ.get('NO_PROXY', ''))}".rstrip(",")
            )
        # Files, since a pipe would need a reader, and stays open while a process that the command left holds it.
        files = contextlib.ExitStack()
        output, errors = (files.enter_context(tempfile.TemporaryFile()) for _ in range(2))  # noqa: SIM115
        with tempfile.TemporaryFile() as row:
            row.write(json.dumps(given, default=str).encode() + b"\n")
            row.seek(0)
            self._process = subprocess.Popen(
                command,
                stdin=row,
                stdout=output,
                stderr=errors,
                env=os.environ | variables,
                start_new_session=True,
            )
        self._where = lambda: [] if errors.closed else _last_lines(errors, MAX_ERROR_BYTES)
        self._start_thread(self._wait, self._process, output, files)

    def _wait(self, process: subprocess.Popen[bytes], output: IO[bytes], files: contextlib.ExitStack) -> None:
        with self._reporting(), files:
            status = process.wait()
            self._kill()
            result = "".join(_last_lines(output, MAX_RESULT_BYTES)[-1:])
            if status or not result:
                problem = f"exited with status {status}" if status else "printed no result"
                self.mailbox.put(Exit(error=f"{problem}\n{self.where()}".rstrip()))
                return
            self.mailbox.put(Exit(result))

    def _kill(self) -> None:
        """Kills the command and every process that it started, once: their group's number may be used again."""
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


def is_required(parameter: inspect.Parameter) -> bool:
    is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    return parameter.default is parameter.empty and not is_variadic


def _last_lines(file: IO[bytes], size: int) -> list[str]:
    start = max(0, os.fstat(file.fileno()).st_size - size)
    return os.pread(file.fileno(), size, start).decode(errors="replace").rstrip().split("\n")
