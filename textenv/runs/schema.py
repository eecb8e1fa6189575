"""The settings of each command that trains, put together from the options of the classes that it builds."""

import dataclasses
import inspect
from collections.abc import Collection, Mapping
from typing import Any, Literal

from textenv import agents
from textenv.agents.agent import Agent
from textenv.agents.callbacks import Checkpoints, Validation
from textenv.agents.stock import PREFIX, stock_agent
from textenv.config.importing import ALGORITHMS, imported, is_ours
from textenv.config.options import REQUIRED, Option, options_of
from textenv.data import PromptSource
from textenv.envs.env import task_class
from textenv.errors import require, require_choice
from textenv.evaluation.callback import Report
from textenv.evaluation.evaluator import EvalSettings
from textenv.lm.export.model import ExportDtype
from textenv.lm.loading import ModelSource
from textenv.supervised import DPO, SFT, RewardTrainer
from textenv.training.checkpoint import CheckpointFolder

Schema = dict[str, Option]

DEFAULT_ENV, DEFAULT_ALGORITHM = "TextGen-v0", "ppo"
# An agent's arguments that a command gives it, and that its `agent` block so lacks.
SET_BY_COMMAND = ("model", "env", "tokenizer", "seed", "tensorboard_log")
TRAINERS: dict[str, type[Any]] = {"sft": SFT, "train-reward": RewardTrainer, "dpo": DPO}

TOP_OPTIONS: Schema = {
    "model": Option(ModelSource, "distilbert/distilgpt2", "a hub name or a folder"),
    "prompts": Option(list[str | Any] | PromptSource, None, "a file or a list; by default the env's own"),
    "algo": Option(
        str, DEFAULT_ALGORITHM, f"{', '.join(ALGORITHMS)}, sb3:NAME, or the import path of your own"
    ),
    "seed": Option(int, 0, "the same seed gives the same run", {"ge": 0}),
    "total_timesteps": Option(int | None, 20_000, "tokens to generate in training"),
    "total_rollouts": Option(int, None, "instead, rollouts to learn from"),
    "total_epochs": Option(float, None, "instead, passes over the prompts"),
    "wrappers": Option(list[Any], [], "vector wrappers, innermost first: each class_path and init_args"),
    "callbacks": Option(list[Any], [], "SB3 callbacks: each class_path and init_args"),
    "wandb": Option(dict[str, Any], None, "arguments of wandb.init, to log there too: {project: NAME}"),
}
_VALIDATION_OPTIONS: Schema = {
    "n_prompts": Option(int, 0, "training prompts to set aside, or episodes to play; 0 is off", {"ge": 0}),
    "export_best": Option(bool, False, "export and evaluate the best weights, not the last"),
}


def train_schema(env: Mapping[str, Any], agent_class: type[Agent]) -> Schema:
    """The settings of `textenv train`, which depend on the ids in the `env` block and on the algorithm."""
    # A command keeps the starting model anyway, to evaluate it, so measuring the KL costs little.
    agent = _options(agent_class, SET_BY_COMMAND, measure_kl=True)
    blocks = {
        "env": _env_schema(env, ["prompts"], tokenizer=None, split="train"),
        "agent": agent,
        "report": _options(Report, ["folder", "settings"]),
        "validation": _VALIDATION_OPTIONS | _options(Validation, ["env", "best_path", "n_episodes", "base"]),
        "eval": _options(EvalSettings),
    }
    return TOP_OPTIONS | _blocks(blocks) | output_schema(agent_class)


def trainer_schema(command: str) -> Schema:
    """The settings of a command in `TRAINERS`."""
    schema = _options(TRAINERS[command], ["tensorboard_log"], seed=0)
    # It may also be the class_path of a function that returns the rows.
    schema["data"] = dataclasses.replace(schema["data"], annotation=PromptSource | Any)
    return schema | output_schema(TRAINERS[command])


def output_schema(trained: type) -> Schema:
    """The settings for what a run of this class of agent or trainer saves."""
    if issubclass(trained, Agent):
        checkpoints = _options(Checkpoints, ["folder"], base=None)
    else:
        checkpoints = _options(CheckpointFolder, ["folder"], every=500)
    return _blocks({"checkpoints": checkpoints}) | {
        "export": Option(Literal["merged", "adapter"], "merged", "with LoRA, the whole model or the adapter"),
        "export_dtype": Option(ExportDtype, "fp32", "of a whole model; 'base' is the starting model's"),
    }


def algorithm(name: str, imports_code: bool = True) -> type[Agent]:
    """The agent class that `algo` names. Without `imports_code`, `PolicyGradient` stands in for a user's own."""
    if name.lower().startswith(PREFIX):
        return stock_agent(name)
    if "." not in name and ":" not in name:
        require_choice("algorithm", name.lower(), ALGORITHMS)
        return getattr(agents, ALGORITHMS[name.lower()])
    found = imported(name) if imports_code or is_ours(name) else agents.PolicyGradient
    is_agent = inspect.isclass(found) and issubclass(found, Agent)
    require(is_agent, f"{name} is not a subclass of a textenv agent.")
    return found


def _env_schema(env: Any, without: Collection[str], **defaults: Any) -> Schema:
    """The settings of an env's block. In a mix, each task is a block of its own id's options."""
    env = env if isinstance(env, dict) else {}
    options = _options(task_class(str(env.get("id") or DEFAULT_ENV)), without, **defaults)
    if "tasks" in options and isinstance(env.get("tasks"), dict):
        weight = {"weight": Option(float, 1.0, "how often the task is drawn, against the others", {"gt": 0})}
        # A task that does not set one of the mix's own options takes the mix's value, and not a default.
        tasks = {
            str(name): weight | _env_schema(task, options.keys() - (task or ()))
            for name, task in env["tasks"].items()
        }
        options |= _blocks({"tasks": _blocks(tasks)})
    return {"id": Option(str, DEFAULT_ENV, "see `textenv list`")} | options


def _blocks(blocks: Mapping[str, Schema]) -> Schema:
    return {name: Option(Any, REQUIRED, fields=fields) for name, fields in blocks.items()}


def _options(cls: type, without: Collection[str] = (), **defaults: Any) -> Schema:
    """The options of `cls`, less those that the command sets itself, and with the command's defaults."""
    return {
        name: dataclasses.replace(declared, default=defaults.get(name, declared.default))
        for name, declared in options_of(cls).items()
        if name not in without
    }
