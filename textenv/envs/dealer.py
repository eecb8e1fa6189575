"""Decides which task and which prompt each episode gets."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from textenv import distributed
from textenv.envs.task import Task

# What is left of a prompt's earlier scores when it gets another.
MEMORY = 0.9
# The average prompt's variance counts as this many of a prompt's own episodes, so that no chance falls to 0.
PRIOR_EPISODES = 0.5
# A prompt is played at most this many times as often as an average one, so that none takes over the run.
MOST_FAVOUR = 5


class Deal(NamedTuple):
    """An episode's task, by its name in a mix, the index of its prompt, and its seed."""

    name: str
    prompt: int
    seed: int


@dataclasses.dataclass
class PromptOrder:
    """Goes through prompts in shuffled passes, with a seed for each episode. A few numbers say where it is."""

    shuffle_seed: int = 0
    remaining: int = 0
    group_prompt: int = 0
    group_seed: int = 0
    group_remaining: int = 0

    def __post_init__(self) -> None:
        self._order: np.ndarray | None = None

    def draw(self, count: int, random: np.random.Generator) -> tuple[int, int]:
        """Returns the index of the next of `count` prompts, and its seed."""
        if not self.remaining:
            self.shuffle_seed = int(random.integers(2**63))
            self.remaining = count
            self._order = None
        if self._order is None:
            self._order = np.random.default_rng(self.shuffle_seed).permutation(count)
        self.remaining -= 1
        return int(self._order[self.remaining]), self.shuffle_seed + self.remaining


class Learnability:
    """How much each prompt's recent scores differ, against how much those of the average prompt do."""

    def __init__(self, count: int) -> None:
        # For each prompt: the count of its scores beyond the first, their squared distances from their mean, and
        # that mean. The last row holds the totals of the first two.
        self.statistics = np.zeros((count + 1, 3))
        self.statistics[:-1, 0] = -1

    def add(self, prompt: int, score: float) -> None:
        repeats, deviations, mean = self.statistics[prompt]
        count = MEMORY * (repeats + 1) + 1
        new_mean = mean + (score - mean) / count
        new_deviations = MEMORY * deviations + (score - mean) * (score - new_mean)
        self.statistics[prompt] = count - 1, new_deviations, new_mean
        self.statistics[-1] += count - 1 - max(repeats, 0), new_deviations - deviations, 0

    def chance(self, prompt: int) -> float:
        """Returns the chance that a pass plays the prompt. Until it has two scores, it counts as average."""
        (repeats, deviations, _), (all_repeats, all_deviations, _) = self.statistics[[prompt, -1]].tolist()
        if all_deviations <= 0:
            return 1.0
        in_average_variances = deviations * all_repeats / all_deviations
        return (in_average_variances + PRIOR_EPISODES) / (max(repeats, 0) + PRIOR_EPISODES) / MOST_FAVOUR


class Dealer:
    """Deals each prompt to a group of episodes. Processes, or single envs side by side, share the passes."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.tasks = task.tasks or {"": task}
        # Of a single env in an agent's vector env: its row, and the number of rows.
        self.row = 0, 1
        self._is_shared = False
        self.restart(0)

    def restart(self, seed: int) -> None:
        # A vector env adds the row to the seed.
        self._orders = {name: PromptOrder(shuffle_seed=abs(seed - self.row[0])) for name in self.tasks}
        self._learnability = {
            name: Learnability(len(task.prompts))
            for name, task in self.tasks.items()
            if task.prompt_sampling == "learnable"
        }
        # Between an agent's resets, rows restart by themselves and nobody reads them. They draw from these.
        self._spare: tuple[dict[str, PromptOrder], np.random.Generator] | None = None

    def is_spare(self, options: Mapping[str, Any]) -> bool:
        return self._spare is not None and not options.get("rollout")

    def deal(self, episodes: int, random: np.random.Generator, options: Mapping[str, Any]) -> list[Deal]:
        orders, random = self._spare if self._spare and self.is_spare(options) else (self._orders, random)
        row = self.row if options.get("rollout") else (0, 1)
        size = options.get("group_size", self.task.group_size)
        # Each of several processes deals for all of them, and keeps its own part.
        part, parts = options.get("share", (0, 1))
        dealt = []
        for _ in range(episodes * parts):
            name = next((name for name, order in orders.items() if order.group_remaining and size > 1), None)
            if name is None:
                name = self.task.draw_task(random)
                self._begin_group(name, orders[name], random, row)
                orders[name].group_remaining = size
            orders[name].group_remaining -= 1
            dealt.append(Deal(name, orders[name].group_prompt, orders[name].group_seed))
        if options.get("rollout"):
            self._spare = {name: copy.copy(order) for name, order in orders.items()}, copy.deepcopy(random)
            self._is_shared = parts > 1
        return dealt[part * episodes : (part + 1) * episodes]

    def report(self, results: Sequence[tuple[Deal, float]]) -> None:
        """Takes the scores of episodes that have ended."""
        if self._learnability and results:
            for deal, score in distributed.all_gather(results) if self._is_shared else results:
                if deal.name in self._learnability and not np.isnan(score):
                    self._learnability[deal.name].add(deal.prompt, score)

    def state_dict(self) -> dict[str, Any]:
        states: dict[str, Any] = {
            name: {"prompts": len(self.tasks[name].prompts), "order": dataclasses.asdict(order)}
            for name, order in self._orders.items()
        }
        for name, learnability in self._learnability.items():
            states[name]["statistics"] = learnability.statistics.copy()
        return {"tasks": states} if self.task.tasks else states[""]

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.restart(0)
        for name, saved in state.get("tasks", {"": state}).items():
            # Other prompts have no such place, and start a pass of their own.
            if name in self.tasks and saved["prompts"] == len(self.tasks[name].prompts):
                self._orders[name] = PromptOrder(**saved["order"])
                if name in self._learnability and "statistics" in saved:
                    self._learnability[name].statistics = np.array(saved["statistics"])

    def _begin_group(
        self, name: str, order: PromptOrder, random: np.random.Generator, row: tuple[int, int]
    ) -> None:
        index, rows = row
        if rows > 1:  # The rows' own generators differ.
            random = np.random.default_rng(order.shuffle_seed)
        while True:
            prompt, seed = [order.draw(len(self.tasks[name].prompts), random) for _ in range(rows)][index]
            learnability = self._learnability.get(name)
            if not learnability or np.random.default_rng([seed, 1]).random() < learnability.chance(prompt):
                order.group_prompt, order.group_seed = prompt, seed
                return
