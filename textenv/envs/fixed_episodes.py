"""Episodes of turns that are the same each time, so that models and checkpoints can be compared on them."""

from dataclasses import fields

from textenv.data import Prompt
from textenv.envs.task import Task
from textenv.envs.turn_batch import SEEDS, SeededPrompt
from textenv.envs.turns_task import TurnsTask

# Above those of training and of the test split.
VALIDATION_SEEDS = 2 * SEEDS


def has_no_prompts(task: Task) -> bool:
    """Whether an environment makes each episode from a seed alone."""
    return isinstance(task, TurnsTask) and not task.has_rows


def fixed_episodes(task: Task, count: int, first_seed: int | None = None) -> list[Prompt]:
    """The task's prompts, or `count` episodes if it has none. With turns, each carries its environment's seed.

    :param first_seed: by default the first of the task's split
    """
    if not isinstance(task, TurnsTask):
        return task.prompts
    if first_seed is None:
        first_seed = SEEDS if task.is_held_out else 0
    prompts = task.prompts if task.has_rows else task.prompts * count
    return [seeded(prompt, seed) for seed, prompt in enumerate(prompts, first_seed)]


def seeded(prompt: Prompt, seed: int) -> SeededPrompt:
    return SeededPrompt(**{field.name: getattr(prompt, field.name) for field in fields(Prompt)}, seed=seed)
