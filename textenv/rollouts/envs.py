"""Builds the env that an id names, and checks that a model can play an env."""

from typing import Any

import gymnasium as gym

from textenv import distributed
from textenv.envs.stack import AnyEnv, AnyVectorEnv, is_batched, rules_of, tasks_of
from textenv.errors import require, unknown
from textenv.lm.loading import check_same_vocabulary, stop_ids_of
from textenv.lm.model import LanguageModel
from textenv.registry import env_ids

DEFAULT_ENVS = 32


def own_rows(n_envs: int | None) -> int:
    """This process's part of an env of `n_envs` rows."""
    rows, processes = DEFAULT_ENVS if n_envs is None else n_envs, distributed.size()
    require(rows % processes == 0, f"n_envs={rows} must be a multiple of the {processes} processes.")
    return rows // processes


def make_envs(env_id: str, rows: int, lm: LanguageModel | None = None, **options: Any) -> AnyVectorEnv:
    if ":" not in env_id and env_id not in gym.registry:
        raise unknown("env id", env_id, env_ids())
    if lm is None:
        return gym.make_vec(env_id, rows, **options)
    stops = stop_ids_of(lm.model, lm.tokenizer)
    return gym.make_vec(env_id, rows, tokenizer=lm.tokenizer, stop_tokens=stops, **options)


def check_playable(envs: AnyVectorEnv, lm: LanguageModel) -> None:
    rules = rules_of(envs)
    require(
        distributed.size() == 1 or is_batched(envs),
        "Several processes keep in step only on a batched env. Make it with gym.make_vec.",
    )
    row_counts = set(distributed.all_gather([envs.num_envs]))
    require(len(row_counts) == 1, "Every process needs an env of as many rows.")
    check_same_vocabulary(rules.tokenizer, lm.tokenizer, "The model")
    if lm.can_write:
        tell_of_model(envs, lm)
    for task in tasks_of(envs):
        task.check_fits(lm.room_for_prompt(rules.max_new_tokens))
        lm.check_readable(task.rules.stop_ids, "stop_tokens")
        if lm.vocab_size < len(lm.tokenizer):
            for prompt, ids in zip(task.prompts, task.prompt_ids, strict=True):
                lm.check_readable(ids, f"The prompt at {prompt.origin}")


def tell_of_model(env: AnyEnv, lm: LanguageModel) -> None:
    """An env that was made from a tokenizer alone knows neither the model's kind nor all its stop ids."""
    own = stop_ids_of(lm.model, lm.tokenizer)
    for task in tasks_of(env):
        task.set_encoder_decoder(lm.is_encoder_decoder)
        # In place, since the env's wrappers hold the same rules.
        object.__setattr__(task.rules, "stop_ids", task.rules.stop_ids.union(own))
