"""The core of both envs: a batch of texts that grow by one token per step."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from textenv.core.prompt_format import PromptFormat
from textenv.core.stop_rules import FinishReason, Sample, StopRules
from textenv.core.transcript import Transcript
from textenv.data import Prompt, load_prompts
from textenv.envs.info import EpisodeInfo, Observation, is_skipped
from textenv.envs.task import Task
from textenv.errors import InputError, require, unknown
from textenv.lm.loading import Tokenizer
from textenv.scorers.text import as_text

RESET_OPTIONS = ("prompt", "group_size", "lockstep", "reset_mask", "share")


class Ending(NamedTuple):
    """An episode's last transition. One that is not `terminated` is truncated."""

    reward: float
    terminated: bool
    info: EpisodeInfo


@dataclasses.dataclass
class PromptOrder:
    """Deals prompts in shuffled passes, each with a seed for its episode. A few numbers say where it is."""

    shuffle_seed: int = 0
    remaining: int = 0
    group_prompt: int = 0
    group_seed: int = 0
    group_remaining: int = 0

    def __post_init__(self) -> None:
        self._order: np.ndarray | None = None

    def deal(self, count: int, random: np.random.Generator, group_size: int = 1) -> tuple[int, int]:
        if group_size > 1:
            if not self.group_remaining:
                self.group_prompt, self.group_seed = self.deal(count, random)
                self.group_remaining = group_size
            self.group_remaining -= 1
            return self.group_prompt, self.group_seed
        if not self.remaining:
            self.shuffle_seed = int(random.integers(2**63))
            self.remaining = count
            self._order = None
        if self._order is None:
            self._order = np.random.default_rng(self.shuffle_seed).permutation(count)
        self.remaining -= 1
        return int(self._order[self.remaining]), self.shuffle_seed + self.remaining


class EpisodeBatch:
    """Each row holds a left-padded prompt, then the completion so far, then padding.

    The token that ends a text is held back, until `take_replies` lets its row go on or `finish` ends it.
    """

    def __init__(self, task: Task, rows: int, width: int | None = None) -> None:
        self.task = task
        self.order = PromptOrder()
        self.vocab_size = len(task.rules.tokenizer)
        width = width or task.max_prompt_tokens + task.rules.max_new_tokens
        self.action_space = spaces.Discrete(self.vocab_size)
        self.observation_space = spaces.Dict(
            input_ids=spaces.Box(0, self.vocab_size - 1, (width,), np.int64),
            attention_mask=spaces.Box(0, 1, (width,), np.int64),
        )
        self._pad_id = task.rules.tokenizer.pad_token_id or 0
        self._ids, self._mask = np.zeros((2, rows, width), dtype=np.int64)
        self._prompts = [task.prompts[0]] * rows
        self._transcripts = [Transcript(())] * rows
        self._is_continued = [False] * rows
        self._held: dict[int, tuple[int, FinishReason]] = {}

    @property
    def held(self) -> list[int]:
        return list(self._held)

    @property
    def waiting(self) -> list[int]:
        """The held rows that may go on."""
        return []

    def start(
        self, rows: Sequence[int], random: np.random.Generator, options: Mapping[str, Any]
    ) -> list[EpisodeInfo]:
        """Begins an episode in each row, and returns their infos."""
        if "prompt" in options:
            prompts = list(map(self.task.prompt_format.as_chat, self._given(options, len(rows))))
            encoded = self.task.encode(prompts)
        else:
            dealt = self._deal(len(rows), random, options)
            prompts = [self.task.prompts[index] for index, _ in dealt]
            encoded = [self.task.prompt_ids[index] for index, _ in dealt]
        end = self.task.max_prompt_tokens
        for row, prompt, ids in zip(rows, prompts, encoded, strict=True):
            self._held.pop(row, None)
            self._prompts[row] = prompt
            self._transcripts[row] = Transcript(ids)
            self._is_continued[row] = self.task.prompt_format.is_continued(prompt)
            self._ids[row] = self._pad_id
            self._ids[row, end - len(ids) : end] = ids
            self._mask[row] = 0
            self._mask[row, end - len(ids) : end] = 1
        return [{"prompt": copy.deepcopy(prompt.content)} for prompt in prompts]

    def read_actions(self, actions: Any) -> list[int]:
        tokens = np.asarray(actions).reshape(-1)
        if tokens.dtype.kind not in "iu" or len(tokens) != len(self._ids):
            raise InputError(
                f"An action is one integer token id for each of {len(self._ids)} rows, not {actions!r}."
            )
        for token in tokens[(tokens < 0) | (tokens >= self.vocab_size)]:
            raise InputError(
                f"The token id {token} is out of range: ids run from 0 to {self.vocab_size - 1}."
            )
        return tokens.tolist()

    def act(self, row: int, token: int) -> bool:
        """Appends `token`, and says so. One that ends the row's text is held instead."""
        completion = [*self._transcripts[row].completion, token]
        if reason := self.task.rules.new_finish_reason(completion, self._is_continued[row]):
            self._held[row] = token, reason
        else:
            self._append(row, token)
        return reason is None

    def take_replies(self) -> dict[int, float]:
        """Lets each held row go on that has another turn, and returns the reward of the one that it ended."""
        return {}

    def finish(self) -> dict[int, Ending]:
        """Ends the held rows, with one call to each scorer."""
        scorers = self.task.scorers
        samples = {}
        for row in sorted(self._held):
            token, reason = self._held.pop(row)
            self._append(row, token)
            samples[row] = Sample(
                self._prompts[row], self._text(row), self._transcripts[row].completion, reason
            )
        endings = {}
        for (row, sample), terms in zip(samples.items(), scorers(list(samples.values())), strict=True):
            info = EpisodeInfo(
                completion=sample.completion,
                finish_reason=sample.finish_reason,
                score=scorers.total(terms),
                scores=terms,
                sample=sample,
            )
            endings[row] = Ending(0.0, False, info) if is_skipped(info) else Ending(info["score"], True, info)
        return endings

    def observe(self, row: int | slice = slice(None)) -> Observation:
        return {"input_ids": self._ids[row].copy(), "attention_mask": self._mask[row].copy()}

    def samples_so_far(self) -> list[Sample]:
        return [
            Sample(prompt, self._text(row), self._transcripts[row].completion, "length")
            for row, prompt in enumerate(self._prompts)
        ]

    def render(self, row: int) -> str:
        prompt = self._prompts[row]
        separator = "\n" if prompt.messages and not self._is_continued[row] else ""
        return as_text(prompt.content) + separator + self._text(row)

    def close(self) -> None:
        """One turn of text holds nothing open."""

    def _append(self, row: int, token: int) -> None:
        column = self.task.max_prompt_tokens + len(self._transcripts[row].completion)
        self._ids[row, column], self._mask[row, column] = token, 1
        self._transcripts[row] = self._transcripts[row].with_action(token)

    def _text(self, row: int) -> str:
        return self.task.rules.text(self._transcripts[row].completion, self._is_continued[row])

    def _deal(
        self, count: int, random: np.random.Generator, options: Mapping[str, Any]
    ) -> list[tuple[int, int]]:
        """The index of each row's prompt, and its seed."""
        size = options.get("group_size", self.task.group_size)
        # Each of several processes deals for all of them, and keeps its own part.
        part, parts = options.get("share", (0, 1))
        dealt = [self.order.deal(len(self.task.prompts), random, size) for _ in range(count * parts)]
        return dealt[part * count : (part + 1) * count]

    def _given(self, options: Mapping[str, Any], count: int) -> list[Prompt]:
        """One prompt for every row, or a list with one for each."""
        given = options["prompt"]
        is_list = isinstance(given, list | tuple)
        is_chat = is_list and given and isinstance(given[0], Mapping) and "role" in given[0]
        if is_chat or not is_list:
            return self._load([given]) * count
        require(len(given) == count, f"reset got {len(given)} prompts for {count} rows.")
        return self._load(given)

    def _load(self, given: Sequence[Any]) -> list[Prompt]:
        return load_prompts(list(given))


