"""One row's environment and tools: it opens an episode, and answers each turn."""

import copy
import inspect
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

from textenv.core.user_code import user_lines
from textenv.data import Prompt
from textenv.data.messages import content_text
from textenv.errors import EnvironmentFailure, require, require_choice
from textenv.turns.returned import (
    Reply,
    WrongReturn,
    encodable,
    read_added_text,
    read_opening,
    read_reward,
    read_step,
)
from textenv.turns.tools import Tool, by_name, public_methods, result_text
from textenv.turns.turn_format import Turn
from textenv.turns.worker import Hang, Worker, awaited

Factory: TypeAlias = Callable[[], Any]

CLOSE_TIMEOUT = 10.0
# How long a call that is under way may go on before its environment is closed all the same.
CLOSE_GRACE = 1.0


@dataclass(frozen=True)
class World:
    """What a model plays against. `factories` make TRL's environments, by name; a single one has none."""

    environment: Factory | None
    factories: Mapping[str | None, Factory]
    tools: Mapping[str, Tool]
    environment_timeout: float | None
    tool_timeout: float | None


class Session:
    """Each method returns at once, and its work is done in order, in a thread of this row's.

    The user's plain code runs in a second thread, always the same one, so that it can be given up on.
    """

    def __init__(self, world: World) -> None:
        self.world = world
        self.tools = world.tools
        self._jobs = Worker()
        self._user = Worker()
        self._instances: dict[str | None, Any] = {}
        self._factory_tools: dict[str | None, dict[str, Tool]] = {}
        self._key: str | None = None
        self._where = ""
        self._seed = 0
        self._is_closed = False
        self._has_stray_call = False

    @property
    def instance(self) -> Any:
        """The environment of the present episode, if there is one."""
        return self._instances.get(self._key)

    def open(self, row: Prompt, seed: int) -> Future[Prompt]:
        """The conversation with which an episode begins."""
        return self._jobs.submit(partial(self._open, row, seed))

    def answer(self, turn: Turn, number: int) -> Future[Reply]:
        return self._jobs.submit(partial(self._answer, turn, number))

    def final_reward(self) -> Future[float | None]:
        """What one of TRL's environments pays for the whole episode."""
        return self._jobs.submit(self._final_reward)

    def close(self) -> None:
        close_sessions([self])

    def start_closing(self) -> Future[None]:
        """Behind the call that is under way, which may be making an instance."""

        def close() -> None:
            self._close_instances(self._user)
            self._user.stop()

        self._is_closed = True
        closing = self._jobs.submit(close)
        self._jobs.stop()
        return closing

    def hurry(self, closing: Future[None]) -> Future[None]:
        """If a call still holds up `closing`, another thread closes the instances. That may end the call."""
        if closing.running() or not self._instances:
            return closing
        other = Worker()
        closing = other.submit(self._close_instances)
        other.stop()
        return closing

    def _close_instances(self, worker: Worker | None = None) -> None:
        for key in list(self._instances):
            instance: Any = self._instances.pop(key, None)
            if callable(getattr(instance, "close", None)):
                close_quietly(instance.close, type(instance).__name__, worker)

    def _open(self, row: Prompt, seed: int) -> Prompt:
        if self._has_stray_call:  # It could yet change the state of an instance.
            self._has_stray_call = False
            self._close_instances(self._user)
        self._seed = seed
        episode = f"the prompt at {row.origin}" if row.content or row.fields else "an episode"
        self._where = f"before turn 1 of {episode}"
        # A copy, so that an environment which changes it does not change later episodes.
        data = copy.deepcopy({**row.fields, "prompt": row.content} if row.content else row.fields)
        if self.world.environment is not None:
            instance = self._made(self.world.environment, "reset", "step")
            messages = self._call(instance.reset, read_opening, seed=seed, options=data or None)
            row = replace(row, text=None, messages=messages) if messages else row
        elif self.world.factories:
            row = self._open_factory(row, data, seed)
        if not row.content:
            raise self._failure("gave no first message, and no prompt has one")
        return row

    def _open_factory(self, row: Prompt, data: dict[str, Any], seed: int) -> Prompt:
        self._key = None if None in self.world.factories else str(data.pop("environment", None))
        if self._key is not None:
            require_choice("environment", self._key, list(map(str, self.world.factories)))
        is_new = self._key not in self._instances
        instance = self._made(self.world.factories[self._key], "reset")
        if is_new:
            self._factory_tools[self._key] = by_name([*self.world.tools.values(), *public_methods(instance)])
        self.tools = self._factory_tools[self._key]
        parameters = inspect.signature(instance.reset).parameters
        if all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
            data = {name: value for name, value in data.items() if name in parameters}
        if "seed" in parameters:
            data.setdefault("seed", seed)
        added = self._call(instance.reset, read_added_text, **data)
        if not added:
            return row
        *earlier, last = row.messages or [{"role": "user", "content": row.text or ""}]
        last = last | {"content": content_text(last.get("content")) + added}
        return replace(row, text=None, messages=[*earlier, last])

    def _made(self, factory: Factory, *methods: str) -> Any:
        if self._key not in self._instances:
            self._instances[self._key] = self._call(factory, lambda instance: instance)
        for name in methods:
            require(
                callable(getattr(self.instance, name, None)),
                f"The environment {type(self.instance).__name__} has no method {name!r}. `environment=` takes "
                "classes with reset and step, and `environment_factory=` takes TRL's, whose methods are tools.",
            )
        return self.instance

    def _answer(self, turn: Turn, number: int) -> Reply:
        self._where = f"at turn {number}"
        if turn.malformed:
            return Reply([turn.error_message()], failed_calls=1)
        if turn.calls:
            texts, failed = zip(*(self._use_tool(call["function"]) for call in turn.calls), strict=True)
            return Reply(turn.result_messages(texts), failed_calls=sum(failed))
        if self.world.environment is None:
            return Reply([], terminated=True)
        self._where += f", on the text {turn.text!r:.200}"
        return self._call(self.instance.step, read_step, turn.text)

    def _use_tool(self, call: Mapping[str, Any]) -> tuple[str, bool]:
        """The text for the model, and whether the call failed."""
        if (tool := self.tools.get(call["name"])) is None:
            known = ", ".join(self.tools)
            return f"Error: there is no tool {call['name']!r:.80}. The tools are: {known}.", True
        arguments = copy.deepcopy(call["arguments"])
        try:
            result = self._run(partial(tool.function, **arguments), self.world.tool_timeout)
            return encodable(result_text(result)), False
        except Hang as hang:
            return f"Error: {hang}.", True
        except BaseException as error:  # Off the main thread, even SystemExit is only this tool's failure.
            return encodable(f"Error: {type(error).__name__}: {error}"), True

    def _final_reward(self) -> float | None:
        if not (self.world.factories and hasattr(self.instance, "get_reward")):
            return None
        self._where = "at the end of an episode"
        return self._call(self.instance.get_reward, read_reward)

    def _run(self, job: Callable[[], Any], timeout: float | None) -> Any:
        require(not self._is_closed, "The env was closed.")
        try:
            return self._user.call(job, timeout)
        except Hang:
            if self._user.is_busy:  # A thread cannot be killed.
                self._user.stop()
                self._user = Worker()
                self._has_stray_call = True
            raise

    def _call(
        self, method: Callable[..., Any], read: Callable[[Any], Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """What `read` makes of the result of one of the environment's methods."""
        name = getattr(method, "__name__", "the factory")
        try:
            return read(self._run(partial(method, *args, **kwargs), self.world.environment_timeout))
        except Hang as hang:
            problem = f"hung in {name}: {hang}, which is environment_timeout"
            raise self._failure(problem, user_lines(hang.frames)) from None
        except WrongReturn as wrong:
            code = getattr(inspect.unwrap(method), "__code__", None)
            lines = [f'  File "{code.co_filename}", line {code.co_firstlineno}, in {name}'] if code else []
            raise self._failure(f"returned from {name} {wrong}", lines) from None
        except BaseException as error:
            lines = user_lines(traceback.walk_tb(error.__traceback__))
            raise self._failure(f"raised in {name} {type(error).__name__}: {error}", lines) from error

    def _failure(self, problem: str, lines: list[str] | None = None) -> EnvironmentFailure:
        factory = self.world.environment or self.world.factories[self._key]
        maker = getattr(factory, "func", factory) if self.instance is None else type(self.instance)
        name = getattr(maker, "__name__", repr(maker))
        where = f"This was {self._where}, with seed {self._seed}."
        return EnvironmentFailure("\n".join([f"The environment {name} {problem}", *(lines or []), where]))


def close_sessions(sessions: Sequence[Session]) -> None:
    """Side by side, and in a bounded time whatever the environments do."""
    closings = {session: session.start_closing() for session in sessions}
    wait(closings.values(), CLOSE_GRACE)
    hurried = [session.hurry(closing) for session, closing in closings.items()]
    if late := wait(hurried, CLOSE_TIMEOUT).not_done:
        warnings.warn(f"{len(late)} environments were not closed within {CLOSE_TIMEOUT:g} s.", stacklevel=2)


def close_quietly(close: Callable[[], Any], name: str, worker: Worker | None = None) -> None:
    """A failure only warns, so that the others are still closed and an earlier error is the one shown."""
    try:
        if worker is None:
            awaited(close(), CLOSE_TIMEOUT)
        else:
            worker.call(close, CLOSE_TIMEOUT)
    except Exception as error:
        warnings.warn(f"{name} could not be closed: {type(error).__name__}: {error}", stacklevel=2)
