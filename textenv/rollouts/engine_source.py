"""Rollouts that an engine samples and the learner scores again, if need be while the learner is busy."""

import concurrent.futures
import copy
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import numpy as np
from gymnasium import spaces

from textenv import distributed
from textenv.envs.stack import AnyVectorEnv, find, layers, mask_reader, rules_of
from textenv.envs.state import env_state, load_env_state
from textenv.errors import require
from textenv.lm import placement
from textenv.lm.model import LanguageModel
from textenv.rollouts.source import RolloutSource
from textenv.rollouts.trajectory import Trajectory
from textenv.sampling.engine import EngineSampler
from textenv.sampling.engine_check import EngineCheck
from textenv.sampling.local import LocalSampler
from textenv.sampling.publishing import Publisher
from textenv.sampling.rescoring import rescore
from textenv.sampling.vllm import VLLM
from textenv.wrappers.kl_penalty import KLPenaltyBase
from textenv.wrappers.normalizing import NormalizeScoreBase
from textenv.wrappers.vector import KLPenalty

Batches = list[list[Trajectory]]
# A rollout that lags cannot show how far the engine is off for the same weights, so a few short samples do.
_PROBE_SAMPLES = 16
_PROBE_TOKENS = 4


class _Place(NamedTuple):
    """Where the env was before a rollout."""

    envs: AnyVectorEnv
    seed: int | None
    state: dict[str, Any]


class _Ahead(NamedTuple):
    request: tuple[AnyVectorEnv, int, dict[str, Any]]
    batches: concurrent.futures.Future[Batches]


