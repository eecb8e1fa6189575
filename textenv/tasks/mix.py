"""`TextGen-Mix-v0`: several tasks in one env, drawn by weight."""

import copy
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from textenv.config.options import check_options
from textenv.core.processor import with_options
from textenv.core.prompt_format import PromptFormat
from textenv.core.stop_rules import StopRules
from textenv.data import Prompt
from textenv.envs.env import task_class
from textenv.envs.task import MixedPrompt, PromptSampling, Split, Task
from textenv.errors import InputError, require
from textenv.lm.loading import TokenizerSource, load_tokenizer
from textenv.scorers.weighted import WeightedScorers


class MixTask(Task):
    """Train on several tasks at once. Each keeps its own prompts, scorers and limits.

    :param tokenizer: a hub name, a folder or a loaded tokenizer, for all the tasks
    :param tasks: by name, each task's `id`, its `weight` (1 by default) and that id's options
    :param split: "train", "test" or "all", for each task that does not set its own
    :param stop_tokens: ids or tokens that end a turn in every task
    :param chat_template_kwargs: variables of the chat template, for each task that does not set its own
    :param processor_kwargs: options of a vision-language model's processor, for all the tasks
    :param keep_special_tokens: for each task that does not set its own
    :param prompt_sampling: for each task that has prompts, and does not set its own
    """

    # The tasks' contexts differ in width, so observations mark the sampled tokens.
    has_turns = True
    has_rows = False

    def __init__(
        self,
        *,
        tokenizer: TokenizerSource = "HuggingFaceTB/SmolLM2-135M-Instruct",
        tasks: Mapping[str, Mapping[str, Any]] | None = None,
        split: Split | None = None,
        stop_tokens: Sequence[int | str] = (),
        chat_template_kwargs: dict[str, Any] | None = None,
        processor_kwargs: dict[str, Any] | None = None,
        keep_special_tokens: bool = False,
        prompt_sampling: PromptSampling = "shuffled",
    ) -> None:
        if not (tasks and isinstance(tasks, Mapping)):
            raise InputError('Pass `tasks`, as in {"sums": {"id": "TextGen-Math-v0", "weight": 2}}.')
        tokenizer = with_options(load_tokenizer(tokenizer), processor_kwargs)
        shared: dict[str, Any] = {"tokenizer": tokenizer, "split": split, "stop_tokens": stop_tokens}
        shared |= {"chat_template_kwargs": chat_template_kwargs, "keep_special_tokens": keep_special_tokens}
        self.tasks = {}
        self.weights: dict[str, float] = {}
        for name, given in tasks.items():
            try:
                self._add(name, given, shared)
            except InputError as error:
                raise InputError(f"In the task {name!r}: {error}") from error
            if self.tasks[name].has_rows and "prompt_sampling" not in given:
                self.tasks[name].set_prompt_sampling(prompt_sampling)
        parts = list(self.tasks.values())
        self.scorers = WeightedScorers(None, None)
        self.group_size = math.lcm(*(task.group_size for task in parts))
        self.open_ended = any(task.open_ended for task in parts)
        self.is_chat = any(task.is_chat for task in parts)
        self.max_prompt_tokens = max(task.width for task in parts)
        # A task with tools may have a template that shows them, which the export needs.
        own = [task.prompt_format.tokenizer for task in parts]
        shown = next((each for each in own if each.chat_template != tokenizer.chat_template), tokenizer)
        self.prompt_format = PromptFormat(shown, self.is_chat, chat_template_kwargs=chat_template_kwargs)
        # What a model is told. A stop of one task alone, such as a newline, is not among them.
        stops = [task.rules.stop_ids for task in parts]
        special = frozenset.union(*stops) & tokenizer.added_tokens_decoder.keys()
        self.rules = StopRules(
            tokenizer,
            max(task.rules.max_new_tokens for task in parts),
            frozenset.intersection(*stops) | frozenset(special),
            keep_special_tokens=keep_special_tokens,
            max_turns=max(task.rules.max_turns for task in parts),
        )

    @property
    def prompts(self) -> list[Prompt]:  # type: ignore[override]
        return [_mixed(name, prompt) for name, task in self.tasks.items() for prompt in task.prompts]

    @property
    def prompt_ids(self) -> list[tuple[int, ...]]:  # type: ignore[override]
        return [ids for task in self.tasks.values() for ids in task.prompt_ids]

    @property
    def has_reward(self) -> bool:
        return all(task.has_reward for task in self.tasks.values())

    def draw_task(self, random: np.random.Generator) -> str:
        weights = np.array(list(self.weights.values()))
        return list(self.tasks)[random.choice(len(weights), p=weights / weights.sum())]

    def fixed_episodes(self, count: int, first_seed: int | None = None) -> list[Prompt]:
        """Returns about `count` episodes, of which each task has its share if it has so many prompts."""
        episodes: list[Prompt] = []
        for name, share in self._shares(count).items():
            own = self.tasks[name].fixed_episodes(share, first_seed)
            chosen = np.random.default_rng(0).permutation(len(own))[:share]
            episodes += [_mixed(name, own[index]) for index in sorted(chosen)]
        return episodes

    def set_aside(self, count: int) -> Self:
        aside = copy.copy(self)
        aside.tasks = {name: self.tasks[name].set_aside(share) for name, share in self._shares(count).items()}
        return aside

    def set_encoder_decoder(self, is_encoder_decoder: bool) -> None:
        self.prompt_format = dataclasses.replace(self.prompt_format, is_encoder_decoder=is_encoder_decoder)
        for task in self.tasks.values():
            task.set_encoder_decoder(is_encoder_decoder)

    def check_fits(self, room: float) -> None:
        for task in self.tasks.values():
            unused = self.rules.max_new_tokens - task.rules.max_new_tokens
            # An encoder's room does not depend on the budget.
            task.check_fits(room if self.prompt_format.is_encoder_decoder else room + unused)

    def _add(self, name: str, given: Mapping[str, Any], shared: dict[str, Any]) -> None:
        require(name and isinstance(name, str) and "/" not in name, "a name is text, with no slash.")
        require(isinstance(given, Mapping) and "id" in given, "give a dict with an `id`.")
        for own in sorted(given.keys() & {"tokenizer", "processor_kwargs"}):
            raise InputError(f"one model plays every task, so give `{own}` to the mix.")
        options = dict(given)
        kind = task_class(options.pop("id"))
        require(not issubclass(kind, MixTask), "a mix cannot hold another. List its tasks here.")
        weight = self.weights[name] = options.pop("weight", 1)
        is_valid = isinstance(weight, int | float) and 0 < weight < math.inf
        require(is_valid, f"weight must be a number above 0, not {weight!r}.")
        check_options(kind, options)
        # An evaluation must get held-out prompts, whichever split a task trains on.
        split = "test" if shared["split"] == "test" else options.get("split", shared["split"])
        own_stops = options.get("stop_tokens", ())
        stops = [*shared["stop_tokens"], *([own_stops] if isinstance(own_stops, int | str) else own_stops)]
        options |= {"split": split, "stop_tokens": stops}
        self.tasks[name] = kind(**shared | options)

    def _shares(self, count: int) -> dict[str, int]:
        total = sum(self.weights.values())
        return {name: max(1, int(count * weight / total)) for name, weight in self.weights.items()}


def _mixed(name: str, prompt: Prompt) -> MixedPrompt:
    return MixedPrompt(prompt.text, prompt.messages, prompt.fields, prompt.origin, name, prompt)
