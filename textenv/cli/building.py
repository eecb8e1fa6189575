"""Builds the envs, the agent and the evaluator that a config describes."""

import functools
import inspect
import math
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from stable_baselines3.common.callbacks import BaseCallback

from textenv import distributed
from textenv.agents.agent import Agent
from textenv.agents.callbacks import Validation, WeightsAndBiases
from textenv.cli import opening
from textenv.config.importing import built, built_scorers, each_file_once, is_spec, with_arguments
from textenv.config.keys import expand_environment, redact
from textenv.config.options import as_group, check_options, options_of
from textenv.core.batching import even_rows
from textenv.data import Prompt
from textenv.envs.env import TextGenVectorEnv, task_class
from textenv.envs.stack import AnyVectorEnv
from textenv.envs.task import Task
from textenv.errors import require
from textenv.evaluation.evaluator import EvalSettings, Evaluator
from textenv.lm.loading import load_classifier, load_tokenizer, stop_ids_of
from textenv.rollouts.env_handle import default_rows
from textenv.runs import references, schema
from textenv.runs.config import Config
from textenv.runs.run import AGENT_MACHINE_OPTIONS, exit_as_error
from textenv.runs.signals import unwinding_on_sigterm
from textenv.turns.session import close_quietly
from textenv.turns.tools import Tool


class Builder:
    """The tokenizer and the scorers are loaded once, for training and evaluation alike.

    Use it in a `with` block, whose end closes every env and tool that it has made.
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        env = dict(config["env"])
        self._task_class = task_class(env.pop("id"))
        if config["prompts"] is not None:
            env["prompts"] = config["prompts"]
        check_options(self._task_class, env)
        self.tokenizer = env["tokenizer"] = load_tokenizer(env["tokenizer"] or config["model"])
        env["stop_tokens"] = [*env["stop_tokens"], *stop_ids_of(config["model"], self.tokenizer)]
        self.training_prompts: list[Prompt] = []
        self._validation_task: Task | None = None
        with ExitStack() as opened, each_file_once():
            opened.enter_context(exit_as_error())
            if self._task_class.has_turns:
                opened.enter_context(unwinding_on_sigterm())
            self._options = _built_options(expand_environment(env), opened)
            self._opened = opened.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._opened.__exit__(*error)

    def agent(self, checkpoint: Path | None = None) -> Agent:
        """Builds a new agent, or loads the one that `checkpoint` holds, on the config's env."""
        config = self.config
        task = self.task()
        agent_class = schema.algorithm(config["algo"])
        require(
            task.has_reward or config["wrappers"] or not agent_class.learns_from_reward,
            "There is no reward. Set env.scorer, as in file.py:function.",
        )
        require(
            config.get("total_epochs") is None or task.has_rows,
            "total_epochs counts passes over the prompts, and this env has none. Set total_rollouts instead.",
        )
        self.training_prompts = task.prompts
        if count := config["validation"]["n_prompts"]:
            self._validation_task = task.set_aside(count)
        envs = self.envs(task, default_rows(config["agent"]["n_envs"], config["agent"].get("group_size")))
        options = expand_environment(config["agent"])
        if checkpoint is not None:
            # The checkpoint has the other options as training left them. It has no keys, and files may have moved.
            settings = references.settings_in(options).values()
            with_files = {each.name.partition(".")[0] for each in settings if each.file} - {"critic"}
            changed = {
                name: value
                for name, value in options.items()
                if name in (*AGENT_MACHINE_OPTIONS, *with_files, "pretrain") or value != config["agent"][name]
            }
            agent = agent_class.load(
                checkpoint, envs, base=opening.place_of(checkpoint, config["model"]), **changed
            )
            agent.policy.lm.model.config.name_or_path = config["model"]
            opening.rename_base(agent.policy.lm, config["model"])
            return agent
        return agent_class(config["model"], envs, tokenizer=self.tokenizer, seed=config["seed"], **options)

    def callbacks(self, best_path: Path) -> list[BaseCallback]:
        """Builds the callbacks. Call it after `agent`, which sets the validation prompts aside."""
        config = self.config
        task = self._validation_task
        callbacks = [built(spec) for spec in config["callbacks"]]
        for each in callbacks:
            is_callback = isinstance(each, BaseCallback)
            require(is_callback, f"callbacks holds {each!r}, which is not an SB3 callback.")
        if config["wandb"] is not None:
            require("project" in config["wandb"], "Name the project: --wandb.project NAME.")
            callbacks.append(
                WeightsAndBiases(**{"config": redact(config)} | expand_environment(config["wandb"]))
            )
        parameters = options_of(Validation)
        options = {name: value for name, value in config["validation"].items() if name in parameters}
        if task is not None:
            count = len(task.prompts)
            if not task.has_rows:
                count = options["n_episodes"] = config["validation"]["n_prompts"]
            rows = even_rows(math.ceil(count / distributed.size()), config["eval"]["batch_size"])
            options["base"] = config["checkpoints"]["base"]
            return [*callbacks, Validation(self.envs(task, rows), best_path=best_path, **options)]
        asked = [name for name, value in options.items() if value != parameters[name].default]
        require(
            not (asked or config["validation"]["export_best"]),
            "Validation is off, so its other settings would do nothing. Set validation.n_prompts.",
        )
        return callbacks

    def evaluator(self) -> Evaluator:
        settings = as_group(EvalSettings, self.config["eval"])
        task = self.task(settings.split)
        device = self.config["agent"]["device"]
        return Evaluator(task, lambda rows: self.envs(task, rows), settings, self.config["seed"], device)

    def task(self, split: str | None = None) -> Task:
        """Builds the env's task, by default on the split that it trains on."""
        options: Config = self._options | {"split": split or self._options["split"]}
        return self._task_class(**options)

    def envs(self, task: Task, rows: int) -> AnyVectorEnv:
        envs: AnyVectorEnv = TextGenVectorEnv(task, rows)
        self._opened.callback(envs.close)
        for spec in self.config["wrappers"]:
            envs = built(spec, envs)
        return envs


