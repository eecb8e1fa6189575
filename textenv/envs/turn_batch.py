"""A batch of conversations. What an environment or a tool says is part of a transition, and never a step."""

import copy
import math
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from gymnasium import spaces

from textenv.core.stop_rules import FinishReason, Sample
from textenv.core.transcript import Ids, Transcript
from textenv.data import Prompt, load_prompts
from textenv.data.environment_rows import load_rows
from textenv.data.messages import Messages, content_text
from textenv.envs.batch import Ending, EpisodeBatch
from textenv.envs.info import EpisodeInfo, Observation
from textenv.envs.task import Task
from textenv.envs.turns_task import ENVIRONMENT_TERM, TurnsTask
from textenv.errors import EnvironmentFailure, TrainingWarning
from textenv.scorers.text import as_text
from textenv.turns.returned import Reply
from textenv.turns.session import Session, World, close_quietly
from textenv.turns.turn_format import Turn
from textenv.turns.worker import result_of

# Training draws its seeds below this, and the test split from here to twice this.
SEEDS = 2**30
# No token is this long, so a longer reply is refused without being tokenised.
MOST_CHARACTERS_PER_TOKEN = 256


@dataclass(frozen=True, slots=True)
class SeededPrompt(Prompt):
    """Given to `reset`, it fixes the episode's seed too, so that two models can play the same episodes."""

    seed: int = 0


@dataclass
class Conversation:
    """One row's episode. `history` is what the template needs to write the next reply."""

    opening: Prompt
    history: Prompt
    seed: int
    messages: Messages = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    tool_calls: int = 0
    failed_tool_calls: int = 0
    capped_turns: int = 0
    error: str = ""
    # Once it is over: why, and the ids that follow its last token.
    finish_reason: FinishReason | None = None
    last_reply: Ids = ()


