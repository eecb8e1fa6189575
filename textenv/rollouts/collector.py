"""Plays episodes on an env's rows with a sampler. Everything recorded comes from what `step` returned."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from textenv import distributed
from textenv.core.batching import batched, even_rows
from textenv.core.episode import CHANGED_TOKENS, Episode, Observation, Segment, follow, last_transition
from textenv.core.observation import read_segments
from textenv.core.prompt_format import PromptFormat
from textenv.core.stop_rules import StopRules
from textenv.core.transcript import Ids
from textenv.data import Prompt, PromptSource, load_prompts
from textenv.envs.env import TextGenVectorEnv
from textenv.envs.stack import AnyEnv, AnyVectorEnv, env_state, load_env_state
from textenv.envs.task import Task
from textenv.errors import InputError, require, require_count
from textenv.lm.model import LanguageModel
from textenv.rollouts.env_handle import EnvHandle
from textenv.sampling.local import LocalSampler
from textenv.sampling.protocol import RowStream, Sampler
from textenv.training.learner import advice_on_memory

_NOT_ASYNCHRONOUS = (
    "asynchronous=True needs a batched env from gym.make_vec, in no VecEnv, and a sampler that can add rows."
)


class Collector:
    """An agent's `source` of episodes. Every process gets the episodes of all, and so the same statistics.

    :param sampler: may be replaced between rollouts
    :param lm: the model whose weights are published
    """

    def __init__(self, sampler: Sampler, lm: LanguageModel) -> None:
        self.sampler = sampler
        self.lm = lm
        self.version = 0
        # Whether a row goes on as soon as its own reply has come.
        self.asynchronous = False
        # For the next reset alone.
        self.seed: int | None = None
        # Those of the latest rollout.
        self.metrics: dict[str, float] = {}
        self._env: EnvHandle | None = None
        # From a checkpoint that was loaded with no env, until there is one.
        self._env_state: Mapping[str, Any] = {}

    @property
    def env(self) -> EnvHandle:
        if self._env is None:
            raise InputError("This agent has no env to learn from. Pass one to load(), or call set_env().")
        return self._env

    @env.setter
    def env(self, env: EnvHandle) -> None:
        if distributed.size() > 1:
            require(env.is_batched, "Several processes need a batched env. Make it with gym.make_vec.")
            counts = distributed.all_gather([env.rows])
            require(len(set(counts)) == 1, f"num_envs differs across ranks: {', '.join(map(str, counts))}.")
        load_env_state(env.envs, self._env_state)
        self._env_state = {}
        self._env = env

    @property
    def envs(self) -> AnyVectorEnv:
        return self.env.envs

    def publish(self, version: int) -> None:
        """Makes later episodes come from the present weights, which have taken `version` optimiser steps."""
        self.sampler.load_weights(self.lm, version)
        self.version = version

    def collect(self, n_episodes: int | None = None, group_size: int | None = None) -> list[Episode]:
        """Plays one rollout, in which each `group_size` episodes in a row share their prompt."""
        count = rollout_size(self.env, n_episodes, group_size)
        rows, size = self.env.rows, group_size or 1
        with advice_on_memory("n_envs or max_new_tokens"):
            own = self._sample(count // distributed.size(), group_size)
            self.env.add_kl(own)
        episodes = [episode for batch in batched(own, rows) for episode in distributed.all_gather(batch)]
        if group_size and not self.env.is_batched:  # Each row plays its own groups, an episode at a time.
            episodes = [episode for row in range(rows) for episode in episodes[row::rows]]
        for index, episode in enumerate(episodes):
            episode.group = index // size
            require(
                _were_dealt_together(episode, episodes[episode.group * size]),
                "The env did not repeat its prompts. Its wrappers must pass the options of `reset` on.",
            )
        return episodes

    def during_update(self, update: Callable[[], None], is_last: bool) -> None:
        """Runs `update`. A collector that can play without the learner plays the next rollout meanwhile."""
        update()

    @contextmanager
    def training(self) -> Iterator[None]:
        """Surrounds a run."""
        yield

    def state_dict(self) -> dict[str, Any]:
        return {"env_seed": self.seed, "env": self._env_state if self._env is None else env_state(self.envs)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.seed = state["env_seed"]
        if self._env is None:
            self._env_state = state["env"]
        else:
            load_env_state(self.envs, state["env"])

    def _sample(self, count: int, group_size: int | None) -> list[Episode]:
        return self._play(self.sampler, count, group_size)

    def _play(self, sampler: Sampler, count: int, group_size: int | None) -> list[Episode]:
        """Plays this process's `count` episodes."""
        env = self.env
        options: dict[str, Any] = {"rollout": True}
        if group_size:
            options["group_size"] = group_size
        if distributed.size() > 1:
            options["share"] = distributed.rank(), distributed.size()
        can_add_rows = getattr(sampler, "can_add_rows", False)
        if count > env.rows and env.can_refill and can_add_rows:
            options["refill"] = True
        if self.asynchronous:
            require(env.is_native and can_add_rows, _NOT_ASYNCHRONOUS)
            options["asynchronous"] = True
        episodes: list[Episode] = []
        while len(episodes) < count:
            seed, self.seed = self.seed, None
            episodes += _Rows(env, sampler, options).play(count if "refill" in options else env.rows, seed)
        for episode in episodes:
            episode.version = self.version
        return episodes