def _built_options(options: Config, opened: ExitStack) -> Config:
    """Returns the options of an env, or of a task in a mix, with the objects that they name in place."""
    builders: dict[str, Callable[[Any], Any]] = {
        "reward_model": load_classifier,
        "scorer": built_scorers,
        "environment": _factory,
        "environment_factory": _factory,
        "tools": lambda specs: [tool for spec in specs for tool in _tools(spec, opened)],
        "program": _program,
        "tasks": lambda tasks: {name: _built_options(task, opened) for name, task in tasks.items()},
    }
    return options | {name: build(options[name]) for name, build in builders.items() if options.get(name)}


def _factory(spec: Any) -> Any:
    """Returns something that makes one environment each time it is called, or a dict of those by name."""
    if isinstance(spec, dict) and not is_spec(spec):
        return {str(name): _factory(each) for name, each in spec.items()}
    target, arguments = with_arguments(spec)
    if not (arguments or (isinstance(spec, dict) and "init_args" in spec)):
        return target
    factory = functools.partial(target, **arguments)
    if inspect.isclass(target):
        return factory
    # A function returns either a factory, as `from_gymnasium` does, or an environment.
    made = factory()
    if inspect.isclass(made) or not hasattr(made, "reset"):
        return made
    if callable(getattr(made, "close", None)):
        close_quietly(made.close, type(made).__name__)
    return factory


def _program(spec: Any) -> Any:
    if isinstance(spec, list):  # A command.
        return spec
    function, arguments = with_arguments(spec, partial=True)
    return functools.partial(function, **arguments) if arguments else function


def _tools(spec: Any, opened: ExitStack) -> list[Any]:
    """Builds the tools that one spec names. They may start a server before any env exists to close it."""
    found = built(spec)
    tools = list(found) if isinstance(found, list | tuple) else [found]
    for tool in tools:
        if isinstance(tool, Tool) and tool.close:
            opened.callback(close_quietly, tool.close, f"The tool {tool.name}")
    return tools