class EngineSource(RolloutSource):
    """Its trajectories hold the learner's log-probs, and each token's importance weight against the engine's.

    The saved state is the one before any rollout that has not been handed out. So a rollout that fails, or
    that was played ahead and never used, costs no prompts.

    :param sampler: says what the engine should sample, and scores its tokens
    :param max_lag: with 1, a thread plays the next rollout while this one is learned from
    """

    sampler: LocalSampler

    def __init__(self, sampler: LocalSampler, lm: LanguageModel, engine: VLLM, max_lag: int) -> None:
        super().__init__(sampler, lm)
        self.engine = engine
        self.max_lag = max_lag
        # Those of the latest rollout.
        self.metrics: dict[str, float] = {}
        self._publisher = Publisher(engine)
        self._check = EngineCheck(self._publisher)
        self._random = np.random.default_rng()
        self._random_key: list[int] = []
        # None outside a run.
        self._is_last: Callable[[int, int], bool] | None = None
        self._place: _Place | None = None
        self._ahead: _Ahead | None = None

    @contextmanager
    def training(self, is_last: Callable[[int, int], bool]) -> Iterator[None]:
        self._rewind()
        self._is_last = is_last
        try:
            yield
            self._rewind()  # Not after an error: the thread may be waiting for a server that has stalled.
        finally:
            self._is_last = None
            self._publisher.withdraw()

    def wait(self) -> None:
        if self._ahead:
            concurrent.futures.wait([self._ahead.batches])

    def publish(self, version: int) -> None:
        require(isinstance(self.sampler, LocalSampler), "Give an agent an engine or a sampler, not both.")
        if self._ahead and self._is_last:
            self._ahead.batches.result()
        else:
            self._rewind()
        distributed.barrier()  # No process is still sampling.
        self._publisher.publish(self.lm, version)
        self.version = version
        # From the seed and the step alone, so that a checkpoint needs no state for it.
        key = [self.sampler.generator.initial_seed() if self.sampler.generator else 0, version]
        if key != self._random_key:
            self._random = np.random.default_rng(key)
            self._random_key = key

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if self._place is None or self._place.envs is not self._played_envs:
            return state
        return {"env_seed": self._place.seed, "env": state["env"] | self._place.state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._rewind()
        super().load_state_dict(state)

    def _batches(self, resets: int, options: dict[str, Any]) -> Batches:
        sampler = self._engine_sampler()

        def play() -> Batches:
            return [self._play(sampler, options) for _ in range(resets)]

        def play_and_check() -> Batches:
            with placement.agent_on(self.lm.device):
                batches = play()
            self._check.check_weights()
            return batches

        request = self.envs, resets, options
        ahead = self._ahead if self._ahead and self._ahead.request == request else None
        if ahead is None:
            self._rewind()
            self._place = self._present_place()
        batches = ahead.batches.result() if ahead else play()
        self._ahead = None
        played = [each for batch in batches for each in batch]
        self._check.expect(self.lm, self.version, max(played, key=len).transcript)
        if ahead is None:
            self._check.check_weights()
        lag = self.version - played[0].version
        gap = self._probe(sampler, played[0]) if ahead else None

        lengths = distributed.all_gather([len(each) for each in played])
        next_place = None
        if self.max_lag and self._is_last and not self._is_last(len(lengths), sum(lengths)):
            next_place = self._present_place()
            self._ahead = _Ahead(request, _in_thread(play_and_check))
        self._correct(played, gap, lag)
        for batch in batches:
            self._penalize(batch)
        self._place = next_place
        return batches

    def _engine_sampler(self) -> EngineSampler:
        [width] = cast(spaces.Dict, self.envs.single_observation_space)["input_ids"].shape or ()
        max_length = int(min(width, self.lm.room_for_prompt(0)))
        rules = rules_of(self.envs)
        return EngineSampler(
            self._publisher, self.sampler.sampling, rules, max_length, self.lm.vocab_size, self._random
        )

    def _probe(self, sampler: EngineSampler, example: Trajectory) -> float:
        transcripts, log_probs = sampler.short_samples(
            example.transcript.prompt, _PROBE_SAMPLES, _PROBE_TOKENS
        )
        return self._check.check_samples(
            self.sampler, transcripts, log_probs, rescore(self.sampler, transcripts)
        )

    def _correct(self, played: Sequence[Trajectory], gap: float | None, lag: int) -> None:
        """Puts the learner's log-probs in place of the engine's. With no `gap` from a probe, it checks them too."""
        transcripts = [each.transcript for each in played]
        reported = [each.log_probs for each in played]
        rescored = rescore(self.sampler, transcripts)
        if gap is None:
            gap = self._check.check_samples(self.sampler, transcripts, reported, rescored)
        cap = np.log(self.engine.max_ratio)
        log_ratios = [ours.log_probs - theirs for ours, theirs in zip(rescored, reported, strict=True)]
        for trajectory, ours, log_ratio in zip(played, rescored, log_ratios, strict=True):
            trajectory.log_probs = ours.log_probs.tolist()
            trajectory.allowed = ours.allowed
            trajectory.values = ours.values
            trajectory.importance = np.exp(np.minimum(log_ratio, cap)).tolist()
        every_ratio = np.concatenate(distributed.all_gather(log_ratios))
        self.metrics = {
            "engine/gap": float(np.mean(distributed.all_gather([gap]))),
            "engine/capped_fraction": float((every_ratio > cap).mean()),
        }
        if self.max_lag:
            self.metrics |= {"engine/lag": lag, "engine/gap_with_lag": float(np.abs(every_ratio).mean())}

    def _present_place(self) -> _Place:
        return _Place(self._played_envs, self.seed, copy.deepcopy(env_state(self._played_envs)))

    def _rewind(self) -> None:
        """Drops any rollout that was not handed out."""
        self.wait()
        if self._place is not None:
            load_env_state(self._place.envs, self._place.state)
            if self.seed is None:  # Or it has been set since.
                self.seed = self._place.seed
        self._ahead = self._place = None


def check_engine_can_play(envs: AnyVectorEnv, sampler: LocalSampler, max_lag: int) -> None:
    """Refuses what the engine cannot do, by name."""
    inner = envs.env if type(envs) is KLPenalty else envs
    beyond_an_engine = {
        "apply action masks (ActionMask, or an env's action_masks)": mask_reader(envs),
        "apply NLPO's mask model": sampler.mask_model,
        "apply sampling.repetition_penalty, since vLLM's counts the prompt too": (
            sampler.sampling.repetition_penalty != 1
        ),
        "run an encoder-decoder model": sampler.lm.is_encoder_decoder,
        "run a model with Quark's reward tokens": sampler.lm.prefix,
    }
    for what, is_asked in beyond_an_engine.items():
        require(not is_asked, f"An engine cannot {what}. Leave `engine` unset to sample in this process.")
    require(
        not find(inner, KLPenaltyBase),
        "With an engine, KL is charged after the learner has scored the episodes. Use kl_coef, or make "
        "textenv.wrappers.vector.KLPenalty the outermost wrapper.",
    )
    if not max_lag:
        return
    for layer in layers(envs):
        require(
            not hasattr(type(layer), "bind_policy"),
            f"{type(layer).__name__} runs the policy, which max_lag=1 would be changing meanwhile. Set max_lag=0.",
        )
    require(
        distributed.size() == 1 or not find(envs, NormalizeScoreBase),
        "NormalizeScore cannot share its statistics between processes during an update. Set max_lag=0.",
    )


def _in_thread(work: Callable[[], Batches]) -> concurrent.futures.Future[Batches]:
    """Not an executor, whose threads Python waits for at exit."""
    future: concurrent.futures.Future[Batches] = concurrent.futures.Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="textenv-rollout", daemon=True).start()
    return future
