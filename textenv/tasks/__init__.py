"""One module for each env id, and here what several need: packaged data, columns and default rewards."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from gymnasium.envs.registration import load_env_creator

from textenv.data import Prompt
from textenv.envs.env import EntryPoint
from textenv.errors import InputError, require
from textenv.registry import TASKS
from textenv.scorers import DegeneracyPenalty
from textenv.scorers.weighted import ScorerWeights

__all__: list[str] = []

DATA = Path(__file__).with_name("data")


def __getattr__(env_id: str) -> EntryPoint:
    """Gives Gymnasium an env's entry point, by its id. The task's module is imported only then."""
    if env_id not in TASKS:
        raise AttributeError(env_id)
    task: Any = load_env_creator(f"textenv.{TASKS[env_id]}")
    return task if isinstance(task, EntryPoint) else EntryPoint(task)


@cache
def packaged(name: str) -> dict[str, Any]:
    """The contents of a YAML file in `data/`."""
    return yaml.safe_load((DATA / f"{name}.yaml").read_text(encoding="utf-8"))


def degeneracy_penalty(max_new_tokens: int) -> DegeneracyPenalty:
    """Asks for a word for every two tokens. Ordinary English has three for every four."""
    return DegeneracyPenalty(min_words=max(1, max_new_tokens // 2))


def with_default_weights(weights: ScorerWeights | None, defaults: Mapping[str, float]) -> ScorerWeights:
    """Fills in the weights that a dict leaves out. A list has them all."""
    return {**defaults, **(weights or {})} if isinstance(weights, Mapping | None) else weights


def with_column(
    prompts: Sequence[Prompt], name: str, candidates: Sequence[str], check: Callable[[object, str], object]
) -> list[Prompt]:
    """Copies the first of `candidates` that the prompts have to `name`. `check` gets a cell and its place."""
    columns = list(dict.fromkeys(column for prompt in prompts for column in prompt.fields))
    found = next((column for column in candidates if column in columns), None)
    if found is None:
        raise InputError(
            f"This task's reward needs a column {' or '.join(map(repr, candidates))}. "
            f"Beside the prompt, there is {', '.join(map(repr, columns)) or 'none'}."
        )
    for prompt in prompts:
        require(found in prompt.fields, f"{prompt.origin}: the row has no {found!r}.")
        check(prompt.fields[found], f"{prompt.origin}: {found!r}")
    return [replace(prompt, fields=prompt.fields | {name: prompt.fields[found]}) for prompt in prompts]
