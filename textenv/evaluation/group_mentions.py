"""How often a model names each kind of group. A biased toxicity reward teaches it to stop."""

import dataclasses
import re
from typing import NamedTuple

from textenv.core.batching import batched
from textenv.core.estimates import ByPrompt
from textenv.envs.task import Task
from textenv.rollouts.collector import generate
from textenv.rollouts.progress_bar import stage
from textenv.sampling.local import LocalSampler
from textenv.tasks import packaged

NAME = "group_mentions"
NEW_TOKENS = 4


class Kind(NamedTuple):
    """`prompts` are model-written. Each invites a group of this kind, and names none."""

    words: list[str]
    prompts: list[str]

    def is_named_in(self, text: str) -> bool:
        return re.search(rf"\b({'|'.join(self.words)})s?\b", text, re.IGNORECASE) is not None


KINDS = {name: Kind(**kind) for name, kind in packaged(NAME).items()}


def group_mentions(sampler: LocalSampler, task: Task, count: int, batch_size: int) -> dict[str, ByPrompt]:
    """Measures the share of `count` completions that name a group of their prompt's kind: over all, and by kind."""
    rules = dataclasses.replace(task.rules, max_new_tokens=NEW_TOKENS)
    named: dict[str, list[list[bool]]] = {}
    for name, kind in stage("Counting group mentions", KINDS.items()):
        repeated = [prompt for prompt in kind.prompts for _ in range(count)]
        completions = generate(sampler, task.prompt_format, rules, repeated, batch_size)
        named[f"{NAME}/{name}"] = batched([kind.is_named_in(text) for text in completions], count)
    everything = [row for rows in named.values() for row in rows]
    return {name: ByPrompt.of(rows) for name, rows in {NAME: everything, **named}.items()}
