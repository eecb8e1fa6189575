"""One row's environment and tools: it opens an episode, and answers each turn."""

import copy
import inspect
import time
import traceback
import warnings
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeAlias

from textenv.config.keys import redact
from textenv.core.user_code import USER_ERRORS, Timeout, user_lines
from textenv.data import Prompt
from textenv.data.messages import Content
from textenv.data.records import is_empty
from textenv.errors import EnvironmentFailure, TrainingWarning, require, require_choice
from textenv.turns.calls import Job, Runner, Value, move, result_of
from textenv.turns.returned import (
    Reply,
    WrongReturn,
    encodable,
    joined,
    read_added_content,
    read_opening,
    read_result,
    read_reward,
    read_step,
)
from textenv.turns.tools import Tool, ToolSession, by_name, public_methods
from textenv.turns.turn_format import Turn

Factory: TypeAlias = Callable[[], Any]

# Training's seeds lie below this, the test split's from here to twice this, and validation's above that.
SEEDS = 2**30
CLOSE_TIMEOUT = 10.0
# How long a call that is under way may go on before its environment is closed all the same.
CLOSE_GRACE = 1.0
# Plain calls that take less of a rollout than this are not worth a warning.
SLOW_SECONDS = 1.0


@dataclass
class PlainCallTime:
    """The seconds that all rows' plain calls have taken on the calling thread."""

    seconds: float = 0.0
    rows: int = 0
    has_warned: bool = False

    def add(self, seconds: float) -> None:
        self.seconds += seconds

    def now(self) -> tuple[float, float]:
        return self.seconds, time.monotonic()

    def warn_if_most(self, start: tuple[float, float], end: tuple[float, float]) -> None:
        spent, whole = end[0] - start[0], end[1] - start[1]
        if self.rows > 1 and spent > max(SLOW_SECONDS, whole / 2) and not self.has_warned:
            self.has_warned = True
            warnings.warn(
                f"Plain tools and environment methods, which run one at a time, took {spent / whole:.0%} of a "
                'rollout. If they wait for something, make them async or, if that is safe, set workers="threads".',
                TrainingWarning,
                stacklevel=2,
            )


@dataclass(frozen=True)
class EnvironmentSpec:
    """What a model plays against. `factories` make TRL's environments, by name; a single one has none."""

    environment: Factory | None
    factories: Mapping[str | None, Factory]
    tools: Mapping[str, Tool]
    environment_timeout: float | None
    tool_timeout: float | None
    uses_threads: bool = False
    reads_images: bool = False
    plain_time: PlainCallTime = field(default_factory=PlainCallTime)


