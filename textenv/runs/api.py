"""`textenv.train`: what the training commands do, for an agent or a trainer that is a Python object."""

import hashlib
import json
import signal
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnvWrapper

from textenv import distributed
from textenv.agents.agent import Agent
from textenv.agents.callbacks import Validation
from textenv.config.keys import redact
from textenv.config.options import as_group, options_of
from textenv.config.values import read_settings
from textenv.data import Prompt
from textenv.envs.stack import AnyEnv, AnyVectorEnv, layers, tasks_of
from textenv.errors import Interrupted, require
from textenv.evaluation.api import evaluator_for
from textenv.evaluation.evaluator import EvalSettings
from textenv.lm.adapters import is_adapter_weight
from textenv.lm.export.model import ExportDtype
from textenv.lm.network import Network
from textenv.lm.sharding import local
from textenv.registry import env_ids
from textenv.runs.config import Config
from textenv.runs.jobs import AgentJob, TrainerJob, shared_prompts
from textenv.runs.run import Run
from textenv.runs.schema import TRAINERS, output_schema
from textenv.supervised.trainer import Trainer
from textenv.training import checkpoint, state
from textenv.training.budget import Budget
from textenv.training.files import PathLike
from textenv.wrappers.sb3_vec_env import as_vector_env

# These are checked by their contents, or do not bear on what a run learns.
_UNDESCRIBED = ("model", "env", "data", "prompts", "tokenizer", "tensorboard_log", "wrapped")
# Training adapts each coefficient that is given this target.
_TARGETS = (("kl_coef", "kl_target"), ("ent_coef", "ent_target"), ("ent_coef", "entropy_target"))


def train(
    agent: Agent | Trainer[Any],
    out: PathLike,
    *,
    total_timesteps: int | None = None,
    total_rollouts: int | None = None,
    total_epochs: float | None = None,
    resume: bool = False,
    accept_changes: bool = False,
    callback: BaseCallback | Sequence[BaseCallback] = (),
    eval_env: AnyEnv | None = None,
    eval: Mapping[str, Any] | None = None,
    checkpoints: Mapping[str, Any] | None = None,
    export: Literal["merged", "adapter"] = "merged",
    export_dtype: ExportDtype = "fp32",
    export_best: bool = False,
) -> dict[str, Any]:
    """Trains into a run folder as the commands do, and returns its `eval.json`.

    The budget is the run's total, so the same call starts a run, goes on with it, or finds it finished. Ctrl-C
    saves a checkpoint, and then raises `KeyboardInterrupt`.

    :param agent: an agent with its env, an `SFT`, `RewardTrainer` or `DPO`. To resume, build it as the first time.
    :param out: the run folder
    :param total_timesteps: tokens to generate
    :param total_rollouts: instead, rollouts to learn from
    :param total_epochs: instead, passes over the prompts. For a trainer, it replaces `n_epochs`.
    :param resume: go on from the folder's newest checkpoint, if it has one
    :param accept_changes: resume although the prompts or the data have changed
    :param callback: SB3 callbacks. A `Validation` with no `best_path` saves to `checkpoints/best.zip`.
    :param eval_env: an env of held-out prompts; by default the test split of the agent's own
    :param eval: the settings under `eval` on the command line, such as `n_prompts` and `perplexity_model`
    :param checkpoints: `every`, `keep` and, for an agent, `base`, as in the `Checkpoints` callback
    :param export: with LoRA, write the whole model or only the adapter
    :param export_dtype: of a whole model's weights
    :param export_best: end with the weights that `Validation` scored best, and not with the last
    """
    budget = {
        "total_timesteps": total_timesteps,
        "total_rollouts": total_rollouts,
        "total_epochs": total_epochs,
    }
    callbacks = list(callback) if isinstance(callback, Sequence) else [callback]
    if isinstance(agent, Agent):
        Budget.of(**budget)
        settings = as_group(EvalSettings, dict(eval or {}))
        config: Config = _agent_config(agent) | budget | {"eval": _described(settings), "report": {}}
        config |= {"validation": {"export_best": export_best}}
    else:
        is_trainer = isinstance(agent, tuple(TRAINERS.values()))
        advice = "For SB3's algorithms, see textenv.agents.stock.stock_agent."
        require(is_trainer, f"train takes a textenv agent or trainer, not a {type(agent).__name__}. {advice}")
        require(
            not (total_timesteps or total_rollouts or callbacks or eval_env or eval or export_best),
            "A trainer takes total_epochs as its budget, and no callback, eval_env, eval or export_best.",
        )
        if total_epochs is not None:
            require(
                total_epochs >= 1 and total_epochs % 1 == 0, "A trainer's total_epochs is a whole number."
            )
            agent.n_epochs = int(total_epochs)
        config = _trainer_config(agent)
    outputs = {"export": export, "export_dtype": export_dtype, "checkpoints": dict(checkpoints or {})}
    config = redact({"python": True, **config, **read_settings(output_schema(type(agent)), outputs)})
    try:
        with Run.open(out, config, resume, accept_changes) as run, ExitStack() as opened:
            job: AgentJob | TrainerJob
            if isinstance(agent, Agent):
                job = _agent_job(run, agent, callbacks, eval_env, settings, opened)
            else:
                job = TrainerJob(run, agent)
            job.execute()
    except Interrupted as stop:
        message, number = stop.args
        raise (KeyboardInterrupt(message) if number == signal.SIGINT else SystemExit(128 + number)) from None
    return distributed.broadcast(job.result)


