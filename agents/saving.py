"""Saves an agent, and loads it again.

A checkpoint holds the starting model and, apart from it, the trained weights. Loading is therefore an
ordinary construction followed by a copy, and the reference stays the model that the run began with.
It may name the starting model instead, whose files are then linked into the place of the missing ones.
"""

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn, Self

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.utils import get_system_info

import textenv
from textenv import distributed
from textenv.agents.base import BaseAgent
from textenv.agents.critic import Critic
from textenv.agents.saved_policy import link_base, read, set_origin, starting_model
from textenv.config.keys import redact
from textenv.config.options import as_group
from textenv.envs.stack import EnvSource
from textenv.errors import InputError, require
from textenv.lm.adapters import has_frozen
from textenv.lm.load import tying
from textenv.lm.loading import load_tokenizer
from textenv.lm.model import LanguageModel
from textenv.lm.sharding import loading_for
from textenv.training import checkpoint, state
from textenv.training.files import PathLike


class SavableAgent(BaseAgent):
    """Adds SB3's `save`, `load` and `set_parameters`, on checkpoints of our own format."""

    # An algorithm's own attributes that checkpoints hold. Each is plain data, or has a `state_dict`.
    checkpointed: tuple[str, ...] = ()

    def save(  # type: ignore[override]
        self,
        path: PathLike,
        exclude: Iterable[str] | None = None,
        include: Iterable[str] | None = None,
        *,
        base: bool | None = True,
    ) -> None:
        """Writes all that training needs to go on, as `path` with the ending `.zip`.

        :param base: whether it holds the starting model. With False it names that model, and `load` checks its
            hash. With None it does so if this is a LoRA run and the model can be named.
        """
        require(
            not (exclude or include), "A checkpoint has fixed parts, so save takes no exclude or include."
        )
        path = checkpoint.zip_path(path)
        policy = self.policy
        settings, functions = state.settings_of(self)
        # Examples are data, in which what looks like a key must stay as it is.
        settings |= redact({name: value for name, value in settings.items() if name != "pretrain"})
        training, tensors = self.training_state()
        training = state.take_tensors(training, tensors)
        values = {
            "textenv": textenv.__version__,
            "algorithm": type(self).__name__,
            "model_name": policy.lm.model.config.name_or_path,
            "settings": settings,
            "function_settings": functions,
            "env_id": self.env_id,
            "n_envs": self.all_rows if self.env_id else None,
            **policy.format(),
            "adapter_name": policy.lm.adapter_name,
            "adapter_extras": policy.lm.has_adapter and not has_frozen(policy.lm.model),
            "has_reference": policy.has_reference,
            "training": training,
        }
        start = policy.reference() if policy.has_reference else policy.lm
        start.origin = policy.lm.origin  # `load` learns it only after the reference is made.
        values["base"] = _named_base(start, path, base)
        values["base_dtype"] = str(policy.lm.base_dtype).removeprefix("torch.")
        values["tied_weights"] = tying.tied_names(start.meta_copy().plain_model(merge=False, dtype=None))
        critic = policy.critic if (settings.get("critic") or {}).get("model") else None

        def save_models(folder: Path) -> None:
            start.save_as_is(folder / "model", folder / "adapter", base=values["base"] is None)
            if critic is not None:
                critic.save_as_is(folder / "critic")

        checkpoint.write(path, values, tensors, save_models)

    @classmethod
    def load(  # type: ignore[override]
        cls,
        path: PathLike,
        env: EnvSource = None,
        device: str = "auto",
        custom_objects: Mapping[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        *,
        base: PathLike | None = None,
        **changed_options: Any,
    ) -> Self:
        """Loads an agent. An env that it built from an id is built again. Pass any other, to go on learning.

        `custom_objects` are changed options too. Every rollout begins with a reset, whatever `force_reset` is.

        :param base: for a checkpoint that names its starting model, where that is now
        """
        if print_system_info:
            get_system_info()
        changed = {**(custom_objects or {}), **changed_options}
        with read(path) as (values, tensors, folder):
            saved_as = values["algorithm"]
            require(
                saved_as == cls.__name__, f"{path} was saved by {saved_as}. Load it with {saved_as}.load."
            )
            settings = values["settings"] | {name: _not_stored(name) for name in values["function_settings"]}
            # Only an id that is already registered: "module:id" would import what the file names.
            if env is None and (known := (values["env_id"] or "").rpartition(":")[2]) in gym.registry:
                env = known
                settings["n_envs"] = values["n_envs"]
            _check_changes(path, values["settings"], changed, folder)
            settings |= changed
            origin = link_base(values, folder, path, base)
            with loading_for(settings.get("sharding", "none"), settings["weights"]):
                model = starting_model(values, folder, settings["weights"], origin)
            critic = as_group(Critic, settings.get("critic"))
            if (folder / "critic").is_dir():
                settings["critic"] = dataclasses.replace(critic, model=folder / "critic")
            else:
                require(critic is None or critic.model is None, f"{path} holds no network for critic.model.")
            agent = cls(model, env, tokenizer=load_tokenizer(folder / "model"), device=device, **settings)
            if critic is not None:
                vars(agent)["critic"] = critic  # Its model was a folder that is about to go.
            require(
                values["has_reference"] or not (agent.policy.has_reference and values["training"]["updates"]),
                f"{path} was trained with no KL term to its starting weights, so it does not hold them. "
                "Load it with kl_coef=0, or with an env whose KL wrapper has a `reference`.",
            )
            set_origin(agent.policy.lm, values, origin)
            if env is None:
                agent.policy.set_format(values)
            if values["has_reference"]:
                agent.policy.reference()
            agent.load_training_state(state.put_tensors(values["training"], tensors), tensors)
        if settings["seed"] != values["settings"]["seed"]:
            agent.set_random_seed(settings["seed"])
        return agent

    def restore(self, path: PathLike) -> None:
        """Takes the state of a checkpoint whose agent was built with the same model and options."""
        with read(path) as (values, tensors, _):
            for name, value in values["settings"].items():
                # Training adapts some, and so may a callback.
                if isinstance(value, float) and value != getattr(self, name):
                    setattr(self, name, value)
            self.optimizer.state.clear()
            self.load_training_state(state.put_tensors(values["training"], tensors), tensors)

    def set_parameters(
        self,
        load_path_or_dict: PathLike | Mapping[str, Any],
        exact_match: bool = True,
        device: torch.device | str = "auto",
    ) -> None:
        """Takes the weights of a checkpoint, or of `get_parameters()`. The optimiser and the reference stay."""
        source = load_path_or_dict
        require(self.policy.lm.shards is None, "set_parameters needs whole weights. Turn sharding off.")
        cls = type(self)
        parameters = (
            source if isinstance(source, Mapping) else cls.load(source, device=str(device)).get_parameters()
        )
        is_known = parameters.keys() == {"policy"} or not (parameters or exact_match)
        require(is_known, f"The parameters must have the one key 'policy', not {list(parameters)[:5]}.")
        given = parameters.get("policy", {})
        own = self.policy.state_dict(keep_vars=True)
        unmatched = sorted(own.keys() ^ given.keys())
        require(not (exact_match and unmatched), f"These weights are missing or unknown: {unmatched[:5]}.")
        shared = [name for name in own if name in given]
        for name in shared:
            require(own[name].shape == given[name].shape, f"The weight {name} has another shape here.")
            require(
                own[name].requires_grad or torch.equal(own[name], given[name].to(own[name])),
                f"The weight {name} differs, but this agent keeps it frozen. Use {cls.__name__}.load.",
            )
        # Only now, so that a refusal leaves the agent as it was.
        trained = {name: own[name] for name in shared if own[name].requires_grad}
        state.copy_into(trained, {name: given[name] for name in trained})

    def training_state(self) -> tuple[dict[str, Any], state.Tensors]:
        """Returns the JSON values and tensors that training has changed."""
        values, tensors = self.learner.training_state()
        values |= self.source.state_dict()
        values |= {
            "num_timesteps": self.num_timesteps,
            "episodes": self._episode_num,
            "n_rollouts": self.n_rollouts,
            "notes": self.notes,
            "random": self.random.bit_generator.state,
        }
        if self.checkpointed:
            values["checkpointed"] = {
                name: _state_of(name, getattr(self, name)) for name in self.checkpointed
            }
        streams = {"rollouts": self._generator.get_state(), "predictions": self.policy.generator.get_state()}
        return values, tensors | state.under(f"random/{self.device.type}", streams)

    def load_training_state(self, values: dict[str, Any], tensors: state.Tensors) -> None:
        self.learner.load_training_state(values, tensors)
        self.policy.updates = self.learner.updates
        self.num_timesteps = values["num_timesteps"]
        self._episode_num = values["episodes"]
        self.n_rollouts = values["n_rollouts"]
        self.notes = values["notes"]
        self.random.bit_generator.state = values["random"]
        # Another kind of device has another kind of generator, and starts from the seed.
        if streams := state.from_under(f"random/{self.device.type}", tensors):
            self._generator.set_state(streams["rollouts"])
            self.policy.generator.set_state(streams["predictions"])
        self.source.load_state_dict(values)
        for name in self.checkpointed:
            require(name in values.get("checkpointed", ()), f"The checkpoint was saved without {name!r}.")
            saved, own = values["checkpointed"][name], getattr(self, name)
            if isinstance(own, torch.optim.Optimizer):  # JSON has made text of its keys.
                saved["state"] = {int(key): each for key, each in saved["state"].items()}
            if hasattr(own, "load_state_dict"):
                own.load_state_dict(saved)
            elif isinstance(own, torch.Tensor):  # In place, since an optimiser may hold it.
                own.data = saved.to(own.device)
            else:
                setattr(self, name, saved)


def _state_of(name: str, value: Any) -> Any:
    if isinstance(value, torch.optim.Optimizer):
        return value.state_dict()
    if isinstance(value, torch.Tensor):
        return value.detach()
    return _plain_data(name, dict(value.state_dict()) if hasattr(value, "state_dict") else value)


def _plain_data(name: str, value: Any) -> Any:
    """Copies nested data, and refuses what would not come back from a checkpoint as it is."""
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return {key: _plain_data(name, each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return [_plain_data(name, each) for each in value]
    require(
        type(value) is torch.Tensor or isinstance(value, np.ndarray | np.generic | str | int | float | None),
        f"The checkpointed {name!r} holds a {type(value).__name__}. Use numbers, text, tensors, and plain lists and "
        "dicts with text for keys, or give it a state_dict and a load_state_dict.",
    )
    return value


def _check_changes(path: PathLike, saved: dict[str, Any], changed: dict[str, Any], folder: Path) -> None:
    """Refuses options that name something else than what the checkpoint holds."""
    held: list[str] = [name for name in ("model", "tokenizer") if name in changed]
    if saved.get("lora") and not changed.get("lora", True):
        held.append("lora")
    if "critic" in changed and (folder / "critic").is_dir():
        model = getattr(as_group(Critic, changed["critic"]), "model", None)
        held += [] if state.plain(model) == saved["critic"]["model"] else ["critic.model"]
    require(not held, f"{path} holds its own {' and '.join(held)}, which load cannot change.")


def _named_base(start: LanguageModel, path: Path, base: bool | None) -> dict[str, Any] | None:
    """Returns how the checkpoint names the starting model, or None if it is to hold the model."""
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


def _not_stored(name: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any) -> NoReturn:
        raise InputError(
            f"{name} was a function, and checkpoints hold no code. Pass it to load() to train on."
        )

    return refuse
