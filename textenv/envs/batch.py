"""The core of both envs: a batch of texts that grow by one token per step."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from textenv.core.prompt_format import PromptFormat
from textenv.core.stop_rules import FinishReason, Sample, StopRules
from textenv.core.transcript import Transcript
from textenv.data import Prompt, load_prompts
from textenv.envs.info import EpisodeInfo, Observation
from textenv.envs.task import Task
from textenv.errors import InputError, require, unknown
from textenv.lm.loading import Tokenizer
from textenv.scorers.text import as_text

RESET_OPTIONS = ("prompt", "group_size", "lockstep", "reset_mask", "share")


@dataclasses.dataclass
class PromptOrder:
    """Deals prompts in shuffled passes. Four numbers say where it is."""

    shuffle_seed: int = 0
    remaining: int = 0
    group_prompt: int = 0
    group_remaining: int = 0

    def __post_init__(self) -> None:
        self._order: np.ndarray | None = None

    def deal(self, count: int, random: np.random.Generator, group_size: int = 1) -> int:
        if group_size > 1:
            if not self.group_remaining:
                self.group_prompt = self.deal(count, random)
                self.group_remaining = group_size
            self.group_remaining -= 1
            return self.group_prompt
        if not self.remaining:
            self.shuffle_seed = int(random.integers(2**63))
            self.remaining = count
            self._order = None
        if self._order is None:
            self._order = np.random.default_rng(self.shuffle_seed).permutation(count)
        self.remaining -= 1
        return int(self._order[self.remaining])


class EpisodeBatch:
    """Each row holds a left-padded prompt, then the completion so far, then padding."""

    def __init__(self, task: Task, rows: int) -> None:
        self.task = task
        self.order = PromptOrder()
        self.vocab_size = len(task.rules.tokenizer)
        width = task.max_prompt_tokens + task.rules.max_new_tokens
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

    def start(
        self, rows: Sequence[int], random: np.random.Generator, options: Mapping[str, Any]
    ) -> list[EpisodeInfo]:
        """Begins an episode in each row, and returns their infos."""
        for name in options.keys() - RESET_OPTIONS:
            raise unknown("reset option", name, RESET_OPTIONS)
        if "prompt" in options:
            prompts = list(map(self.task.prompt_format.as_chat, _given_prompts(options["prompt"], len(rows))))
            encoded = self.task.encode(prompts)
        else:
            size = options.get("group_size", self.task.group_size)
            # Each of several processes deals for all of them, and keeps its own part.
            part, parts = options.get("share", (0, 1))
            dealt = [self.order.deal(len(self.task.prompts), random, size) for _ in range(len(rows) * parts)]
            dealt = dealt[part * len(rows) : (part + 1) * len(rows)]
            prompts = [self.task.prompts[index] for index in dealt]
            encoded = [self.task.prompt_ids[index] for index in dealt]
        end = self.task.max_prompt_tokens
        for row, prompt, ids in zip(rows, prompts, encoded, strict=True):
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

    def finish_reason(self, row: int, token: int) -> FinishReason | None:
        """Why `token` would end the row's episode, if it would."""
        return self.task.rules.finish_reason(
            [*self._transcripts[row].completion, token], self._is_continued[row]
        )

    def append(self, row: int, token: int) -> None:
        column = self.task.max_prompt_tokens + len(self._transcripts[row].completion)
        self._ids[row, column], self._mask[row, column] = token, 1
        self._transcripts[row] = self._transcripts[row].with_action(token)

    def score(self, ended: Mapping[int, FinishReason]) -> list[EpisodeInfo]:
        """The last infos of the rows that ended, from one call to each scorer."""
        scorers = self.task.scorers
        samples = []
        for row, reason in ended.items():
            ids = self._transcripts[row].completion
            samples.append(Sample(self._prompts[row], self._text(row), ids, reason))
        return [
            {
                "completion": sample.completion,
                "finish_reason": sample.finish_reason,
                "score": scorers.total(terms),
                "scores": terms,
                "sample": sample,
            }
            for sample, terms in zip(samples, scorers(samples), strict=True)
        ]

    def observe(self, row: int | slice = slice(None)) -> Observation:
        return {"input_ids": self._ids[row].copy(), "attention_mask": self._mask[row].copy()}

    def render(self, row: int) -> str:
        prompt = self._prompts[row]
        separator = "\n" if prompt.messages and not self._is_continued[row] else ""
        return as_text(prompt.content) + separator + self._text(row)

    def _text(self, row: int) -> str:
        return self.task.rules.text(self._transcripts[row].completion, self._is_continued[row])


def _given_prompts(given: Any, count: int) -> list[Prompt]:
    """One prompt for every row, or a list with one for each."""
    is_list = isinstance(given, list | tuple)
    is_chat = is_list and given and isinstance(given[0], Mapping) and "role" in given[0]
    if is_chat or not is_list:
        return load_prompts([given]) * count
    require(len(given) == count, f"reset got {len(given)} prompts for {count} rows.")
    return load_prompts(list(given))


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

    def state_dict(self) -> dict[str, Any]:
        """The place in the prompts, as JSON values."""
        return {
            "prompts": len(self.task.prompts),
            "order": dataclasses.asdict(self._episodes.order),
            "random": self.np_random.bit_generator.state,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.np_random.bit_generator.state = state["random"]
        # Other prompts have no such place, and start a pass of their own.
        same = state["prompts"] == len(self.task.prompts)
        self._episodes.order = PromptOrder(**state["order"]) if same else PromptOrder()


def check_render_mode(render_mode: str | None) -> None:
    # SB3 asks every env that it makes for "rgb_array".
    if render_mode not in (None, "ansi", "rgb_array"):
        raise unknown("render_mode", str(render_mode), ["ansi"])