def format_as_config(values: Mapping[str, Any]) -> Config:
    """Converts what `Policy.format` returns to the settings that `textenv generate` reads."""
    is_chat, system_prompt = values["chat"]
    limits = ("max_new_tokens", "stop_strings", "keep_special_tokens", "chat_template_kwargs")
    env = {name: values[name] for name in limits}
    masks = [
        {"class_path": "textenv.wrappers.vector.ActionMask", "init_args": each} for each in values["masks"]
    ]
    env |= {"stop_tokens": values["stop_ids"], "system_prompt": system_prompt}
    return {"as_chat": is_chat, "env": env, "wrappers": masks}


def _agent_job(
    run: Run,
    agent: Agent,
    callbacks: Sequence[BaseCallback],
    eval_env: AnyEnv | None,
    settings: EvalSettings,
    opened: ExitStack,
) -> AgentJob:
    validations = [each for each in callbacks if isinstance(each, Validation) and each.best_path is None]
    has_best = len(validations) == 1
    is_needed = run.config["validation"]["export_best"]
    require(has_best or not is_needed, "export_best needs one Validation callback, with no best_path.")
    if has_best:
        validations[0].best_path, validations[0].base = run.folder.best, run.config["checkpoints"]["base"]
        opened.callback(setattr, validations[0], "best_path", None)

    require(
        agent.policy.has_reference or not agent.policy.updates,
        "This agent has trained without keeping its starting weights, which a run is measured against. "
        "Export it, and build a new agent from the export.",
    )
    start = _fingerprint(agent.policy.reference())
    if run.checkpoint:
        noted = checkpoint.values_of(run.checkpoint)["training"]["notes"]["start"]
        is_same = distributed.rank() > 0 or noted == start
        require(
            is_same, f"{run.folder.path} was started from other weights. Build the agent as the first time."
        )
        agent.restore(run.checkpoint)
    else:
        agent.num_timesteps = agent._episode_num = agent.n_rollouts = 0
        agent.notes = {"start": start}

    prompts = [prompt for task in agent.source.env.tasks[:1] for prompt in task.prompts]
    rebuilt = None if eval_env else _held_out_env(agent, prompts, settings.split, opened)
    envs = rebuilt or as_vector_env(eval_env or agent.source.env.played)
    evaluator = evaluator_for(envs, agent.policy.lm, settings, agent.seed or 0, str(agent.device))
    return AgentJob(run, agent, prompts, evaluator, callbacks, has_split=rebuilt is not None)