class _Rows:
    """The episode that is under way in each row of an env, from one reset until none is left.

    :param options: for `reset`. With "refill", a group that has ended gives its rows to the next.
    """

    def __init__(self, env: EnvHandle, sampler: Sampler, options: Mapping[str, Any]) -> None:
        self._env = env
        self._stream = RowStream(sampler)
        self._options = {"lockstep": True, **options}
        self._dealt: list[Episode] = []
        self._running: dict[int, Episode] = {}
        # The rows whose context the sampler has yet to read.
        self._new_rows: list[int] = []
        # A held row repeats its last token, so wrappers see that action beside the transition it caused.
        self._actions = np.zeros(env.rows, dtype=np.int64)

    def play(self, count: int, seed: int | None = None) -> list[Episode]:
        """Returns `count` episodes, in the order in which they were dealt."""
        self._begin(range(self._env.rows), *self._env.played.reset(seed=seed, options=dict(self._options)))
        self._advance({})
        try:
            while self._running:
                masks = self._env.read_masks() if self._env.read_masks else None
                if self._stream.live:
                    self._choose(masks)
                new_ids = self._step(masks)
                self._refill(count)
                self._advance(new_ids)
        finally:
            self._env.pass_log_probs(None)
        return self._dealt

    def _begin(self, rows: Iterable[int], observations: Observation, info: dict[str, Any]) -> None:
        contexts = read_segments(observations, self._env.rules.max_new_tokens, info)
        for row in rows:
            self._running[row] = Episode([Segment(contexts[row].tokens())])
            self._dealt.append(self._running[row])
            self._new_rows.append(row)

    def _choose(self, masks: np.ndarray | None) -> None:
        live = self._stream.live
        tokens, log_probs, values, allowed = self._stream.choose(None if masks is None else masks[live])
        complete = np.shape(log_probs) == (len(live),) and np.isfinite(log_probs).all()
        require(complete, "The sampler must give a finite log-prob for every token that it chooses.")
        self._actions[live] = tokens
        for index, row in enumerate(live):
            episode = self._running[row]
            episode.log_probs.append(float(log_probs[index]))
            episode.allowed.append(None if allowed is None else allowed[index])
            if values is not None:
                episode.values.append(float(values[index]))

    def _step(self, masks: np.ndarray | None) -> dict[int, Ids]:
        """Records one step, and returns the new ids of each row whose context goes on: none while it waits."""
        env, running = self._env, self._running
        for row in range(env.rows):
            if row not in running:
                self._actions[row] = self._filler(None if masks is None else masks[row])
        env.pass_log_probs([running[row].log_probs if row in running else None for row in range(env.rows)])
        observations, rewards, terminated, truncated, info = env.played.step(self._actions.copy())
        contexts = read_segments(observations, env.rules.max_new_tokens, info)
        done = terminated | truncated
        has_moved = (info.get("active", True) | done).tolist()
        is_waiting = info.get("waiting", np.zeros_like(done))
        new_ids: dict[int, Ids] = {}
        for row, episode in list(running.items()):
            if not has_moved[row]:
                if is_waiting[row]:
                    new_ids[row] = ()
                continue
            reward = float(rewards[row])
            if not math.isfinite(reward):
                raise InputError(f"The env gave a reward of {reward}. Check its wrappers.")
            episode.rewards.append(reward)
            if done[row]:
                episode.cut_short = not terminated[row]
                self._end(row, contexts[row], info)
            elif ids := follow(episode.segments, int(self._actions[row]), contexts[row]):
                new_ids[row] = ids
            else:
                self._new_rows.append(row)
        needs_reset = env.played.metadata.get("autoreset_mode") == AutoresetMode.DISABLED
        if needs_reset and done.any() and running and "refill" not in self._options:
            env.played.reset(options={"reset_mask": done.copy()})
        return new_ids

    def _end(self, row: int, context: Segment, infos: dict[str, Any]) -> None:
        episode = self._running.pop(row)
        final_observation, info = last_transition(infos, row)
        if final_observation is not None:
            [context] = read_segments(final_observation, self._env.rules.max_new_tokens, info)
        follow(episode.segments, int(self._actions[row]), context)
        require(episode.segments[-1].matches(context), CHANGED_TOKENS)
        episode.info = info
        if "kl_terms" in info:
            require(
                math.isclose(episode.rewards[-1], info["reward_with_kl"], rel_tol=1e-5, abs_tol=1e-6),
                "The KL wrapper must be the outermost one that changes the reward.",
            )
            episode.rewards[-1] = float(info["reward_without_kl"])

    def _refill(self, count: int) -> None:
        if len(self._dealt) == count or len(self._running) == self._env.rows:
            return
        groups = batched(range(self._env.rows), self._options.get("group_size", self._env.task_group_size))
        free = [row for group in groups if self._running.keys().isdisjoint(group) for row in group]
        if rows := free[: count - len(self._dealt)]:
            chosen = np.isin(range(self._env.rows), rows)
            self._begin(rows, *self._env.played.reset(options=self._options | {"reset_mask": chosen}))

    def _advance(self, new_ids: dict[int, Ids]) -> None:
        if self._new_rows and not self._stream.can_add_rows:  # It must read every row again.
            self._new_rows += new_ids
            new_ids = {}
        self._stream.advance(new_ids)
        self._stream.add({row: self._running[row].segments[-1].transcript for row in sorted(self._new_rows)})
        self._new_rows = []

    def _filler(self, allowed: np.ndarray | None) -> int:
        """Chooses for a row that has restarted while others go on. It does not stop, so it is seldom scored."""
        rules = self._env.rules
        tokens = range(self._env.vocab_size) if allowed is None else np.flatnonzero(allowed).tolist()
        return next((token for token in tokens if token not in rules.stop_ids), tokens[0])


