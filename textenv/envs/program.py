"""Episodes that an agent program plays. Each request is the next context, and the sampled turn is its reply."""

import contextlib
import inspect
import itertools
import json
import re
import shutil
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from textenv.core import user_code
from textenv.core.episode import EpisodeInfo
from textenv.core.stop_rules import FinishReason, Sample
from textenv.core.transcript import Ids, shared_length
from textenv.data import Prompt
from textenv.data.images import images_of
from textenv.data.messages import Messages, content_text
from textenv.envs.completion import host_for
from textenv.envs.conversation import MOST_CHARACTERS_PER_TOKEN, TurnEpisode, TurnsHost
from textenv.envs.turns_task import ENVIRONMENT_TERM, TurnsTask
from textenv.errors import EnvironmentFailure, InputError, require
from textenv.turns.programs.openai_api import Answer, ApiError
from textenv.turns.programs.running import GIVEN, Exit, Program, ProgramRun, is_required
from textenv.turns.programs.server import Call, Server
from textenv.turns.returned import WrongReturn, encodable, read_reward
from textenv.turns.turn_format import with_ids

# A program that goes on after this many refusals in a row is ended.
MAX_REFUSALS = 100
_NOT_FOR_PROGRAMS = ("environment", "environment_factory", "tools", "tool_timeout", "workers")
_LIMITS: dict[str | None, FinishReason] = {
    "context_length_exceeded": "max_total_tokens",
    "request_too_large": "max_total_tokens",
    "max_turns_exceeded": "max_turns",
}
# How openai, openai-agents and pydantic-ai complain of a reply that ran into its token limit.
_CUT_REPLY = re.compile(
    r"LengthFinishReasonError|response\.incomplete|finish_reason='length'|Model token limit"
)


class ProgramTask(TurnsTask):
    """Train your own agent program, which talks to the model through OpenAI's API.

    :param program: a plain or async function, which gets what it names of `base_url`, `api_key`, `seed`, `prompt`
        and the row's columns. Or a command, as a list, which gets OPENAI_BASE_URL, OPENAI_API_KEY and the row as
        JSON on standard input, and whose last line is its result. The result is a reward, a dict of terms that are
        added up, or text for the scorers. Where there are scorers, a command's result is always text.
    :param prompts: the rows, one for an episode. Without them, the program draws from `seed`.
    :param max_new_tokens: the token budget of a reply. A request may ask for fewer.
    :param max_turns: the most requests that are answered in an episode
    :param environment_timeout: seconds that the program may take until its next request; None waits for ever
    :param on_error: when a program fails, "stop" the run, or "skip" that episode and count it
    """

    fixed_options = (*TurnsTask.fixed_options, *_NOT_FOR_PROGRAMS)
    has_environment = True
    has_tools = True

    def __init__(self, *, program: Program | None = None, **options: Any) -> None:
        is_command = isinstance(program, list | tuple) and all(isinstance(word, str) for word in program)
        if not program or not (is_command or callable(program)):
            raise InputError('`program` is a function, or a command as a list, such as ["node", "agent.js"].')
        self.program = program
        super().__init__(**options)
        if not callable(program):
            require(shutil.which(program[0]), f"The program's command {program[0]!r} was not found.")
            return
        given = list(dict.fromkeys([*GIVEN, *(column for row in self.prompts for column in row.fields)]))
        for parameter in filter(is_required, inspect.signature(program).parameters.values()):
            require(
                parameter.name in given,
                f"The program takes {parameter.name!r}, but can be given only: {', '.join(given)}.",
            )


