"""Makes a task into the two entry points that Gymnasium calls."""

import importlib
from dataclasses import dataclass
from typing import Any

from gymnasium.vector import AutoresetMode

from textenv.config.options import check_options
from textenv.envs.single import TextGenEnv
from textenv.envs.task import Task
from textenv.envs.vector import TextGenVectorEnv
from textenv.registry import module_of


@dataclass(frozen=True)
class EntryPoint:
    """`gym.make` calls it without `num_envs`, and `gym.make_vec` with."""

    task_class: type[Task]

    def __call__(
        self, num_envs: int | None = None, render_mode: str | None = None, **options: Any
    ) -> TextGenEnv | TextGenVectorEnv:
        mode = AutoresetMode.NEXT_STEP
        if num_envs is not None:
            mode = options.pop("autoreset_mode", mode)
        check_options(self.task_class, options)
        task = self.task_class(**options)
        if num_envs is None:
            return TextGenEnv(task, render_mode)
        return TextGenVectorEnv(task, num_envs, mode, render_mode)


def task_class(env_id: str) -> type[Task]:
    return importlib.import_module(module_of(env_id)).make.task_class
