"""Attaches an env to a model. This is the one place outside the wrappers that looks into a stack of them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, VectorEnv
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from textenv import distributed
from textenv.core.batching import batched
from textenv.core.episode import Episode
from textenv.core.prompt_format import PromptFormat
from textenv.core.token_mask import TokenMask
from textenv.core.transcript import Ids, Transcript
from textenv.data.images import image_parts
from textenv.envs import stack
from textenv.envs.env import TextEnvBase, TextGenVectorEnv
from textenv.envs.stack import AnyEnv, AnyVectorEnv, all_tasks, find, layers, rules_of, tasks_of
from textenv.errors import require, unknown
from textenv.lm.loading import check_same_vocabulary, stop_ids_of
from textenv.lm.model import LanguageModel
from textenv.registry import env_ids
from textenv.scorers.elo import EloTournament
from textenv.scorers.weighted import TrainerState
from textenv.wrappers.action_mask import ActionMaskBase
from textenv.wrappers.kl_penalty import KLPenaltyBase, LogProbs
from textenv.wrappers.sb3_vec_env import as_vector_env
from textenv.wrappers.vector import KLPenalty

DEFAULT_ROWS = 32


class EnvHandle:
    """An env as a vector env, and what was found in it when it was attached. Its rows may be in subprocesses."""

    def __init__(self, env: AnyEnv) -> None:
        self.envs = envs = as_vector_env(env)
        self.rows = envs.num_envs
        self.layers = list(layers(envs))
        self._call_rows = stack.remote_caller(envs)
        self.rules = rules_of(envs)
        self.vocab_size = len(self.rules.tokenizer)
        self.tasks = tasks_of(envs)
        self.is_batched = isinstance(self.layers[-1], TextGenVectorEnv)
        self.is_native = self.is_batched and all(isinstance(layer, VectorEnv) for layer in self.layers)
        self.read_masks = stack.mask_reader(envs)
        self.penalties = find(envs, KLPenaltyBase)
        # No wrapper would see an outermost penalty, so it is charged after the episodes, and not in `step`.
        self._outer_penalty = envs if type(envs) is KLPenalty else None
        self.played: AnyVectorEnv = self._outer_penalty.env if self._outer_penalty else envs
        self.nested_penalties = _with_rows(self.played, KLPenaltyBase)
        self.policy_users = [layer for layer in self.layers if hasattr(type(layer), "bind_policy")]
        self.vec_normalize = next(iter(find(envs, VecNormalize)), None)
        self._check_observations()
        if call := self._call_rows:
            require(
                not any(call("visit", _has_penalty)) and not any(call("has_wrapper_attr", "bind_policy")),
                "KLPenalty, or a wrapper that runs the policy, cannot work in a subprocess. Wrap the vector env.",
            )
            stack.check_state_is_reachable(call)
        self._number_rows()
        self.prompt_count, self.task_group_size, self.open_ended, self.has_endings = self._gather(_facts)[0]
        self.width: int = envs.single_observation_space["input_ids"].shape[0]  # type: ignore[index]

    @property
    def prompt_format(self) -> PromptFormat:
        return self._gather(_prompt_formats)[0]

    @property
    def token_masks(self) -> list[TokenMask]:
        return list({str(mask.settings): mask for mask in self._gather(_token_masks)}.values())

    @property
    def image_prompt(self) -> Ids:
        """The first prompt that holds an image, or none. Those in replies show only when they come."""
        pairs = (
            pair for task in all_tasks(self.envs) for pair in zip(task.prompts, task.prompt_ids, strict=True)
        )
        return next((ids for prompt, ids in pairs if image_parts(prompt.messages or ())), ())

    @property
    def kl_coef(self) -> float:
        """The present strength of the KL penalty, or 0 without one."""
        return sum(penalty.coef for penalty in self.penalties) / max(1, len(self.penalties))

    @property
    def kl_reference(self) -> LanguageModel | None:
        """The penalty's own reference, if it was given one."""
        return next((penalty.reference for penalty in self.penalties if penalty.reference), None)

    @property
    def can_refill(self) -> bool:
        """Whether some rows can begin new episodes while the others go on."""
        if not self.is_native or self.rows % self.task_group_size or distributed.size() > 1:
            return False
        # A user's `reset` may clear every row's state, unless its wrapper says otherwise.
        unsure = [type(layer) for layer in self.layers if not getattr(layer, "handles_reset_mask", False)]
        is_safe = {kind.reset.__module__.partition(".")[0] for kind in unsure} <= {"textenv", "gymnasium"}
        ranks_whole_batch = any(isinstance(scorer, EloTournament) for scorer in stack.scorers_in(self.envs))
        return is_safe and not ranks_whole_batch

    def with_kl(self, coef: float, target: float | None) -> "EnvHandle":
        return EnvHandle(KLPenalty(self.envs, coef=coef, target=target))

    def attach_model(self, lm: LanguageModel) -> None:
        """Checks that `lm` can play the env, and tells the env the model's kind and its stop ids."""
        check_same_vocabulary(self.rules.tokenizer, lm.tokenizer, "The model")
        if lm.can_write:
            stop_ids = stop_ids_of(lm.model, lm.tokenizer)
            self._gather(functools.partial(_configure_for_model, lm.is_encoder_decoder, stop_ids))
            self.rules = rules_of(self.envs)
        self.check_fits(lm)
        lm.check_images([Transcript(self.image_prompt)])
        lm.check_readable(self.rules.stop_ids, "stop_tokens")
        for task in self.tasks if lm.vocab_size < len(lm.tokenizer) else ():
            for prompt, ids in zip(task.prompts, task.prompt_ids, strict=True):
                lm.check_readable(ids, f"The prompt at {prompt.origin}")

    def check_fits(self, lm: LanguageModel) -> None:
        """Refuses prompts that are too long for the model."""
        room = lm.room_for_prompt(self.rules.max_new_tokens)
        for error in self._gather(functools.partial(_fitting_errors, room)):
            raise error

    def bind_kl(
        self, log_probs: LogProbs, temperature: float, reference: Callable[[], LanguageModel]
    ) -> None:
        """Names the policy that each penalty measures. `reference()` gives the model for one that has none."""
        default = None if all(penalty.reference for penalty in self.penalties) else reference()
        for penalty in self.penalties:
            penalty.bind(log_probs, temperature, default)

    def set_trainer_state(self, state: TrainerState) -> None:
        self._gather(functools.partial(_set_trainer_state, state))

    def pass_log_probs(self, log_probs: Sequence[Sequence[float] | None] | None) -> None:
        """Passes each row's sampled log-probs to nested KL wrappers, which charge within `step`."""
        for penalty, rows in self.nested_penalties:
            penalty.sampled = log_probs and log_probs[rows]

    def add_kl(self, episodes: Sequence[Episode]) -> None:
        """Charges the outermost penalty, a batch at a time as `step` would."""
        if self._outer_penalty is None:
            return
        for batch in batched(episodes, self.rows):
            infos = self._outer_penalty.penalize(
                [each.transcripts for each in batch],
                [each.log_probs for each in batch],
                [each.rewards[-1] for each in batch],
            )
            for episode, info in zip(batch, infos, strict=True):
                episode.info.update(info)

    def _gather(self, function: Callable[[AnyEnv], Any]) -> list[Any]:
        """Joins the lists that `function(stack)` returns here and in each subprocess."""
        remote = self._call_rows("visit", function) if self._call_rows else ()
        return [item for items in (function(self.envs), *remote) for item in items or ()]

    def _check_observations(self) -> None:
        """Names the innermost wrapper that spoils the token ids. One that adds `is_action` may widen them."""
        inner: Any = None
        for layer in reversed(self.layers):
            name = type(layer).__name__
            require(
                not vars(layer).get("norm_obs"), f"{name} would spoil the token ids. Pass norm_obs=False."
            )
            own = layer.single_observation_space if isinstance(layer, VectorEnv) else layer.observation_space
            space = getattr(own, "spaces", {})
            is_first = inner is None or isinstance(layer, TextEnvBase) or "is_action" in space.keys() - inner
            require(
                "input_ids" in space and (is_first or space["input_ids"] == inner["input_ids"]),
                f"{name} changes the observation, which must hold the token ids as they are. Remove that wrapper.",
            )
            inner = space

    def _number_rows(self) -> None:
        """Lets single envs share their passes over the prompts."""
        places = [(row, self.rows) for row in range(self.rows)]
        innermost = self.layers[-1]
        if isinstance(innermost, AsyncVectorEnv):
            innermost.set_attr("row", places)
        elif isinstance(innermost, SubprocVecEnv):
            for place in places:
                innermost.env_method("set_wrapper_attr", "row", place, indices=place[0])
        elif not self.is_batched:
            for single, place in zip(find(self.envs, TextEnvBase), places, strict=True):
                single.row = place


