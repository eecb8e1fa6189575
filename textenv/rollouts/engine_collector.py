"""Rollouts that an engine samples and the learner scores again, if need be while the learner is busy."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from textenv import distributed
from textenv.core.episode import Episode, transcripts_of
from textenv.core.stopwatch import timed
from textenv.core.transcript import Ids, Transcript
from textenv.envs.stack import all_tasks, env_state, load_env_state
from textenv.errors import require
from textenv.lm.model import LanguageModel
from textenv.rollouts.collector import Collector
from textenv.rollouts.env_handle import EnvHandle
from textenv.sampling.engine import EngineSampler
from textenv.sampling.engine_check import EngineCheck, rescore
from textenv.sampling.local import LocalSampler
from textenv.sampling.vllm import VLLM, Server
from textenv.wrappers.scores import NormalizeScoreBase


class EnvSnapshot(NamedTuple):
    """Where the env was before a rollout."""

    env: EnvHandle
    seed: int | None
    state: dict[str, Any]


class EngineCollector(Collector):
    """Its episodes hold the learner's log-probs, and each token's importance weight against the engine's.

    The saved state is the one before any rollout that has not been handed out. So a rollout that fails, or
    that was played ahead and never used, costs no prompts.

    :param sampler: says what the engine should sample, and scores its tokens
    :param max_lag: with 1, the next rollout is played while another thread learns from this one
    """

    sampler: LocalSampler

    def __init__(self, sampler: LocalSampler, lm: LanguageModel, engine: VLLM, max_lag: int) -> None:
        super().__init__(sampler, lm)
        self.max_lag = max_lag
        self._server = Server(engine)
        self._check = EngineCheck(self._server)
        self._random = np.random.default_rng()
        self._random_key: list[int] = []
        self._snapshot: EnvSnapshot | None = None
        # What the latest rollout was asked for with, and the next one, or its failure, if it was played ahead.
        self._request: tuple[EnvHandle, int, int | None] | None = None
        self._prefetched: list[Episode] | Exception | None = None

    @contextmanager
    def training(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._rewind()
            self._server.withdraw()

    def publish(self, version: int) -> None:
        require(isinstance(self.sampler, LocalSampler), "Give an agent an engine or a sampler, not both.")
        check_engine_can_play(self.env, self.sampler, self.max_lag)
        if isinstance(self._prefetched, Exception):
            raise self._prefetched
        distributed.barrier()  # No process is still sampling.
        self._server.publish(self.lm, version)
        self.version = version
        # From the seed and the step alone, so that a checkpoint needs no state for it.
        key = [self.sampler.generator.initial_seed() if self.sampler.generator else 0, version]
        if key != self._random_key:
            self._random = np.random.default_rng(key)
            self._random_key = key

    def during_update(self, update: Callable[[], None], is_last: bool) -> None:
        """Moves the update to another thread, because users' scorers and tools must stay on this one."""
        if not self.max_lag or is_last or self._request is None:
            return update()
        _, count, group_size = self._request
        sampler = self._engine_sampler()
        device = self.lm.device
        # Each thread has its own current GPU.
        choose_device = None if device.type == "cpu" else lambda: torch.accelerator.set_device_index(device)
        with ThreadPoolExecutor(1, "textenv-update", choose_device) as thread:
            updating = thread.submit(update)
            self._take_snapshot()
            try:
                with timed("sampling"):
                    episodes = self._play(sampler, count, group_size)
                self._check.check_weights()
                self._prefetched = episodes
            except Exception as error:  # It belongs to the next rollout. This one's update still counts.
                self._prefetched = error
            updating.result()

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if self._snapshot is None or self._snapshot.env is not self.env:
            return state
        return {"env_seed": self._snapshot.seed, "env": state["env"] | self._snapshot.state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._rewind()
        super().load_state_dict(state)

    def _sample(self, count: int, group_size: int | None) -> list[Episode]:
        sampler = self._engine_sampler()
        request = self.env, count, group_size
        ahead = self._prefetched if isinstance(self._prefetched, list) and request == self._request else None
        if ahead is None:
            self._rewind()
            self._take_snapshot()
            require(
                sampler.max_length <= (context := self._server.max_model_len()),
                f"The env allows {sampler.max_length} tokens of prompt and completion, and the engine {context}. "
                f"Start vLLM with --max-model-len {sampler.max_length}, or lower the env's limits.",
            )
        self._request = request
        self._prefetched = None
        episodes = ahead or self._play(sampler, count, group_size)
        longest = max(transcripts_of(episodes), key=lambda transcript: len(transcript.actions))
        self._check.expect(self.lm, self.version, longest)
        if not ahead:
            self._check.check_weights()
        self._correct(episodes, self._probe(sampler, ahead[0].prompt) if ahead else None)
        self._snapshot = None
        return episodes

    def _engine_sampler(self) -> EngineSampler:
        max_length = int(min(self.env.width, self.lm.room_for_prompt(0)))
        sampling, rules = self.sampler.sampling, self.env.rules
        return EngineSampler(self._server, sampling, rules, max_length, self.lm.vocab_size, self._random)

    def _probe(self, sampler: EngineSampler, prompt: Ids) -> float:
        """Checks a few short samples, since a rollout that lags cannot show the gap for the same weights."""
        samples = sampler.short_samples(prompt, count=16, tokens=4)
        transcripts = [Transcript.of(prompt, [token for token, _ in each]) for each in samples]
        reported = np.array([log_prob for each in samples for _, log_prob in each])
        return self._check.check_samples(
            self.sampler, transcripts, reported, rescore(self.sampler, transcripts)
        )

    def _correct(self, episodes: Sequence[Episode], gap: float | None) -> None:
        """Puts the learner's log-probs in place of the engine's. With no `gap` from a probe, it checks them too."""
        transcripts = transcripts_of(episodes)
        rescored = rescore(self.sampler, transcripts)
        reported = np.concatenate([episode.log_probs for episode in episodes])
        if gap is None:
            gap = self._check.check_samples(self.sampler, transcripts, reported, rescored)
        log_ratios = rescored.log_probs - reported
        cap = np.log(self._server.options.max_ratio)
        for episode, end in zip(episodes, np.cumsum(list(map(len, episodes))), strict=True):
            own = slice(end - len(episode), end)
            episode.importance = np.exp(np.minimum(log_ratios[own], cap)).tolist()
            episode.log_probs = rescored.log_probs[own].tolist()
            episode.allowed = rescored.allowed[own]
            episode.values = rescored.values[own]
        log_ratios = np.concatenate(distributed.all_gather([log_ratios]))
        self.metrics = {
            "engine/gap": float(np.mean(distributed.all_gather([gap]))),
            "engine/capped_fraction": float((log_ratios > cap).mean()),
        }
        if self.max_lag:
            self.metrics["engine/lag"] = self.version - episodes[0].version
            self.metrics["engine/gap_with_lag"] = float(np.abs(log_ratios).mean())

    def _take_snapshot(self) -> None:
        self._snapshot = EnvSnapshot(self.env, self.seed, copy.deepcopy(env_state(self.env.played)))

    def _rewind(self) -> None:
        """Drops any rollout that was not handed out."""
        if self._snapshot is not None:
            load_env_state(self._snapshot.env.played, self._snapshot.state)
            if self.seed is None:  # Or it has been set since.
                self.seed = self._snapshot.seed
        self._prefetched = self._snapshot = None


def check_engine_can_play(env: EnvHandle, sampler: LocalSampler, max_lag: int) -> None:
    """Refuses what the engine cannot do, by name."""
    beyond_an_engine = {
        "apply action masks (ActionMask, or an env's action_masks)": env.read_masks,
        "apply NLPO's mask model": sampler.mask_model,
        "apply sampling.repetition_penalty, since vLLM's counts the prompt too": (
            sampler.sampling.repetition_penalty != 1
        ),
        "be given images": env.image_prompt,
        "run an encoder-decoder model": sampler.lm.is_encoder_decoder,
        "run a model with Quark's reward tokens": sampler.lm.prefix,
    }
    for what, is_asked in beyond_an_engine.items():
        require(not is_asked, f"An engine cannot {what}. Leave `engine` unset to sample in this process.")
    require(
        not env.nested_penalties,
        "With an engine, KL is charged after the learner has scored the episodes. Use kl_coef, or put the "
        "KL wrapper outermost, around the vector env.",
    )
    users = ", ".join(type(layer).__name__ for layer in env.policy_users)
    require(not (max_lag and users), f"{users} runs the policy, which max_lag=1 is changing. Set max_lag=0.")
    has_statistics = any(isinstance(layer, NormalizeScoreBase) for layer in env.layers)
    has_statistics |= any(task.prompt_sampling == "learnable" for task in all_tasks(env.envs))
    require(
        not (max_lag and has_statistics and distributed.size() > 1),
        "Processes cannot share NormalizeScore's or learnable prompts' scores during an update. Set max_lag=0.",
    )