def _held_out_env(
    agent: Agent, prompts: Sequence[Prompt], split: str, opened: ExitStack
) -> AnyVectorEnv | None:
    """Builds the agent's env again for `split`. Returns None if that holds nothing out."""
    own = agent.source.env.played
    require(
        agent.source.env.tasks,
        "The env's rows are in other processes. Pass eval_env, made with gym.make_vec.",
    )
    envs = None
    # A vector of single envs has no spec of its own.
    if spec := next(filter(None, (getattr(layer, "spec", None) for layer in layers(own))), None):
        rows, mode = (1, "sync") if spec.additional_wrappers else (own.num_envs, None)
        with suppress(ValueError, gym.error.Error):  # It cannot be split, or a wrapper cannot be built again.
            envs = opened.enter_context(closing(gym.make_vec(spec, rows, mode, split=split)))
    lost = _wrappers(own).keys() - _wrappers(envs) if envs else _wrappers(own)
    require(
        not lost,
        f"The env cannot be built again for evaluation with {', '.join(sorted(lost))}. Pass eval_env.",
    )
    return envs if envs and not shared_prompts(prompts, tasks_of(envs)[0].prompts) else None


def _wrappers(envs: AnyVectorEnv) -> dict[str, list[Any]]:
    """Returns, by class name, the arguments that each wrapper has recorded. Gymnasium's checkers are left out."""
    found: dict[str, list[Any]] = {}
    for layer in layers(envs):
        is_wrapper = isinstance(layer, gym.Wrapper | gym.vector.VectorWrapper | VecEnvWrapper)
        if is_wrapper and not isinstance(layer, gym.wrappers.OrderEnforcing | gym.wrappers.PassiveEnvChecker):
            arguments = vars(layer).get("_arguments") or vars(layer).get("_saved_kwargs")
            found.setdefault(type(layer).__name__, []).append(arguments)
    return found


def _agent_config(agent: Agent) -> Config:
    """Describes the agent and its env in the keys of a config. Nothing is ever built from it."""
    config = format_as_config(agent.policy.format())
    spec = getattr(agent.source.env.layers[-1], "spec", None)
    given = {name: value for name, value in (spec.kwargs if spec else {}).items() if name not in _UNDESCRIBED}
    env = {"id": spec.id if spec and spec.id in env_ids() else "TextGen-v0", **given, **config["env"]}
    tasks = agent.source.env.tasks
    options = _options_of(agent) | {"n_envs": agent.all_rows}
    if first := agent.notes.get("run", {}).get("config", {}).get("agent"):
        # Training has adapted these, so the run's own are those that it began with.
        adapted = [name for name, target in _TARGETS if options.get(target) is not None and name in first]
        options |= {name: first[name] for name in adapted}
    cls = type(agent)
    return {
        "model": _name_of(agent.policy.lm),
        "prompts": None,
        "algo": cls.__name__.lower() if cls.__module__.startswith("textenv.") else _described(cls),
        "seed": options.pop("seed"),
        "as_chat": config["as_chat"] or (bool(tasks) and all(prompt.messages for prompt in tasks[0].prompts)),
        "wrappers": _described(config["wrappers"]),
        "wrappers_used": _described(list(_wrappers(agent.source.env.played).items())),
        "env": _described(env),
        "agent": options,
    }


def _trainer_config(trainer: Trainer[Any]) -> Config:
    return {
        "command": next(name for name, cls in TRAINERS.items() if isinstance(trainer, cls)),
        "model": _name_of(trainer.network),
        **_options_of(trainer),
        "as_chat": trainer.as_chat or trainer.has_only_chats,
    }


def _options_of(owner: Any) -> Config:
    names = [name for name in options_of(type(owner)) if name not in _UNDESCRIBED and hasattr(owner, name)]
    return {name: _described(getattr(owner, name)) for name in names}


def _described(value: Any) -> Any:
    """Converts a setting to JSON. Code and other objects are given by name, since a `repr` may hold a key."""

    def name_of(other: Any) -> str:
        named = other if hasattr(other, "__qualname__") else type(other)
        return str(other) if isinstance(other, torch.device) else f"{named.__module__}:{named.__qualname__}"

    return json.loads(json.dumps(state.plain(value), default=name_of, skipkeys=True))


def _name_of(network: Network) -> str:
    name = network.model.config.name_or_path
    return str(Path(name).resolve()) if name and Path(name).exists() else name or type(network.model).__name__


def _fingerprint(network: Network) -> str:
    """Hashes the first row of each matrix, which tells models apart without reading all of their weights."""
    digest = hashlib.sha256()
    for name, weight in network.named_parameters():
        if weight.ndim == 2 and not is_adapter_weight(name):
            digest.update(local(weight)[:1].detach().float().cpu().numpy().tobytes())
    return digest.hexdigest()