def default_rows(n_envs: int | None, group_size: int | None = None) -> int:
    """Returns this process's part of an env of `n_envs` rows. By default, they hold whole groups."""
    processes = distributed.size()
    if n_envs is None:
        step = math.lcm(processes, group_size or 1)
        n_envs = max(step, DEFAULT_ROWS // step * step)
    require(n_envs % processes == 0, f"n_envs={n_envs} must be a multiple of the {processes} processes.")
    return n_envs // processes


def make_envs(env_id: str, rows: int, lm: LanguageModel | None = None, **options: Any) -> AnyVectorEnv:
    if ":" not in env_id and env_id not in gym.registry:
        raise unknown("env id", env_id, env_ids())
    if lm is None:
        return gym.make_vec(env_id, rows, **options)
    stops = stop_ids_of(lm.model, lm.tokenizer)
    return gym.make_vec(env_id, rows, tokenizer=lm.tokenizer, stop_tokens=stops, **options)


def _with_rows(env: AnyEnv, kind: type[Any]) -> list[tuple[Any, slice]]:
    """Finds each such layer of a vector env, and the rows that it serves."""
    found = {id(layer): (layer, slice(None)) for layer in find(env, kind)}
    for outer in layers(env):
        if isinstance(singles := vars(outer).get("envs"), list):
            for row, single in enumerate(singles):
                found |= {id(layer): (layer, slice(row, row + 1)) for layer in find(single, kind)}
    return list(found.values())


# These run on a stack of wrappers, in whichever process holds it.


def _facts(env: AnyEnv) -> list[tuple[int, int, bool, bool]]:
    """Returns each task's count of prompts, its group size, and whether its texts run on or can end."""
    tasks = all_tasks(env)
    open_ended = any(task.open_ended for task in tasks)
    has_endings = any(task.is_chat or task.rules.stop_strings or task.prompts[0].messages for task in tasks)
    return [(len(task.prompts), task.group_size, open_ended, has_endings) for task in tasks[:1]]


def _prompt_formats(env: AnyEnv) -> list[PromptFormat]:
    return [task.prompt_format for task in tasks_of(env)]


def _token_masks(env: AnyEnv) -> list[TokenMask]:
    return [wrapper.token_mask for wrapper in find(env, ActionMaskBase)]


def _has_penalty(env: AnyEnv) -> bool:
    return bool(find(env, KLPenaltyBase))


def _configure_for_model(is_encoder_decoder: bool, stop_ids: Sequence[int], env: AnyEnv) -> None:
    for task in tasks_of(env):
        task.set_encoder_decoder(is_encoder_decoder)
    for rules in [task.rules for task in all_tasks(env)] + [mask.rules for mask in _token_masks(env)]:
        # In place, since the env's wrappers hold the same rules.
        object.__setattr__(rules, "stop_ids", rules.stop_ids.union(stop_ids))


def _fitting_errors(room: float, env: AnyEnv) -> list[ValueError]:
    """Returns the error, since one that is raised ends a subprocess."""
    try:
        for task in tasks_of(env):
            task.check_fits(room)
    except ValueError as error:
        return [error]
    return []


def _set_trainer_state(state: TrainerState, env: AnyEnv) -> None:
    for group in stack.scorer_groups(env):
        group.trainer_state = state