def check_reset_options(options: Mapping[str, Any]) -> None:
    for name in options.keys() - RESET_OPTIONS:
        raise unknown("reset option", name, RESET_OPTIONS)


class _SharedArguments(dict[str, Any]):
    def __deepcopy__(self, memo: dict[int, Any]) -> "_SharedArguments":
        return _SharedArguments(self)


class TextEnvBase:
    """What the single and the vector env have in common."""

    np_random: np.random.Generator
    _episodes: EpisodeBatch
    _spec: EnvSpec | None = None

    @property
    def spec(self) -> EnvSpec | None:
        return self._spec

    @spec.setter
    def spec(self, spec: EnvSpec | None) -> None:
        # Wrappers deep-copy the spec, and its arguments may hold loaded models.
        self._spec = spec and dataclasses.replace(spec, kwargs=_SharedArguments(spec.kwargs))

    @property
    def task(self) -> Task:
        return self._episodes.task

    @task.setter
    def task(self, task: Task) -> None:
        self._episodes.task = task

    @property
    def rules(self) -> StopRules:
        return self.task.rules

    @property
    def prompt_format(self) -> PromptFormat:
        return self.task.prompt_format

    @property
    def tokenizer(self) -> Tokenizer:
        return self.task.rules.tokenizer

    def samples_so_far(self) -> list[Sample]:
        """What the scorers would get for each row of one turn, if its token budget ended here."""
        return self._episodes.samples_so_far()

    def state_dict(self) -> dict[str, Any]:
        """The place in the prompts, as JSON values."""
        return {
            "prompts": len(self.task.prompts),
            "order": dataclasses.asdict(self._episodes.order),
            "random": self.np_random.bit_generator.state,
            "reward_versions": self.task.reward_versions(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.np_random.bit_generator.state = state["random"]
        self.task.resume_rewards(state.get("reward_versions"))
        # Other prompts have no such place, and start a pass of their own.
        same = state["prompts"] == len(self.task.prompts)
        self._episodes.order = PromptOrder(**state["order"]) if same else PromptOrder()


def check_render_mode(render_mode: str | None) -> None:
    # SB3 asks every env that it makes for "rgb_array".
    if render_mode not in (None, "ansi", "rgb_array"):
        raise unknown("render_mode", str(render_mode), ["ansi"])
