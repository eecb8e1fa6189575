"""Saves an agent, and builds it again.

A checkpoint holds the starting model and, apart from it, the trained weights. Loading is therefore an
ordinary construction followed by a copy, and the reference stays the model that the run began with.
It may name the starting model instead, whose files are then linked into the place of the missing ones.
"""

import dataclasses
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

import gymnasium as gym
import torch
from transformers import PreTrainedModel

import textenv
from textenv import distributed
from textenv.agents.critic import Critic
from textenv.config.options import as_group
from textenv.core.prompt_format import PromptFormat
from textenv.core.stop_rules import StopRules
from textenv.core.token_mask import TokenMask
from textenv.envs.stack import EnvSource
from textenv.errors import InputError, require
from textenv.lm import tying
from textenv.lm.adapters import is_kept_to_updates, keep_to_updates, with_saved_adapter
from textenv.lm.loading import load_generator, load_tokenizer
from textenv.lm.model import LanguageModel
from textenv.lm.origin import Origin
from textenv.lm.sharding import loading_for
from textenv.training import checkpoint, state
from textenv.training.files import PathLike

if TYPE_CHECKING:
    from textenv.agents.actor_critic import ActorCritic
    from textenv.agents.agent import Agent

AgentType = TypeVar("AgentType", bound="Agent")
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


def save(agent: "Agent", path: PathLike, base: bool | None) -> None:
    _check_path(path)
    policy = agent.policy
    settings, functions = state.settings_of(agent)
    training, tensors = agent.training_state()
    training = state.take_tensors(training, tensors)
    values = {
        "textenv": textenv.__version__,
        "algorithm": type(agent).__name__,
        "model_name": policy.lm.model.config.name_or_path,
        "settings": settings,
        "function_settings": functions,
        "env_id": agent.env_id,
        "n_envs": agent.all_rows if agent.env_id else None,
        "max_new_tokens": policy.rules.max_new_tokens,
        "stop_ids": sorted(policy.rules.stop_ids),
        "stop_strings": policy.rules.stop_strings,
        "chat": [policy.prompt_format.is_chat, policy.prompt_format.system_prompt],
        "chat_template_kwargs": policy.prompt_format.chat_template_kwargs,
        "keep_special_tokens": policy.rules.keep_special_tokens,
        "adapter_name": policy.lm.adapter_name,
        "adapter_extras": policy.lm.has_adapter and not is_kept_to_updates(policy.lm.model),
        "masks": [mask.settings for mask in policy.masks],
        "observation_width": policy.observation_width,
        "has_reference": policy.has_reference,
        "training": training,
    }
    start = policy.reference() if policy.has_reference else policy.lm
    start.origin = policy.lm.origin  # `load` learns it only after the reference is made.
    values["base"] = _named_base(start, Path(path), base)
    values["base_dtype"] = str(policy.lm.base_dtype).removeprefix("torch.")
    values["tied_weights"] = tying.tied_names(start.outline().plain_model(merge=False, dtype=None))
    critic = None
    if policy.critic is not None and cast("ActorCritic", agent).critic.model is not None:
        critic = policy.critic

    def save_models(folder: Path) -> None:
        start.save_as_is(folder / "model", folder / "adapter", base=values["base"] is None)
        if critic is not None:
            critic.save_as_is(folder / "critic")

    checkpoint.write(path, values, tensors, save_models)


