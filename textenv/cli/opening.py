"""Lets `eval` and `generate` read a checkpoint as they read an export."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from textenv.agents import Quark
from textenv.agents.agent import Agent
from textenv.cli.run_folder import RunFolder
from textenv.config.options import options_of
from textenv.envs.stack import EnvSource
from textenv.errors import InputError, require
from textenv.lm.adapters import base_of
from textenv.lm.loading import ModelSource
from textenv.lm.storage import Weights
from textenv.rollouts.rollout import Rollout
from textenv.training import checkpoint, state
from textenv.training.options import TrainingOptions


class _Reader(Agent):
    """Takes only the policy from any algorithm's checkpoint, so that no code of a user's is imported."""

    def __init__(self, model: ModelSource, env: EnvSource, **settings: Any) -> None:
        wanted = {*options_of(TrainingOptions), "tokenizer"} - {"tensorboard_log"}
        super().__init__(model, env, **{name: settings[name] for name in wanted & settings.keys()})

    def train(self, rollout: Rollout) -> None:
        raise InputError("This agent only reads a checkpoint.")

    def load_training_state(self, values: dict[str, Any], tensors: state.Tensors) -> None:
        prefix = "weights/lm."
        saved = {name.removeprefix(prefix): each for name, each in tensors.items() if name.startswith(prefix)}
        state.copy_into(state.trained_weights(self.policy.lm), saved)


def is_checkpoint(source: str | None) -> bool:
    return source is not None and Path(source).suffix == ".zip"


def run_of(path: str) -> RunFolder | None:
    """The run that wrote this checkpoint, if it still lies there."""
    folder = RunFolder(Path(path).absolute().parent.parent)
    return folder if folder.checkpoints == Path(path).absolute().parent and folder.config.is_file() else None


def values_of(path: str) -> dict[str, Any]:
    require(Path(path).is_file(), f"There is no checkpoint at {path}.")
    require(not checkpoint.is_damaged(Path(path)), f"{path} is damaged, or is not a textenv checkpoint.")
    values = checkpoint.values_of(Path(path))
    require(
        "trainer_format" not in values,
        f"{path} is a checkpoint of `sft` or `train-reward`, and holds no model. Name the run's folder instead.",
    )
    return values


@contextmanager
def exported(path: str) -> Iterator[Path]:
    """A model folder that lasts as long as the context."""
    values = values_of(path)
    # Quark's reward tokens are part of its model.
    reader = Quark if values["algorithm"] == "Quark" else type(values["algorithm"], (_Reader,), {})
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        reader.load(path, device="cpu").export(Path(scratch, "model"))  # type: ignore[attr-defined]
        yield Path(scratch, "model")


def weights_for(export: Path, trained_with: Weights) -> Weights:
    """A merged export of a run in NF4 holds the trained model already, and packing it again would change it."""
    return "bf16" if trained_with == "nf4" and not base_of(str(export)) else trained_with


def config_in(path: str) -> dict[str, Any]:
    """What a checkpoint with no run around it says of how to generate, in the form of a run's config."""
    values = values_of(path)
    is_chat, system_prompt = values.get("chat", (False, None))
    limits = ("max_new_tokens", "stop_strings", "keep_special_tokens", "chat_template_kwargs")
    env = {name: values[name] for name in limits if name in values}
    return {
        "as_chat": is_chat,
        "env": env | {"stop_tokens": values["stop_ids"], "system_prompt": system_prompt},
        "wrappers": [{"class_path": "ActionMask", "init_args": mask} for mask in values["masks"]],
    }
