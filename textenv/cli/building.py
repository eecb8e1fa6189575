"""Builds the envs, the agent and the evaluator that a config describes."""

from typing import Any

from gymnasium.vector import VectorEnv

from textenv.agents.agent import DEFAULT_ENVS, Agent
from textenv.cli import names
from textenv.cli.config import Config
from textenv.errors import require
from textenv.evaluation.evaluator import EvalSettings, Evaluator
from textenv.lm.loading import load_tokenizer, stop_ids_of
from textenv.options import as_group
from textenv.task import Task
from textenv.tasks.entry_points import task_class
from textenv.vector_env import TextGenVectorEnv
from textenv.wrappers.kl_penalty import KLCharge


class Builder:
    """The tokenizer and the scorers are loaded once, for training and evaluation alike."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self._options: dict[str, Any] = {name: value for name, value in config["env"].items() if name != "id"}
        self.tokenizer = load_tokenizer(self._options["tokenizer"] or config["model"])
        own_stops = stop_ids_of(config["model"], len(self.tokenizer))
        self._options |= {
            "tokenizer": self.tokenizer,
            "prompts": config["prompts"],
            "scorer": names.scorers(self._options["scorer"]),
            "stop_tokens": [*self._options["stop_tokens"], *own_stops],
        }

    def agent(self) -> Agent:
        config = self.config
        task = self._task(self._options["split"])
        require(
            task.scorers.weights or config["wrappers"],
            "There is no reward. Set env.scorer, as in file.py:function.",
        )
        rows = config["agent"]["n_envs"]
        envs = self._envs(task, DEFAULT_ENVS if rows is None else rows, training=True)
        agent_class = names.algorithm(config["algo"])
        return agent_class(
            config["model"], envs, tokenizer=self.tokenizer, seed=config["seed"], **config["agent"]
        )

    def evaluator(self) -> Evaluator:
        settings = as_group(EvalSettings, self.config["eval"])
        task = self._task(settings.split)
        return Evaluator(
            task,
            lambda rows: self._envs(task, rows),
            settings,
            self.config["seed"],
            self.config["agent"]["device"],
        )

    def _task(self, split: str) -> Task:
        options: dict[str, Any] = self._options | {"split": split}
        return task_class(self.config["env"]["id"])(**options)

    def _envs(self, task: Task, rows: int, training: bool = False) -> VectorEnv[Any, Any, Any]:
        envs: Any = TextGenVectorEnv(task, rows)
        for spec in self.config["wrappers"]:
            wrapped = names.built(spec, envs)
            # Evaluation measures KL by itself.
            envs = envs if isinstance(wrapped, KLCharge) and not training else wrapped
        return envs
