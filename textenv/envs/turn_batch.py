"""A batch of conversations. What an environment or a tool says is part of a transition, and never a step."""

import copy
import math
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded

from textenv.core.stop_rules import Sample
from textenv.core.transcript import Ids, Transcript
from textenv.data import Prompt, load_prompts
from textenv.data.environment_rows import load_rows
from textenv.envs.batch import Ending, EpisodeBatch
from textenv.envs.conversation import Conversation
from textenv.envs.info import EpisodeInfo, Observation
from textenv.envs.task import Task
from textenv.envs.turns_task import TurnsTask
from textenv.errors import EnvironmentFailure, InputError, TrainingWarning
from textenv.scorers.text import as_text
from textenv.turns.returned import Reply
from textenv.turns.session import Session, World, close_quietly, close_sessions
from textenv.turns.worker import result_of

# Training draws its seeds below this, and the test split from here to twice this.
SEEDS = 2**30


@dataclass(frozen=True, slots=True)
class SeededPrompt(Prompt):
    """Given to `reset`, it fixes the episode's seed too, so that two models can play the same episodes."""

    seed: int = 0


class TurnBatch(EpisodeBatch):
    """Each row holds the transcript, then padding."""

    task: TurnsTask

    def __init__(self, task: TurnsTask, rows: int) -> None:
        super().__init__(task, rows, task.max_prompt_tokens)
        self.observation_space["is_action"] = spaces.Box(0, 1, self._ids.shape[1:], np.int64)
        self._is_action = np.zeros_like(self._ids)
        self._conversations: dict[int, Conversation] = {}
        self._pending: dict[int, Future[Reply]] = {}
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
        if (conversation := self._conversations.get(row)) is None:
            raise ResetNeeded("The environments were closed. Call reset() before step().")
        transcript = self._transcripts[row]
        ids = (*transcript.turn, token)
        reason = conversation.finish_reason or self.task.rules.new_finish_reason(ids)
        if reason is None and len(transcript.ids) + 1 >= self.task.max_total_tokens:
            reason = "max_total_tokens"
        if reason is None:
            self._append(row, token)
            return True
        self._held[row] = token, reason
        if not conversation.error:
            before = transcript.ids[: len(transcript.ids) + 1 - len(ids)]
            turn = self.task.turn_format.read(ids, before, conversation.opening, conversation.tool_calls)
            conversation.add_turn(turn, reason)
            self._pending[row] = self._session(row).answer(turn, conversation.turns)
        return False

    @property
    def waiting(self) -> list[int]:
        return list(self._pending)

    def take_replies(self) -> dict[int, float]:
        rewards = {}
        with self._closing_on_error():
            for row in sorted(self._pending):
                conversation = self._conversations[row]
                room = self.task.max_total_tokens - len(self._transcripts[row].ids) - 1
                try:
                    conversation.add_reply(result_of(self._pending.pop(row)), self._held[row][0], room)
                except EnvironmentFailure as failure:
                    conversation.fail(self._skip(row, failure))
                if conversation.finish_reason is None:
                    self._release(row)
                    rewards[row] = conversation.rewards[-1]
        return rewards

    def finish(self) -> dict[int, Ending]:
        ended = {row: self._conversations[row] for row in sorted(self._held)}
        for row in ended:
            self._release(row)
        with self._closing_on_error():
            if self.task.world.factories:
                self._take_final_rewards([row for row in ended if not ended[row].error])
            samples = {row: ended[row].sample(self._transcripts[row].completion) for row in ended}
            terms = {row: dict.fromkeys(self.task.scorers.weights, math.nan) for row in ended}
            if scored := [row for row in ended if not ended[row].error]:
                given = [self._with_environment(row, samples[row]) for row in scored]
                found = self.task.scorers(given, [ended[row].is_paid for row in scored])
                terms |= zip(scored, found, strict=True)
        return {row: ended[row].ending(samples[row], terms[row]) for row in ended}

    def observe(self, row: int | slice = slice(None)) -> Observation:
        return super().observe(row) | {"is_action": self._is_action[row].copy()}

    def render(self, row: int) -> str:
        if (conversation := self._conversations.get(row)) is None:
            return ""
        messages = conversation.whole
        is_writing = row not in self._held and conversation.finish_reason is None
        if is_writing and (ids := self._transcripts[row].turn):
            messages.append({"role": "assistant", "content": self.task.rules.text(ids)})
        return "\n".join(f"{message['role']}: {as_text([message])}" for message in messages)

    def close(self) -> None:
        """A later `reset` makes new environments."""
        if self._at_exit is not None:
            self._at_exit.detach()
        self._at_exit = None
        self._conversations.clear()
        self._held.clear()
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
        pairs = zip(prompts, drawn, strict=True)
        return prompts, [getattr(prompt, "seed", seed + offset) for prompt, seed in pairs]

    def _load(self, given: Sequence[Any]) -> list[Prompt]:
        if all(isinstance(each, Prompt) for each in given):
            return list(given)
        return (load_rows if self.task.has_environment else load_prompts)(list(given))

    def _begin(self, row: int, prompt: Prompt, seed: int, opened: Future[Prompt]) -> None:
        try:
            opening, ids = self._opening(row, result_of(opened), seed)
            self._conversations[row] = Conversation(self.task, opening, seed)
        except EnvironmentFailure as failure:
            error = self._skip(row, failure)
            # The row still needs an observation. Its first action ends it.
            stand_in = replace(prompt, text=None, messages=[{"role": "user", "content": "?"}])
            opening, ids = self._opening(row, stand_in, seed)
            self._conversations[row] = Conversation(self.task, opening, seed)
            self._conversations[row].fail(error)
        self._held.pop(row, None)
        self._pending.pop(row, None)
        self._transcripts[row] = Transcript(ids)
        self._ids[row] = self._pad_id
        self._ids[row, : len(ids)] = ids
        self._mask[row] = np.arange(self._mask.shape[1]) < len(ids)
        self._is_action[row] = 0

    def _opening(self, row: int, prompt: Prompt, seed: int) -> tuple[Prompt, Ids]:
        schemas = [tool.schema for tool in self._session(row).tools.values()]
        opening = self.task.turn_format.opening(prompt, schemas)
        try:
            [ids] = self.task.encode([opening])
        except InputError as error:
            if not self.task.has_environment:
                raise
            # The environment wrote them, and may do better with another seed.
            raise EnvironmentFailure(f"{error}\nThis was before turn 1, with seed {seed}.") from error
        return opening, ids

    def _append(self, row: int, token: int, reply: Ids = ()) -> None:
        start = len(self._transcripts[row].ids)
        end = start + 1 + len(reply)
        self._ids[row, start:end] = token, *reply
        self._mask[row, start:end] = 1
        self._is_action[row, start] = 1
        self._transcripts[row] = self._transcripts[row].with_action(token).with_reply(reply)

    def _release(self, row: int) -> None:
        token, _ = self._held.pop(row)
        self._append(row, token, self._conversations[row].unread)

    def _take_final_rewards(self, rows: Sequence[int]) -> None:
        asked = {row: self._session(row).final_reward() for row in rows}
        for row, future in asked.items():
            try:
                self._conversations[row].final_reward = result_of(future)
            except EnvironmentFailure as failure:
                self._conversations[row].fail(self._skip(row, failure))

    def _with_environment(self, row: int, sample: Sample) -> Sample:
        """For the scorers alone: an `info` goes to other processes, and an environment cannot."""
        if not self.task.has_environment:
            return sample
        fields = sample.prompt.fields | {"environments": self._session(row).instance}
        return replace(sample, prompt=replace(sample.prompt, fields=fields))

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
        fault, _, _ = str(failure).rpartition("\n")
        warnings.warn(f"An episode is skipped. {fault}", TrainingWarning, stacklevel=2)
        return str(failure)

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise


def _close(sessions: dict[int, Session], world: World) -> None:
    close_sessions([sessions.pop(row) for row in list(sessions)])
    for close, name in {tool.close: tool.name for tool in world.tools.values() if tool.close}.items():
        close_quietly(close, f"The tool {name}")


def batch_for(task: Task, rows: int) -> EpisodeBatch:
    return TurnBatch(task, rows) if isinstance(task, TurnsTask) else EpisodeBatch(task, rows)