class ProgramEpisode(TurnEpisode):
    """`messages` hold each message once, in the order in which they first appeared."""

    task: ProgramTask

    def __init__(self, task: ProgramTask, prompt: Prompt, seed: int, server: Server) -> None:
        super().__init__(task, prompt, seed)
        self.run = ProgramRun(task.program, server, prompt, seed)
        # The messages of each answered request with its reply, and the ids that each reply ended, by their text.
        self._histories: list[Any] = []
        self._played: dict[str, Ids] = {}
        self._own: Messages = []
        self._result_text: str | None = None
        self._terms: dict[str, float] = {}

    def start(self) -> EpisodeInfo:
        self._listen()
        self.take_reply()
        if self.finish_reason and not self.error:
            self.error = "The program made no request."
            self.finish_reason = "no_request"
        return self._first_info()

    def take_reply(self) -> float:
        """Waits for the next request that can be answered, or for the program's result."""
        limit: FinishReason | None = None
        for refusals in itertools.count():
            event = self._next_event()
            if isinstance(event, Call) and refusals == MAX_REFUSALS:
                event = Exit(error=f"went on after {MAX_REFUSALS} requests in a row were refused")
            if not isinstance(event, Call):
                self._end(event, limit)
                break
            try:
                self._accept(event)
                break
            except ApiError as refusal:
                event.answer.set_result(refusal)
                # Before its first turn, the model is not to blame.
                limit = _LIMITS.get(refusal.code) if self._own else None
                self._listen()
        return 0.0

    def close(self) -> None:
        self.run.close()

    abandon = close

    def own_terms(self) -> dict[str, float]:
        return self._terms or ({} if self._result_text is not None else super().own_terms())

    def sample(self) -> Sample:
        """Scorers get the text that the program returned, or else the model's own messages."""
        if self._result_text is None:
            return self._sample_of(self._own, self._written)
        return self._sample_of([{"role": "assistant", "content": self._result_text}], self._result_text)

    def _listen(self) -> None:
        self.reply = self.run.mailbox.get(self.task.spec.environment_timeout)

    def _next_event(self) -> Call | Exit:
        try:
            return self._await_reply()
        except TimeoutError:
            hang = f"hung: no request or result within environment_timeout={self.task.spec.environment_timeout:g} s"
            return Exit(error=f"{hang}\n{self.run.where()}".rstrip())

    def _accept(self, call: Call) -> None:
        """Makes a request the next context, or raises the `ApiError` that refuses it."""
        task, request = self.task, call.request
        if request is None:
            raise ApiError("The request is too large.", 413, code="request_too_large")
        if self.counts["turns"] >= task.max_turns:
            raise ApiError(f"This episode has had max_turns={task.max_turns}.", code="max_turns_exceeded")
        variables = {name: value for name, value in request.template_variables.items() if value is not None}
        fields = {"chat_template_kwargs": (self.prompt.fields.get("chat_template_kwargs") or {}) | variables}
        try:
            prompt = Prompt(None, task.turn_format.in_own_terms(request.chat), fields, "the request")
            self._asked = task.turn_format.opening(prompt, request.schemas)
            context = self._encode(task.prompt_format.render(self._asked))
        except InputError as error:
            raise ApiError(str(error), param="messages") from None
        if not 0 < len(context) < task.max_total_tokens:
            message = f"This model's maximum context length is {task.max_total_tokens} tokens."
            raise ApiError(message, param="messages", code="context_length_exceeded")
        self._answer = call.answer
        self._stops = request.stops
        self.context, self.turn = context, []
        budget = min(filter(None, [request.token_limit, task.rules.max_new_tokens]))
        self._rules = replace(
            task.rules, stop_strings=task.rules.stop_strings + request.stops, max_new_tokens=budget
        )
        messages = self._asked.messages or []
        history: Any = list(map(_meaning, messages))
        if self._histories:
            self.messages += messages[max(shared_length(history, earlier) for earlier in self._histories) :]
        else:
            self.prompt = replace(self.prompt, text=None, messages=messages)
        self._histories.append(history)

    def _encode(self, rendered: str) -> Ids:
        """Keeps the sampled ids of the longest earlier context that `rendered` extends."""
        if len(rendered) > self.task.max_total_tokens * MOST_CHARACTERS_PER_TOKEN:
            return ()
        text = max(filter(rendered.startswith, self._played), key=len, default="")
        template = self.task.prompt_format.template
        earlier = self._played.get(text, (*self.context, *self.turn))
        ids = template.encode_after(earlier, rendered) if earlier else template.encode(rendered)
        return template.with_images(ids, self._asked.messages or [])

    def _end_turn(self, ending: FinishReason) -> None:
        earlier = self.counts["tool_calls"]
        turn = self.task.turn_format.read(tuple(self.turn), self.context, self._asked, earlier, self._stops)
        message = turn.message | ({"tool_calls": with_ids(turn.calls, earlier)} if turn.calls else {})
        self._count(replace(turn, message=message), ending)
        self.counts["failed_tool_calls"] += bool(turn.malformed)
        self._own.append(message)
        self._histories[-1].append(_meaning(message))
        ids = (*self.context, *self.turn)
        self._played[self.task.prompt_format.template.decode(ids)] = ids
        is_cut = ending in ("length", "max_total_tokens")
        self._answer.set_result(Answer(message, is_cut, len(self._own), len(self.context), len(self.turn)))
        self._listen()

    def _end(self, event: Exit, limit: FinishReason | None) -> None:
        """Takes the program's result. A failure that follows from a token or turn limit is the model's doing."""
        self.close()
        problem = event.error or self._read_result(event.result)
        if problem and self._own and self._turn_ending != "stop_token" and _CUT_REPLY.search(problem):
            limit = limit or self._turn_ending
        self.finish_reason = limit or "terminated"
        if problem and limit:
            self.due = 0.0
        elif problem:
            where = f"This was after turn {len(self._own)} of {self.prompt.origin}, with seed {self.seed}."
            self.fail(EnvironmentFailure(self.run.without_keys(encodable(f"The program {problem}\n{where}"))))

    def _read_result(self, result: object) -> str:
        """Keeps the reward or the text, and returns what is wrong with it, if anything is."""
        scorers = self.task.scorers.weights
        if not callable(self.task.program):
            with contextlib.suppress(ValueError, RecursionError):
                value = json.loads(str(result))
                # The line may be the model's answer, with which it must not set its own reward.
                result = value if isinstance(value, str) or not scorers else result
        if isinstance(result, str) and scorers:
            self._result_text = self.run.without_keys(encodable(result))
            return ""
        terms = result if isinstance(result, Mapping) and result else {ENVIRONMENT_TERM: result}
        if taken := scorers.keys() & terms.keys():
            return f"returned the term {min(taken)!r}, which is the name of a scorer"
        try:
            self._terms = {str(name): read_reward(value) for name, value in terms.items()}
        except WrongReturn:
            return f"returned {result!r:.200}, and not a finite number, a dict of them, or text for a scorer"
        self.due = sum(self._terms.values())
        return ""


class ProgramHost(TurnsHost):
    """Holds the server, and each row's running program."""

    task: ProgramTask

    def __init__(self, task: ProgramTask) -> None:
        super().__init__(task)
        self._server = Server()

    def _episode(self, prompt: Prompt, seed: int, earlier: Any) -> ProgramEpisode:
        return ProgramEpisode(self.task, prompt, seed, self._server)

    def close(self) -> None:
        for episode in self._episodes.values():
            episode.close()
        deadline = time.monotonic() + user_code.CLEANUP_SECONDS
        for episode in self._episodes.values():
            episode.run.has_ended.wait(deadline - time.monotonic())
        self._server.close()


host_for.register(ProgramTask, ProgramHost)


def _meaning(message: Mapping[str, Any]) -> object:
    """Leaves out what clients drop or rewrite when they send a reply back."""
    calls = [(call["id"], call["function"]) for call in message.get("tool_calls", ())]
    return message["role"], content_text(message["content"]).strip(), calls, images_of([message])