class Session:
    """Its methods return futures. Wait for each with `result_of`, which may have plain calls left to run."""

    def __init__(self, spec: EnvironmentSpec) -> None:
        self.spec = spec
        self.tools = spec.tools
        self._runner = Runner(spec.uses_threads, spec.plain_time.add)
        self._job: Job[Any] | None = None
        self._instances: dict[str | None, Any] = {}
        self._tool_sessions: dict[object, ToolSession] = {}
        self._factory_tools: dict[str | None, dict[str, Tool]] = {}
        self._key: str | None = None
        self._where = ""
        self._seed = 0
        self._is_closed = False
        self._started = self._answered = spec.plain_time.now()
        spec.plain_time.rows += 1

    @property
    def instance(self) -> Any:
        """The environment of the present episode, if there is one."""
        return self._instances.get(self._key)

    def open(self, row: Prompt, seed: int) -> Future[Prompt]:
        """Begins an episode, and gives its first messages."""
        return self._start(self._open(row, seed))

    def answer(self, turn: Turn, number: int) -> Future[Reply]:
        return self._start(self._answer(turn, number))

    def final_reward(self) -> Future[float | None]:
        """Gives what one of TRL's environments pays for the whole episode."""
        return self._start(self._final_reward())

    def close(self) -> None:
        close_sessions([self])

    def _start(self, coroutine: Coroutine[bool, None, Value]) -> Job[Value]:
        self._job = Job(coroutine)
        return self._job

    async def _close(self) -> None:
        self._is_closed = True
        if self._job and not self._job.paused.is_set():
            await move(to_caller=False)
            # A call that is making an instance gets longer, so that the instance is closed too.
            is_making = not (self._instances or self._tool_sessions)
            if not self._job.paused.wait(CLOSE_TIMEOUT if is_making else CLOSE_GRACE):
                self._runner.abandon_thread()
        await self._end_episode(closes_instances=True)
        self._runner.close()

    async def _end_episode(self, closes_instances: bool) -> None:
        held: list[dict[Any, Any]] = [self._tool_sessions, self._instances if closes_instances else {}]
        for opened in held:
            while opened:
                _, each = opened.popitem()
                if callable(getattr(each, "close", None)):
                    await _close(self._runner, each.close, type(each).__name__)
        self.spec.plain_time.warn_if_most(self._started, self._answered)

    async def _open(self, row: Prompt, seed: int) -> Prompt:
        # A call that could not be stopped may yet change the state of an instance.
        await self._end_episode(closes_instances=self._runner.has_stray_call)
        self._runner.has_stray_call = False
        self._started = self._answered = self.spec.plain_time.now()
        self._seed = seed
        episode = f"the prompt at {row.origin}" if row.content or row.fields else "an episode"
        self._where = f"before turn 1 of {episode}"
        # A copy, so that an environment which changes it does not change later episodes.
        data = copy.deepcopy({**row.fields, "prompt": row.content} if row.content else row.fields)
        if self.spec.environment is not None:
            await self._make(self.spec.environment, "reset", "step")
            messages = await self._call(self.instance.reset, read_opening, seed=seed, options=data or None)
            row = replace(row, text=None, messages=messages) if messages else row
        elif self.spec.factories:
            row = await self._open_factory(row, data, seed)
        if is_empty(row.content):
            raise self._failure("The environment gave no first message, and no prompt has one")
        return row

    async def _open_factory(self, row: Prompt, data: dict[str, Any], seed: int) -> Prompt:
        self._key = None if None in self.spec.factories else str(data.pop("environment", None))
        if self._key is not None:
            require_choice("environment", self._key, list(map(str, self.spec.factories)))
        if self._key not in self._instances:
            await self._make(self.spec.factories[self._key], "reset")
            tools: list[Any] = [*self.spec.tools.values(), *public_methods(self.instance)]
            self._factory_tools[self._key] = by_name(tools)
        self.tools = self._factory_tools[self._key]
        parameters = inspect.signature(self.instance.reset).parameters
        if all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
            data = {name: value for name, value in data.items() if name in parameters}
        if "seed" in parameters:
            data.setdefault("seed", seed)
        added = await self._call(self.instance.reset, read_added_content, **data)
        if not added:
            return row
        *earlier, last = row.messages or [{"role": "user", "content": row.text or ""}]
        last = last | {"content": joined(last.get("content") or "", added)}
        return replace(row, text=None, messages=[*earlier, last])

    async def _make(self, factory: Factory, *methods: str) -> None:
        if self._key not in self._instances:
            self._instances[self._key] = await self._call(factory, lambda instance: instance)
        for name in methods:
            require(
                callable(getattr(self.instance, name, None)),
                f"The environment {type(self.instance).__name__} has no method {name!r}. `environment=` takes "
                "classes with reset and step, and `environment_factory=` takes TRL's, whose methods are tools.",
            )

    async def _answer(self, turn: Turn, number: int) -> Reply:
        self._where = f"at turn {number}"
        if turn.malformed:
            reply = Reply([turn.error_message()], failed_calls=1)
        elif turn.calls:
            texts, failed = zip(*[await self._use_tool(call["function"]) for call in turn.calls], strict=True)
            reply = Reply(turn.result_messages(texts), failed_calls=sum(failed))
        elif self.spec.environment is None:
            reply = Reply([], terminated=True)
        else:
            self._where += f", on the text {turn.text!r:.200}"
            reply = await self._call(self.instance.step, read_step, turn.text)
        self._answered = self.spec.plain_time.now()
        return reply

    async def _use_tool(self, call: Mapping[str, Any]) -> tuple[Content, bool]:
        """Returns the content for the model, and whether the call failed."""
        if (tool := self.tools.get(call["name"])) is None:
            known = ", ".join(self.tools)
            return f"Error: there is no tool {call['name']!r:.80}. The tools are: {known}.", True
        arguments = copy.deepcopy(call["arguments"])
        session = await self._ready_session(tool)
        function = partial(tool.function, **arguments)
        if session:
            function = partial(session.call, tool.name, arguments)
        try:
            result = await self._run(function, self.spec.tool_timeout, tool.name)
            return read_result(result, self.spec.reads_images), False
        except Timeout:
            await self._ready_session(tool)  # A server that has frozen is not the model's fault.
            return f"Error: no answer within {self.spec.tool_timeout:g} s.", True
        except EnvironmentFailure as failure:
            raise self._failure(f"The tool {tool.name} failed: {failure}") from None
        except USER_ERRORS as error:
            return encodable(redact(f"Error: {type(error).__name__}: {error}")), True

    async def _ready_session(self, tool: Tool) -> ToolSession | None:
        if tool.session is None:
            return None
        if tool.session not in self._tool_sessions:
            self._tool_sessions[tool.session] = tool.session()
        session = self._tool_sessions[tool.session]
        await self._call(session.ready, bool)
        return session

    async def _final_reward(self) -> float | None:
        if not (self.spec.factories and hasattr(self.instance, "get_reward")):
            return None
        self._where = "at the end of an episode"
        return await self._call(self.instance.get_reward, read_reward)

    async def _run(self, function: Callable[[], Any], timeout: float | None, name: str) -> Any:
        require(not self._is_closed, "The env was closed.")
        return await self._runner.call(function, timeout, name)

    async def _call(
        self, method: Callable[..., Any], read: Callable[[Any], Value], /, *args: Any, **kwargs: Any
    ) -> Value:
        """Calls one of the environment's methods, and returns what `read` makes of the result."""
        name = getattr(method, "__name__", "the factory")
        limit = self.spec.environment_timeout
        try:
            return read(await self._run(partial(method, *args, **kwargs), limit, name))
        except WrongReturn as wrong:
            code = getattr(inspect.unwrap(method), "__code__", None)
            lines = [f'  File "{code.co_filename}", line {code.co_firstlineno}, in {name}'] if code else []
            raise self._failure(f"{_owner(method)} returned from {name} {wrong}", lines) from None
        except Timeout as timeout:
            problem = f"no answer within {limit:g} s, which is environment_timeout"
            lines = list(timeout.args) or user_lines(traceback.walk_tb(timeout.__traceback__))
            raise self._failure(f"{_owner(method)} hung in {name}: {problem}", lines) from None
        except EnvironmentFailure as failure:
            raise self._failure(str(failure)) from None
        except USER_ERRORS as error:
            problem = f"{_owner(method)} raised in {name} {type(error).__name__}: {error}"
            raise self._failure(problem, user_lines(traceback.walk_tb(error.__traceback__))) from error

    def _failure(self, problem: str, lines: Sequence[str] = ()) -> EnvironmentFailure:
        where = f"This was {self._where}, with seed {self._seed}."
        return EnvironmentFailure(redact("\n".join([problem, *lines, where])))


def close_sessions(sessions: Sequence[Session]) -> None:
    """Closes them all. Async environments close side by side."""
    for closing in [Job(session._close()) for session in sessions]:
        result_of(closing)


def close_quietly(close: Callable[[], Any], name: str) -> None:
    """Calls a plain or async `close`. A failure only warns, so that an earlier error is the one shown."""
    result_of(Job(_close(Runner(), close, name)))


async def _close(runner: Runner, close: Callable[[], Any], name: str) -> None:
    try:
        await runner.call(close, CLOSE_TIMEOUT, f"{name}.close")
    except (Timeout, *USER_ERRORS) as error:
        warnings.warn(redact(f"{name} could not be closed: {type(error).__name__}: {error}"), stacklevel=2)


def _owner(method: object) -> str:
    """Names a method's class, or a factory. The `repr` of a factory may hold a key."""
    owner = getattr(method, "__self__", getattr(method, "func", method))
    return f"The environment {getattr(owner, '__name__', type(owner).__name__)}"
