"""Builds the envs, the agent and the evaluator that a config describes."""

import copy
import json
import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from textenv import distributed
from textenv.agents.agent import Agent
from textenv.agents.callbacks import Validation, WeightsAndBiases
from textenv.cli import moved_base, names, references, turn_options
from textenv.cli.config import Config
from textenv.cli.resuming import MACHINE_OPTIONS
from textenv.cli.signals import unwinding_on_sigterm
from textenv.config.importing import each_file_once
from textenv.config.options import as_group, options_of
from textenv.core.batching import even_rows
from textenv.data import Prompt
from textenv.envs.entry_point import task_class
from textenv.envs.fixed_episodes import has_no_prompts
from textenv.envs.stack import AnyVectorEnv
from textenv.envs.task import Task
from textenv.envs.turns_task import TurnsTask
from textenv.envs.vector import TextGenVectorEnv
from textenv.errors import require
from textenv.evaluation.evaluator import EvalSettings, Evaluator
from textenv.lm.loading import load_classifier, load_tokenizer, stop_ids_of
from textenv.rollouts.envs import own_rows
from textenv.wrappers.kl_penalty import KLPenaltyBase

AGENT_MACHINE_OPTIONS = (*MACHINE_OPTIONS, "verbose", "engine", "max_lag")


class Builder:
    """The tokenizer and the scorers are loaded once, for training and evaluation alike.

    Use it in a `with` block, whose end closes every env and tool that it has made.
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        self._options: dict[str, Any] = {name: value for name, value in config["env"].items() if name != "id"}
        self.tokenizer = load_tokenizer(self._options["tokenizer"] or config["model"])
        own_stops = stop_ids_of(config["model"], self.tokenizer)
        self.training_prompts: list[Prompt] = []
        self._validation_task: Task | None = None
        if self._options.get("reward_model"):
            self._options["reward_model"] = load_classifier(self._options["reward_model"])
        self._options |= {
            "tokenizer": self.tokenizer,
            "prompts": config["prompts"],
            "stop_tokens": [*self._options["stop_tokens"], *own_stops],
        }
        with ExitStack() as opened, each_file_once():
            if issubclass(task_class(config["env"]["id"]), TurnsTask):
                opened.enter_context(unwinding_on_sigterm())
            self._options["scorer"] = names.scorers(self._options["scorer"])
            self._options |= turn_options.resolved(self._options, opened)
            self._opened = opened.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._opened.close()

    def agent(self, checkpoint: Path | None = None) -> Agent:
        """A new one, or the one that `checkpoint` holds, on the config's env."""
        config = self.config
        task = self.task(self._options["split"])
        agent_class = names.algorithm(config["algo"])
        require(
            has_reward(task) or config["wrappers"] or not agent_class.learns_from_reward,
            "There is no reward. Set env.scorer, as in file.py:function.",
        )
        require(
            config.get("total_epochs") is None or not has_no_prompts(task),
            "total_epochs counts passes over the prompts, and this env has none. Set total_rollouts instead.",
        )
        self.training_prompts = task.prompts
        self._validation_task = _set_aside(task, config["validation"]["n_prompts"])
        envs = self.envs(task, own_rows(config["agent"]["n_envs"]), training=True)
        if checkpoint is not None:
            # Only these: the checkpoint has the others as they are now, and training adapts some.
            changed = {
                name: config["agent"][name] for name in AGENT_MACHINE_OPTIONS if name in config["agent"]
            }
            # And those with files, which may have moved. The checkpoint holds the critic's itself.
            with_files = {name.partition(".")[0] for name in references.paths_in(config["agent"])}
            for name in (with_files | {"pretrain"}) & config["agent"].keys() - {"critic"}:
                changed[name] = config["agent"][name]
            agent = agent_class.load(
                checkpoint, envs, base=moved_base.place_of(checkpoint, config["model"]), **changed
            )
            agent.policy.lm.model.config.name_or_path = config["model"]
            moved_base.rename_base(agent.policy.lm, config["model"])
            return agent
        options = {"tokenizer": self.tokenizer, "seed": config["seed"], **config["agent"]}
        return agent_class(config["model"], envs, **options)

    def callbacks(self, best_path: Path) -> list[BaseCallback]:
        """Call it after `agent`, which sets the validation prompts aside."""
        config = self.config
        task = self._validation_task
        built = [names.built(spec) for spec in config["callbacks"]]
        for each in built:
            is_callback = isinstance(each, BaseCallback)
            require(is_callback, f"callbacks holds {each!r}, which is not an SB3 callback.")
        if config["wandb"] is not None:
            require("project" in config["wandb"], "Name the project: --wandb.project NAME.")
            built.append(WeightsAndBiases(**{"config": config} | config["wandb"]))
        parameters = options_of(Validation)
        options = {name: value for name, value in config["validation"].items() if name in parameters}
        if task is not None:
            count = len(task.prompts)
            if has_no_prompts(task):
                count = options["n_episodes"] = config["validation"]["n_prompts"]
            rows = even_rows(math.ceil(count / distributed.size()), config["eval"]["batch_size"])
            options["base"] = config["checkpoints"]["base"]
            return [*built, Validation(self.envs(task, rows), best_path=best_path, **options)]
        asked = [name for name, value in options.items() if value != parameters[name].default]
        require(
            not (asked or config["validation"]["export_best"]),
            "Validation is off, so its other settings would do nothing. Set validation.n_prompts.",
        )
        return built

    def evaluator(self) -> Evaluator:
        settings = as_group(EvalSettings, self.config["eval"])
        task = self.task(settings.split)
        device = self.config["agent"]["device"]
        return Evaluator(task, lambda rows: self.envs(task, rows), settings, self.config["seed"], device)

    def task(self, split: str) -> Task:
        options: dict[str, Any] = self._options | {"split": split}
        return task_class(self.config["env"]["id"])(**options)

    def envs(self, task: Task, rows: int, training: bool = False) -> AnyVectorEnv:
        envs: AnyVectorEnv = TextGenVectorEnv(task, rows)
        self._opened.callback(envs.close)
        for spec in self.config["wrappers"]:
            wrapped = names.built(spec, envs)
            # Evaluation measures KL by itself.
            envs = envs if isinstance(wrapped, KLPenaltyBase) and not training else wrapped
        return envs


def has_reward(task: Task) -> bool:
    return bool(task.scorers.weights) or (isinstance(task, TurnsTask) and task.has_environment)


def _set_aside(task: Task, count: int) -> Task | None:
    """Moves `count` distinct prompts, the same in every run, from `task` to a copy of it."""
    if count == 0:
        return None
    if has_no_prompts(task):  # Validation has seeds of its own.
        require(count > 0, f"validation.n_prompts must be at least 0, not {count}.")
        return task
    # An environment's rows have no ids until it has read them.
    keys = [
        ids or json.dumps([prompt.content, prompt.fields], default=str)
        for prompt, ids in zip(task.prompts, task.prompt_ids, strict=True)
    ]
    distinct = list(dict.fromkeys(keys))
    most = len(distinct) - 1
    require(0 < count <= most, f"validation.n_prompts must be from 0 to {most}, not {count}.")
    chosen = {distinct[index] for index in np.random.default_rng(0).permutation(len(distinct))[:count]}
    aside = copy.copy(task)
    rows = list(zip(keys, task.prompts, task.prompt_ids, strict=True))
    for owner, wanted in ((aside, True), (task, False)):
        owner.prompts = [prompt for key, prompt, _ in rows if (key in chosen) == wanted]
        owner.prompt_ids = [ids for key, _, ids in rows if (key in chosen) == wanted]
    return aside