def play_prompts(env: AnyEnv, sampler: Sampler, prompts: Sequence[Prompt]) -> list[Episode]:
    """Plays one episode for each of `prompts`, in order and in this process alone."""
    handle = EnvHandle(env)
    episodes = []
    for batch in batched(prompts, handle.rows):
        padding = batch[-1:] * (handle.rows - len(batch))
        episodes += _Rows(handle, sampler, {"prompt": batch + padding}).play(handle.rows)[: len(batch)]
    return episodes


def play_once(env: AnyEnv, sampler: Sampler, seed: int | None = None, **options: Any) -> list[Episode]:
    """Plays one episode in each row, in this process alone. `options` are for `reset`."""
    handle = EnvHandle(env)
    return _Rows(handle, sampler, options).play(handle.rows, seed)


def rollout_size(env: EnvHandle, n_episodes: int | None, group_size: int | None = None) -> int:
    """Returns `n_episodes`, or by default the fewest that fill every row and every group."""
    rows = env.rows * distributed.size()
    size = group_size or 1
    require(
        rows % size == 0 or not env.is_batched,
        f"The env's {rows} rows must be a multiple of group_size={size}, so that scorers get whole groups.",
    )
    smallest = rows if env.is_batched else rows * size
    count = n_episodes or smallest
    require(count % rows == 0, f"n_episodes={count} must be a multiple of the env's {rows} rows.")
    require(
        count % smallest == 0,
        f"n_episodes={count} must be a multiple of {smallest} to fill groups of {size}.",
    )
    return count


def _were_dealt_together(one: Episode, other: Episode) -> bool:
    """An environment writes its own first messages, which TRL's may draw at random."""
    if "seed" in one.info and "seed" in other.info:
        return one.info["seed"] == other.info["seed"]
    return one.prompt == other.prompt


def generate(
    sampler: LocalSampler,
    prompt_format: PromptFormat,
    rules: StopRules,
    prompts: PromptSource,
    batch_size: int,
) -> list[str]:
    require_count(batch_size=batch_size)
    require(not isinstance(prompts, str), f"generate takes a list, such as [{prompts!r:.40}], or a Path.")
    if isinstance(prompts, list | tuple) and not prompts:
        return []
    task = Task(
        tokenizer=rules.tokenizer,
        prompts=list(map(prompt_format.as_chat, load_prompts(prompts))),
        split="all",
        max_new_tokens=rules.max_new_tokens,
        stop_tokens=sorted(rules.stop_ids),
        stop_strings=rules.stop_strings,
        chat_template_kwargs=dict(prompt_format.chat_template_kwargs or {}),
        keep_special_tokens=rules.keep_special_tokens,
    )
    task.set_encoder_decoder(sampler.lm.is_encoder_decoder)
    task.check_fits(sampler.lm.room_for_prompt(rules.max_new_tokens))
    envs = TextGenVectorEnv(task, even_rows(len(task.prompts), batch_size))
    return [episode.info["completion"] for episode in play_prompts(envs, sampler, task.prompts)]
