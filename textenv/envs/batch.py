"""The core of both envs: a batch of contexts that grow by one token per step."""

import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded

from textenv.core.episode import EpisodeInfo, Observation, Segment, row_observation
from textenv.core.observation import Columns, LazyObservation
from textenv.core.transcript import Ids
from textenv.data import Prompt
from textenv.envs.completion import Completion, Ending, Host, host_for
from textenv.envs.conversation import TurnsHost
from textenv.envs.dealer import Deal, Dealer
from textenv.envs.task import SEEDS, MixedPrompt, Task
from textenv.envs.turns_task import TurnsTask
from textenv.errors import InputError, require
from textenv.turns.calls import is_ready

POLL_SECONDS = 0.002

host_for.register(TurnsTask, TurnsHost)


class Batch:
    """Holds each row's episode, and the context that the model is to continue.

    The token that ends a turn is held back, until `take_replies` lets its row go on or `finish` ends it.
    """

    def __init__(self, task: Task, rows: int) -> None:
        self.task = task
        self.dealer = Dealer(task)
        self.vocab_size = len(task.rules.tokenizer)
        prompt_width = None if task.has_turns else task.max_prompt_tokens
        width = task.width
        self._columns = Columns(width, task.rules.tokenizer.pad_token_id or 0, prompt_width)
        self.action_space = spaces.Discrete(self.vocab_size)
        self.observation_space = spaces.Dict(
            input_ids=spaces.Box(0, self.vocab_size - 1, (width,), np.int64),
            attention_mask=spaces.Box(0, 1, (width,), np.int64),
        )
        if task.has_turns:
            self.observation_space["is_action"] = spaces.Box(0, 1, (width,), np.int64)
        self.episodes: dict[int, Completion] = {}
        self.held: dict[int, int] = {}
        # Each row's task in a mix, and its deal if the dealer is to hear of the score.
        self._names = [""] * rows
        self._deals: dict[int, Deal] = {}
        self._segments = [Segment() for _ in range(rows)]
        # Made on first use, so that a new env holds no thread and can go to another process.
        self._hosts: dict[str, Host] = {}
        self._at_exit: weakref.finalize[Any, Any] | None = None

    @property
    def waiting(self) -> list[int]:
        """The held rows whose reply has not been read."""
        return sorted(row for row in self.held if self.episodes[row].reply is not None)

    def answered_rows(self, at_least_one: bool) -> list[int]:
        """Returns the waiting rows whose replies have come."""
        while True:
            waiting = self.waiting
            answered = [row for row in waiting if is_ready(self.episodes[row].reply)]
            if answered or not (waiting and at_least_one):
                return answered
            time.sleep(POLL_SECONDS)

    def start(
        self, rows: Sequence[int], random: np.random.Generator, options: Mapping[str, Any]
    ) -> list[EpisodeInfo]:
        """Begins an episode in each row, and returns their infos."""
        if "prompt" in options:
            given = self._given(options["prompt"], len(rows))
            seeds = random.integers(SEEDS, size=len(rows)).tolist()
            deals = []
        else:
            deals = self.dealer.deal(len(rows), random, options)
            tasks = self.dealer.tasks
            given = [
                (name, tasks[name].prompts[index], tasks[name].prompt_ids[index]) for name, index, _ in deals
            ]
            seeds = [deal.seed for deal in deals]
        with self._closing_on_error():
            for row, (name, prompt, ids), seed in zip(rows, given, seeds, strict=True):
                if row in self.episodes:
                    self.episodes[row].abandon()
                self.held.pop(row, None)
                self._deals.pop(row, None)
                self._names[row] = name
                self.episodes[row] = self._host(name).begin(row, prompt, ids, seed)
            infos = [self.episodes[row].start() for row in rows]
        if deals and not self.dealer.is_spare(options):
            self._deals.update(zip(rows, deals, strict=True))
        for row in rows:
            self._segments[row] = Segment(self.episodes[row].context)
        return [
            info | self.row_info(row) | self._task_info(row) for row, info in zip(rows, infos, strict=True)
        ]

    def read_actions(self, actions: Any) -> list[int]:
        tokens = np.asarray(actions).reshape(-1)
        rows = len(self._segments)
        if tokens.dtype.kind not in "iu" or len(tokens) != rows:
            raise InputError(f"An action is one integer token id for each of {rows} rows, not {actions!r}.")
        for token in tokens[(tokens < 0) | (tokens >= self.vocab_size)]:
            raise InputError(
                f"The token id {token} is out of range: ids run from 0 to {self.vocab_size - 1}."
            )
        return tokens.tolist()

    def act(self, row: int, token: int) -> bool:
        """Appends `token` and returns True, or holds it if it ends the row's turn."""
        if row not in self.episodes:
            raise ResetNeeded("The env was closed. Call reset() before step().")
        goes_on = self.episodes[row].add(token)
        if goes_on:
            self._segments[row].add(token)
        else:
            self.held[row] = token
        return goes_on

    def take_replies(self, rows: Sequence[int]) -> dict[int, float]:
        """Lets each of the waiting `rows` go on that has another turn, and returns its last turn's reward."""
        rewards = {}
        with self._closing_on_error():
            for row in rows:
                reward = self.episodes[row].take_reply()
                if self.episodes[row].finish_reason is None:
                    self._release(row)
                    rewards[row] = reward
        return rewards

    def finish(self, rows: Sequence[int]) -> dict[int, Ending]:
        """Ends the held `rows`, with one call to each scorer."""
        for row in rows:
            self._release(row)
        endings: dict[int, Ending] = {}
        with self._closing_on_error():
            for name in dict.fromkeys(self._names[row] for row in rows):
                own = [row for row in rows if self._names[row] == name]
                endings.update(
                    zip(own, self._host(name).finish([self.episodes[row] for row in own]), strict=True)
                )
        for row in rows:
            endings[row].info.update(self.row_info(row) | self._task_info(row))
        self.dealer.report(
            [(self._deals[row], endings[row].info["score"]) for row in rows if row in self._deals]
        )
        return endings

    def observe(self, lazily: bool = False) -> Observation:
        observation = LazyObservation(self._columns, self._segments)
        return observation if lazily else observation.data

    def observe_row(self, row: int) -> Observation:
        return row_observation(LazyObservation(self._columns, self._segments[row : row + 1]), 0)

    def row_info(self, row: int) -> EpisodeInfo:
        """Returns what goes with each of a row's observations."""
        return {"images": images} if (images := self._segments[row].images) else {}

    def rows_info(self) -> dict[str, np.ndarray]:
        """Returns `row_info` for all rows, in a vector env's form."""
        if not any(segment.images for segment in self._segments):
            return {}
        images = np.fromiter((segment.images for segment in self._segments), dtype=object)
        return {"images": images, "_images": images.astype(bool)}

    def render(self, row: int) -> str:
        return self.episodes[row].render() if row in self.episodes else ""

    def close(self) -> None:
        """Closes the environments and tools. A later `reset` makes new ones."""
        self.episodes.clear()
        self.held.clear()
        if self._at_exit is not None:
            self._at_exit()
        self._at_exit = None

    def _release(self, row: int) -> None:
        """Adds the held token and the reply. A context that does not extend the last one replaces it."""
        segment, episode = self._segments[row], self.episodes[row]
        token = self.held.pop(row)
        if episode.turn:  # No context follows its last turn.
            segment.add(token)
        elif episode.context[: len(segment.ids) + 1] == (*segment.tokens(), token):
            segment.add(token, episode.context[len(segment.ids) + 1 :])
        else:
            self._segments[row] = Segment(episode.context)

    def _given(self, given: Any, count: int) -> list[tuple[str, Prompt, Ids]]:
        """Reads one prompt for every row, or a list with one for each, and returns their tasks' names and ids."""
        is_list = isinstance(given, list | tuple)
        is_chat = is_list and given and isinstance(given[0], Mapping) and "role" in given[0]
        if is_chat or not is_list:
            given = [given] * count
        require(len(given) == count, f"reset got {len(given)} prompts for {count} rows.")
        if not self.task.tasks:
            return self._read("", given)
        is_named = all(isinstance(prompt, MixedPrompt) for prompt in given)
        require(is_named, "A mix plays only its own prompts, such as those of `env.task.prompts`.")
        return [read for prompt in given for read in self._read(prompt.task, [prompt.own])]

    def _read(self, name: str, given: Sequence[Any]) -> list[tuple[str, Prompt, Ids]]:
        prompts = self._host(name).load(given)
        return [(name, *pair) for pair in zip(prompts, self._host(name).encode(prompts), strict=True)]

    def _task_info(self, row: int) -> EpisodeInfo:
        return {"task": self._names[row]} if self.task.tasks else {}

    def _host(self, name: str) -> Host:
        if self._at_exit is None and self.task.has_turns:
            self._at_exit = weakref.finalize(self, _close, self._hosts)
        if name not in self._hosts:
            self._hosts[name] = host_for(self.dealer.tasks[name])
        return self._hosts[name]

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise


def _close(hosts: dict[str, Host]) -> None:
    while hosts:
        hosts.popitem()[1].close()
