"""`textenv.evaluate`: what `textenv eval` does, for a model and an env that are Python objects."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym

from textenv import distributed
from textenv.agents.agent import Agent
from textenv.config.options import as_group
from textenv.envs.stack import AnyVectorEnv, EnvSource, find, layers, rules_of, tasks_of
from textenv.errors import require
from textenv.evaluation.callback import write_page
from textenv.evaluation.evaluator import EvalSettings, Evaluator
from textenv.evaluation.run import EVALUATION, SETUP, Run, Setup
from textenv.lm.loading import ModelSource, has_tokenizer
from textenv.lm.model import LanguageModel
from textenv.rollouts.envs import check_playable, make_envs
from textenv.training.files import PathLike, atomically
from textenv.wrappers.kl_penalty import KLPenaltyBase
from textenv.wrappers.sb3_vec_env import as_vector_env
from textenv.wrappers.vector import KLPenalty


def evaluate(
    model: Agent | ModelSource,
    env: EnvSource = None,
    *,
    before: ModelSource | None = None,
    out: PathLike | None = None,
    seed: int = 0,
    device: str = "auto",
    **settings: Any,
) -> dict[str, Any]:
    """Measures a model on held-out prompts, and returns what `textenv eval` writes to `eval.json`.

    Under "before", "after" and "change", each measure has a "mean", and its interval's "low" and "high".
    A model that is measured alone is under "before".

    :param model: an agent, a hub name, a folder or a loaded model
    :param env: an env, whose own prompts are used, or an id, whose test split is; by default the agent's id
    :param before: the model to compare with; by default an agent's starting weights, if it has kept them
    :param out: write `eval.json` and `report.html` to this folder: a new one, or that of a `Report` callback
    :param device: for the models that it loads
    :param settings: those under `eval` on the command line, such as `n_prompts` and `perplexity_model`
    """
    chosen = as_group(EvalSettings, settings)
    agent = model if isinstance(model, Agent) else None
    env = agent.env_id if agent and env is None else env
    require(env is not None, "Pass the env to measure on: an id, or an env of held-out prompts.")
    is_id = isinstance(env, str)
    require(
        is_id or "split" not in settings, "This env has chosen its prompts. Give `split` to gym.make_vec."
    )
    folder = None if out is None else _checked(Path(out))
    envs = None if env is None or isinstance(env, str) else _without_penalty(as_vector_env(env))

    def loaded(source: ModelSource) -> LanguageModel:
        tokenizer = agent.policy.lm.tokenizer if agent else rules_of(envs).tokenizer if envs else None
        return LanguageModel.for_reading(source, None if has_tokenizer(source) else tokenizer, device)

    models = [model.policy.lm if isinstance(model, Agent) else loaded(model)]
    if before is not None:
        models.insert(0, loaded(before))
    elif agent and agent.policy.has_reference:
        models.insert(0, agent.policy.reference())
    result: dict[str, Any] = {}
    if distributed.rank() == 0:
        with distributed.single_process():
            result, name = _measure(models, envs or str(env), chosen, seed, device)
        if not is_id:
            result["settings"]["split"] = None
        if agent:
            result["state"] = {"tokens": agent.num_timesteps, "trained_tokens": agent.num_timesteps}
        if folder:
            _write(folder, result, f"{models[-1].model.config.name_or_path or 'A model'} on {name}")
    distributed.barrier()  # Here the other processes lend their shards to the first.
    return distributed.broadcast(result)


def _write(folder: Path, result: dict[str, Any], title: str) -> None:
    with atomically(folder / EVALUATION) as new:
        new.write_text(json.dumps(result, indent=1), encoding="utf-8")
    write_page(folder, Run.read(folder, Setup.read(folder) or Setup(title)))


def _measure(
    models: list[LanguageModel], env: AnyVectorEnv | str, settings: EvalSettings, seed: int, device: str
) -> tuple[dict[str, Any], str]:
    """The result, and the env's name."""
    make = _maker(env, models[0], settings.split)
    envs = make(1)
    require(tasks_of(envs), "evaluate needs an env in this process, to read its prompts.")
    for lm in models:
        check_playable(envs, lm)
    try:
        result = Evaluator(tasks_of(envs)[0], make, settings, seed, device).compare(*models)
    finally:
        envs.close()
        if not isinstance(env, str):
            make(1)  # Puts it back as it was.
    spec = envs.unwrapped.spec
    return result, spec.id if spec else "an env"


class _LeftOpen(gym.vector.VectorWrapper):
    """The caller's env, which is the caller's to close."""

    def close(self, **kwargs: Any) -> None:
        pass


def _maker(env: AnyVectorEnv | str, lm: LanguageModel, split: str) -> Callable[[int], AnyVectorEnv]:
    """An evaluation stops tournaments and self-play, so the caller's own env is put back as it was each time."""
    if isinstance(env, str):
        return lambda rows: make_envs(env, rows, lm, split=split)
    saved = [(layer, dict(vars(layer)), getattr(layer, "task", None)) for layer in layers(env)]

    def restored(rows: int) -> AnyVectorEnv:
        for layer, attributes, task in saved:
            vars(layer).update(attributes)
            if task is not None:
                layer.task = task
        return _LeftOpen(env)

    return restored


def _without_penalty(envs: AnyVectorEnv) -> AnyVectorEnv:
    envs = envs.env if isinstance(envs, KLPenalty) else envs
    require(not find(envs, KLPenaltyBase), "evaluate measures KL by itself. Remove the env's KLPenalty.")
    return envs


def _checked(folder: Path) -> Path:
    is_free = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    is_a_callbacks = (folder / SETUP).is_file() and not (folder / "config.yaml").exists()
    require(
        is_free or is_a_callbacks, f"{folder} already exists, and is not a Report's folder. Choose another."
    )
    return folder