class TurnBatch(EpisodeBatch):
    """Each row holds the transcript, then padding."""

    task: TurnsTask

    def __init__(self, task: TurnsTask, rows: int) -> None:
        super().__init__(task, rows, task.max_prompt_tokens)
        self.observation_space["is_action"] = spaces.Box(0, 1, self._ids.shape[1:], np.int64)
        self._is_action = np.zeros_like(self._ids)
        self._conversations: dict[int, Conversation] = {}
        self._pending: dict[int, tuple[Turn, Future[Reply]]] = {}
        # Made on first use, so that a new env holds no thread and can go to another process.
        self._sessions: dict[int, Session] = {}
        self._at_exit: weakref.finalize[Any, Any] | None = None

    def start(
        self, rows: Sequence[int], random: np.random.Generator, options: Mapping[str, Any]
    ) -> list[EpisodeInfo]:
        prompts, seeds = self._rows_and_seeds(len(rows), random, options)
        with self._closing_on_error():
            dealt = zip(rows, prompts, seeds, strict=True)
            opened = [self._session(row).open(prompt, seed) for row, prompt, seed in dealt]
            for row, prompt, seed, opening in zip(rows, prompts, seeds, opened, strict=True):
                self._begin(row, prompt, seed, opening)
        return [
            {"prompt": copy.deepcopy(self._conversations[row].opening.content), "seed": seed}
            for row, seed in zip(rows, seeds, strict=True)
        ]

    def act(self, row: int, token: int) -> bool:
        transcript = self._transcripts[row]
        conversation = self._conversations[row]
        ids = (*transcript.turn, token)
        reason = self.task.rules.new_finish_reason(ids)
        if reason is None and len(transcript.ids) + 1 >= self.task.max_total_tokens:
            reason = "max_total_tokens"
        if conversation.error:
            reason = conversation.finish_reason = "environment_error"
        if reason is None:
            self._append(row, token)
            return True
        self._held[row] = token, reason
        if not conversation.error:
            before = transcript.ids[: len(transcript.ids) + 1 - len(ids)]
            turn = self.task.turn_format.read(ids, before, conversation.opening, conversation.tool_calls)
            self._pending[row] = turn, self._session(row).answer(turn, len(conversation.rewards) + 1)
        return False

    @property
    def waiting(self) -> list[int]:
        return list(self._pending)

    def take_replies(self) -> dict[int, float]:
        rewards = {}
        with self._closing_on_error():
            for row in sorted(self._pending):
                conversation = self._conversations[row]
                ids = self._take_reply(row, *self._pending.pop(row))
                if conversation.finish_reason:
                    conversation.last_reply = ids
                else:
                    self._append(row, self._held.pop(row)[0], ids)
                    rewards[row] = conversation.rewards[-1]
        return rewards

    def finish(self) -> dict[int, Ending]:
        rows = sorted(self._held)
        for row in rows:
            self._append(row, self._held.pop(row)[0], self._conversations[row].last_reply)
        with self._closing_on_error():
            paid = self._final_rewards([row for row in rows if not self._conversations[row].error])
            samples = {row: self._sample(row) for row in rows}
            scored = [row for row in rows if not self._conversations[row].error]
            given = [self._with_environment(row, samples[row]) for row in scored]
            is_paid = [self.task.world.environment is not None or paid.get(row) is not None for row in scored]
            found = self.task.scorers(given, is_paid) if scored else []
        terms = dict(zip(scored, found, strict=True))
        return {row: self._ending(row, samples[row], terms.get(row), paid.get(row)) for row in rows}

    def observe(self, row: int | slice = slice(None)) -> Observation:
        return super().observe(row) | {"is_action": self._is_action[row].copy()}

    def render(self, row: int) -> str:
        if (conversation := self._conversations.get(row)) is None:
            return ""
        messages = [*(conversation.opening.messages or []), *conversation.messages]
        if (
            row not in self._pending
            and not conversation.finish_reason
            and (ids := self._transcripts[row].turn)
        ):
            messages.append({"role": "assistant", "content": self.task.rules.text(ids)})
        return "\n".join(f"{message['role']}: {as_text([message])}" for message in messages)

    def close(self) -> None:
        """A later `reset` makes new environments."""
        if self._at_exit is not None:
            self._at_exit.detach()
        self._at_exit = None
        self._pending.clear()
        _close(self._sessions, self.task.world)

    def _rows_and_seeds(
        self, count: int, random: np.random.Generator, options: Mapping[str, Any]
    ) -> tuple[list[Prompt], list[int]]:
        if "prompt" in options:
            prompts = self._given(options, count)
            drawn = random.integers(SEEDS, size=count).tolist()
        else:
            dealt = self._deal(count, random, options)
            prompts = [self.task.prompts[index] for index, _ in dealt]
            drawn = [seed % SEEDS for _, seed in dealt]
        offset = SEEDS if self.task.is_held_out else 0
        return prompts, [
            getattr(prompt, "seed", seed + offset) for prompt, seed in zip(prompts, drawn, strict=True)
        ]

    def _load(self, given: Sequence[Any]) -> list[Prompt]:
        if all(isinstance(each, Prompt) for each in given):
            return list(given)
        return (load_rows if self.task.has_environment else load_prompts)(list(given))

    def _begin(self, row: int, prompt: Prompt, seed: int, opened: Future[Prompt]) -> None:
        error = ""
        try:
            prompt = result_of(opened)
        except EnvironmentFailure as failure:
            error = self._skip(row, failure)
            # The row still needs an observation. Its first action ends it.
            prompt = replace(prompt, text=None, messages=[{"role": "user", "content": "?"}])
        schemas = [tool.schema for tool in self._session(row).tools.values()]
        opening = self.task.turn_format.opening(prompt, schemas)
        [ids] = self.task.encode([opening])
        self._conversations[row] = Conversation(opening, opening, seed, error=error)
        self._held.pop(row, None)
        self._pending.pop(row, None)
        self._transcripts[row] = Transcript(ids)
        self._ids[row] = self._pad_id
        self._ids[row, : len(ids)] = ids
        self._mask[row] = np.arange(self._mask.shape[1]) < len(ids)
        self._is_action[row] = 0

    def _append(self, row: int, token: int, reply: Ids = ()) -> None:
        start = len(self._transcripts[row].ids)
        end = start + 1 + len(reply)
        self._ids[row, start:end] = token, *reply
        self._mask[row, start:end] = 1
        self._is_action[row, start] = 1
        self._transcripts[row] = self._transcripts[row].with_action(token).with_reply(reply)

    def _take_reply(self, row: int, turn: Turn, answered: Future[Reply]) -> Ids:
        """Records a turn and its reply, and returns the ids that the model is to read."""
        conversation = self._conversations[row]
        token, turn_ending = self._held[row]
        conversation.messages.append(turn.message)
        conversation.tool_calls += len(turn.calls) + bool(turn.malformed)
        conversation.capped_turns += turn_ending in ("length", "max_total_tokens")
        try:
            reply = result_of(answered)
        except EnvironmentFailure as failure:
            conversation.error = self._skip(row, failure)
            conversation.finish_reason = "environment_error"
            return ()
        conversation.messages += reply.messages
        conversation.rewards.append(reply.reward)
        conversation.failed_tool_calls += reply.failed_calls
        room = self.task.max_total_tokens - len(self._transcripts[row].ids) - 1
        if reply.terminated:
            conversation.finish_reason = turn_ending if self.task.world.environment is None else "terminated"
        elif len(conversation.rewards) >= self.task.max_turns and not reply.truncated:
            conversation.finish_reason = "max_turns"
        elif room == 0:
            conversation.finish_reason = "max_total_tokens"
        elif (ids := self._reply_ids(conversation, turn, token, reply.messages, room)) is None:
            conversation.finish_reason = "reply_too_long"
        else:
            conversation.finish_reason = "truncated" if reply.truncated else None
            return ids
        return ()

    def _reply_ids(
        self, conversation: Conversation, turn: Turn, token: int, reply: Messages, room: int
    ) -> Ids | None:
        """None if they would leave no room for another action."""
        if sum(len(content_text(each.get("content"))) for each in reply) > room * MOST_CHARACTERS_PER_TOKEN:
            return None
        conversation.history, ids = self.task.turn_format.extend(conversation.history, turn, token, reply)
        return ids if len(ids) < room else None

    def _final_rewards(self, rows: Sequence[int]) -> dict[int, float | None]:
        asked = {row: self._session(row).final_reward() for row in rows if self.task.world.factories}
        rewards = {}
        for row, future in asked.items():
            try:
                rewards[row] = result_of(future)
            except EnvironmentFailure as failure:
                self._conversations[row].error = self._skip(row, failure)
                self._conversations[row].finish_reason = "environment_error"
        return rewards

    def _sample(self, row: int) -> Sample:
        conversation = self._conversations[row]
        own = [index for index, message in enumerate(conversation.messages) if message["role"] == "assistant"]
        text = "\n".join(filter(None, (conversation.messages[index]["content"] for index in own)))
        # Without the last reply, which a scorer that reads the last message would take for the answer.
        messages = conversation.messages[: own[-1] + 1] if own else []
        assert conversation.finish_reason is not None
        return Sample(
            conversation.opening,
            text,
            self._transcripts[row].completion,
            conversation.finish_reason,
            messages,
        )

    def _with_environment(self, row: int, sample: Sample) -> Sample:
        """For the scorers alone: an `info` goes to other processes, and an environment cannot."""
        if not self.task.has_environment:
            return sample
        fields = sample.prompt.fields | {"environments": self._session(row).instance}
        return replace(sample, prompt=replace(sample.prompt, fields=fields))

    def _ending(self, row: int, sample: Sample, terms: dict[str, float] | None, paid: float | None) -> Ending:
        conversation = self._conversations[row]
        if terms is None:
            terms = dict.fromkeys(self.task.scorers.weights, math.nan)
        at_end = math.nan if conversation.error else self.task.scorers.total(terms)
        if self.task.has_environment:
            own = math.nan if conversation.error else sum(conversation.rewards) + (paid or 0.0)
            terms = {ENVIRONMENT_TERM: own} | terms
        at_end += paid or 0.0
        info = EpisodeInfo(
            completion=sample.completion,
            finish_reason=sample.finish_reason,
            score=sum(conversation.rewards) + at_end,
            scores=terms,
            sample=sample,
            seed=conversation.seed,
            messages=[*(conversation.opening.messages or []), *conversation.messages],
            turns=sum(message["role"] == "assistant" for message in conversation.messages),
            capped_turns=conversation.capped_turns,
            tool_calls=conversation.tool_calls,
            failed_tool_calls=conversation.failed_tool_calls,
        )
        if conversation.error:
            info["error"] = conversation.error
        if math.isnan(at_end):
            return Ending(0.0, False, info)
        return Ending(conversation.rewards[-1] + at_end, sample.finish_reason != "truncated", info)

    def _session(self, row: int) -> Session:
        if self._at_exit is None:
            self._at_exit = weakref.finalize(self, _close, self._sessions, self.task.world)
        if row not in self._sessions:
            self._sessions[row] = Session(self.task.world)
        return self._sessions[row]

    def _skip(self, row: int, failure: EnvironmentFailure) -> str:
        if self.task.on_error == "stop":
            raise failure
        self._sessions.pop(row).close()  # Its state is unknown, so the row gets a new one.
        # Without the last line, which differs each time, so that a fault is shown once.
        warnings.warn(
            f"An episode is skipped. {str(failure).rpartition(chr(10))[0]}", TrainingWarning, stacklevel=2
        )
        return str(failure)

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise


def _close(sessions: dict[int, Session], world: World) -> None:
    while sessions:
        sessions.popitem()[1].close()
    for close, name in {tool.close: tool.name for tool in world.tools.values() if tool.close}.items():
        close_quietly(close, f"The tool {name}")


def batch_for(task: Task, rows: int) -> EpisodeBatch:
    return TurnBatch(task, rows) if isinstance(task, TurnsTask) else EpisodeBatch(task, rows)