def load(
    cls: type[AgentType],
    path: PathLike,
    env: EnvSource,
    device: str,
    changed: dict[str, Any],
    base: PathLike | None,
) -> AgentType:
    _check_path(path)
    with checkpoint.read(path) as (values, tensors, folder):
        require("trainer_format" not in values, f"{path} is a trainer's checkpoint. Use its `restore`.")
        saved_as = values["algorithm"]
        require(saved_as == cls.__name__, f"{path} was saved by {saved_as}. Load it with {saved_as}.load.")
        tokenizer = load_tokenizer(folder / "model")
        settings = values["settings"] | {name: _not_stored(name) for name in values["function_settings"]}
        # Only an id that is already registered: "module:id" would import what the file names.
        if env is None and (known := (values["env_id"] or "").rpartition(":")[2]) in gym.registry:
            env = known
            settings["n_envs"] = values["n_envs"]
        settings |= changed
        origin = None
        if values.get("base"):
            origin = Origin.find(values["base"], Path(path), base)
            origin.link_into(folder / "model")
        require(origin or base is None, f"{path} holds its starting model, so leave `base` out.")
        weights = settings.get("weights", "fp32")
        with loading_for(settings.get("sharding", "none"), weights):
            model = load_generator(folder / "model", weights)
        if "tied_weights" in values:
            tying.tie_as(model, values["tied_weights"])
        # Only a label, for reports: nothing is loaded from it.
        cast(PreTrainedModel, model).config.name_or_path = values.get("model_name", "")
        cast(PreTrainedModel, model).name_or_path = ""  # The folder is about to go.
        if (folder / "adapter").is_dir():
            name = values.get("adapter_name", "default")
            model = with_saved_adapter(model, str(folder / "adapter"), name, base_is_changed=True)
            if not values.get("adapter_extras"):
                keep_to_updates(model)
            if origin:
                cast(Any, model).active_peft_config.base_model_name_or_path = origin.name
        critic = as_group(Critic, settings.get("critic"))
        if (folder / "critic").is_dir():
            settings["critic"] = dataclasses.replace(critic, model=folder / "critic")
        else:
            require(critic is None or critic.model is None, f"{path} holds no network for critic.model.")
        agent = cls(model, env, tokenizer=tokenizer, device=device, **settings)
        agent.policy.lm.base_dtype = _DTYPES.get(values.get("base_dtype", ""), torch.float32)
        if origin:
            agent.policy.lm.origin = origin
        if critic is not None:
            cast("ActorCritic", agent).critic = critic
        require(
            values["has_reference"] or not (agent.policy.has_reference and values["training"]["updates"]),
            f"{path} was trained with no KL term to its starting weights, so it does not hold them. "
            "Load it with kl_coef=0, or with an env in KLPenalty(env, reference=...).",
        )
        if env is None:
            stops = frozenset(values["stop_ids"]), tuple(values["stop_strings"])
            keeps_special = values.get("keep_special_tokens", False)
            agent.policy.rules = rules = StopRules(tokenizer, values["max_new_tokens"], *stops, keeps_special)
            agent.policy.lm.stop_ids, agent.policy.lm.stop_strings = stops
            is_chat, system_prompt = values.get("chat", (False, None))
            agent.policy.prompt_format = PromptFormat(
                tokenizer,
                is_chat,
                system_prompt,
                chat_template_kwargs=values.get("chat_template_kwargs"),
                is_encoder_decoder=agent.policy.lm.is_encoder_decoder,
            )
            agent.policy.masks = [TokenMask(rules, **mask) for mask in values["masks"]]
        if values["has_reference"]:
            agent.policy.reference()
        agent.policy.observation_width = agent.policy.observation_width or values["observation_width"]
        agent.load_training_state(state.put_tensors(values["training"], tensors), tensors)
    return agent


def _named_base(start: LanguageModel, path: Path, base: bool | None) -> dict[str, Any] | None:
    """How the checkpoint names the starting model. None if it is to hold it."""
    require(base in (True, False, None), f"base must be True, False or None, not {base!r}.")
    if base or (base is None and not start.has_adapter):
        return None
    named: dict[str, Any] | str = ""
    if distributed.rank() == 0:
        try:
            named = start.matched_origin().describe(path)
        except InputError as error:
            named = f"The checkpoint cannot name its starting model: {error}."
    named = distributed.broadcast(named)
    if isinstance(named, dict):
        return named
    require(base is None, f"{named} Save it with base=True.")
    warnings.warn(f"{named} It holds the model instead.", stacklevel=2)
    return None


def _check_path(path: PathLike) -> None:
    """SB3 also takes an open file."""
    require(isinstance(path, str | os.PathLike), f"A checkpoint needs a path, not a {type(path).__name__}.")


def _not_stored(name: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any) -> NoReturn:
        raise InputError(
            f"{name} was a function, and checkpoints hold no code. Pass it to load() to train on."
        )

    return refuse
