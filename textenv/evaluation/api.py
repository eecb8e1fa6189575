"""`textenv.evaluate`: the evaluation of the command line, from Python."""

import copy
import dataclasses
from pathlib import Path
from typing import Any

import gymnasium as gym

from textenv import distributed
from textenv.agents.agent import Agent
from textenv.config.options import as_group
from textenv.envs.env import TextGenVectorEnv
from textenv.envs.stack import AnyVectorEnv, EnvSource, env_state, load_env_state, rules_of, tasks_of
from textenv.errors import InputError, require
from textenv.evaluation.evaluator import EvalSettings, Evaluator
from textenv.evaluation.report.page import evaluation_files
from textenv.evaluation.run_log import RUN_INFO, RunInfo, RunLog
from textenv.lm.loading import ModelSource, has_tokenizer
from textenv.lm.model import LanguageModel
from textenv.rollouts.env_handle import EnvHandle, make_envs
from textenv.training.files import PathLike, atomically
from textenv.wrappers.sb3_vec_env import as_vector_env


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
    :param out: write `eval.json`, `samples.jsonl` and `report.html` to a new folder, or a `Report` callback's
    :param device: for the models that it loads
    :param settings: those under `eval` on the command line, such as `n_prompts` and `perplexity_model`
    """
    chosen = as_group(EvalSettings, settings)
    agent = model if isinstance(model, Agent) else None
    env = agent.env_id if agent and env is None else env
    if env is None:
        raise InputError("Pass the env to measure on: an id, or an env of held-out prompts.")
    envs = None if isinstance(env, str) else as_vector_env(env)
    require(
        not (envs and "split" in settings), "This env has chosen its prompts. Give `split` to gym.make_vec."
    )
    folder = None if out is None else _checked(Path(out).absolute())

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
        played = envs or make_envs(str(env), 1, models[0], split=chosen.split)
        EnvHandle(played).attach_model(models[-1])
        evaluator = evaluator_for(played, models[0], chosen, seed, device)
        result = evaluator.compare(*models)
        if envs:
            result["settings"]["split"] = None
        if agent:
            result["state"] = {"tokens": agent.num_timesteps, "trained_tokens": agent.num_timesteps}
        if folder:
            name = getattr(played.unwrapped.spec, "id", "an env")
            title = f"{models[-1].model.config.name_or_path or 'A model'} on {name}"
            _write(folder, result, evaluator.samples_text, title)
    distributed.barrier()  # Here the other processes lend their shards to the first.
    return distributed.broadcast(result)


def evaluator_for(
    envs: AnyVectorEnv, lm: LanguageModel, settings: EvalSettings, seed: int = 0, device: str = "auto"
) -> Evaluator:
    """Returns an evaluator for an env's own prompts.

    It builds its own envs for the task. Wrappers cannot be built again, so an env that has any is borrowed.
    """
    require(tasks_of(envs), "evaluate needs an env in this process, to read its prompts.")
    handle = EnvHandle(envs)
    require(
        handle.is_batched or handle.rows == 1,
        "A vector of several single envs cannot be evaluated on. Pass one of them, or an env from gym.make_vec.",
    )
    handle.attach_model(lm)
    task = tasks_of(envs)[0]

    def make(rows: int) -> AnyVectorEnv:
        return TextGenVectorEnv(task, rows) if type(envs) is TextGenVectorEnv else _Borrowed(envs)

    return Evaluator(task, make, settings, seed, device)


class _Borrowed(gym.vector.VectorWrapper):
    """The caller's env. Closing this puts back its state, and leaves it open."""

    def __init__(self, env: AnyVectorEnv) -> None:
        super().__init__(env)
        self._state = copy.deepcopy(env_state(env))

    def close(self, **kwargs: Any) -> None:
        load_env_state(self.env, self._state)


def _write(folder: Path, result: dict[str, Any], samples: str, title: str) -> None:
    run = RunLog.read(folder)
    run = dataclasses.replace(run, result=result, info=run.info if run.info.title else RunInfo(title))
    for name, text in evaluation_files(run, samples).items():
        with atomically(folder / name) as new:
            new.write_text(text, encoding="utf-8")


def _checked(folder: Path) -> Path:
    is_free = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    is_a_callbacks = (folder / RUN_INFO).is_file() and not (folder / "config.yaml").exists()
    require(
        is_free or is_a_callbacks, f"{folder} already exists, and is not a Report's folder. Choose another."
    )
    return folder
