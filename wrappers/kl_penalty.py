"""Charges a policy for moving away from a reference model."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from textenv import distributed
from textenv.core.episode import Episode, EpisodeInfo, Observation, Segment, by_episode, follow
from textenv.core.observation import read_segments
from textenv.core.stopwatch import timed
from textenv.core.transcript import Transcript
from textenv.envs.stack import AnyEnv, find, rules_of
from textenv.errors import InputError, TrainingWarning, require, require_count
from textenv.lm.load.dtypes import WeightDtype
from textenv.lm.loading import ModelSource, check_same_vocabulary, has_tokenizer, is_name
from textenv.lm.log_probs import episode_log_probs
from textenv.lm.model import LanguageModel
from textenv.wrappers.action_mask import random_tokens
from textenv.wrappers.base import FinalReward, FinalRewardBase, FinalStep, settle_some

LogProbs = Callable[[Sequence[Transcript]], Sequence[np.ndarray]]

_HOW_TO_BIND = (
    "To bind a policy, train on this env with a textenv agent, or call agent.policy.bind(env), "
    "or wrapper.bind(log_probs) with your own function."
)


class Binding(NamedTuple):
    log_probs: LogProbs
    reference: LanguageModel
    temperature: float


def adapt(coef: float, error: float, share_of_horizon: float) -> float:
    """The proportional controller of Ziegler et al. (2019). `error` is relative to the target."""
    return coef * (1 + min(0.2, max(-0.2, error)) * min(1.0, share_of_horizon))


@timed("reference")
def log_ratios(
    log_probs: Sequence[ArrayLike],
    reference: LanguageModel,
    episodes: Sequence[Sequence[Transcript]],
    temperature: float,
) -> list[np.ndarray]:
    """Returns log policy - log reference at each action of each episode. Their sum estimates its KL."""
    references = by_episode(lambda texts: episode_log_probs(reference, texts, temperature), episodes)
    ratios = []
    for given, theirs in zip(log_probs, references, strict=True):
        ours = np.asarray(given, dtype=np.float64)
        require(ours.shape == theirs.shape, f"Got {ours.size} log-probs for {len(theirs)} completion tokens.")
        require(not np.isnan(ours).any(), "The log-prob of a completion token is missing.")
        ratios.append(ours - theirs)
    return ratios


def measure_kl(episodes: Sequence[Episode], reference: LanguageModel, temperature: float) -> None:
    """Adds "kl" and "log_ratios" to the info of each episode, and charges nothing."""
    contexts = [episode.transcripts for episode in episodes]
    all_ratios = log_ratios([episode.log_probs for episode in episodes], reference, contexts, temperature)
    for episode, ratios in zip(episodes, all_ratios, strict=True):
        episode.info["kl"] = float(ratios.sum())
        episode.info["log_ratios"] = ratios


class KLPenaltyBase(FinalRewardBase):
    """Takes `coef * sum(log policy - log reference)` from the last reward. It goes outermost.

    `info["kl"]` is that sum, in nats, and `info["kl_terms"]` is each token's share of the change in reward.
    The reference is read at the policy's temperature, with no top-k, top-p or mask.

    :param reference: a hub name, a folder or a loaded model; by default the agent's starting weights
    :param coef: reward lost for each nat
    :param target: adapt `coef` so that episodes average this many nats
    :param horizon: episodes over which `coef` changes by at most 20%
    :param weights: how `reference` is held. "bf16" and "nf4" also run all but its head in bf16.
    """

    def __init__(
        self,
        env: AnyEnv,
        reference: ModelSource | None = None,
        coef: float = 0.05,
        target: float | None = None,
        horizon: int = 256,
        weights: WeightDtype = "fp32",
    ) -> None:
        super().__init__(env)
        require(not find(env, KLPenaltyBase), "This env already has a KLPenalty: KL would be applied twice.")
        require(0 <= coef < math.inf, f"The KL coefficient must be at least 0, not {coef}.")
        if target is not None:
            require(target > 0 and coef > 0, "A KL target and its coefficient must be above 0.")
        require_count(horizon=horizon)
        is_own = reference is not None
        require(is_own or weights == "fp32", "weights is for a `reference`. Set the agent's instead.")
        self.coef = coef
        self.target = target
        self.horizon = horizon
        self._rules = rules = rules_of(env)
        self.reference: LanguageModel | None = None
        if isinstance(reference, LanguageModel):  # From the spec of another KLPenalty.
            self.reference = reference
        elif reference is not None:
            tokenizer = None if has_tokenizer(reference) else rules.tokenizer
            loaded = LanguageModel.for_reading(reference, tokenizer, weights=weights)
            check_same_vocabulary(rules.tokenizer, loaded.tokenizer, "The reference")
            # A copy of a loaded model, because the same object may be the one that is trained.
            self.reference = loaded if is_name(reference) else loaded.frozen_copy(share=False)
            if not is_name(reference):  # So the spec, too, holds the copy.
                keys = [key for key, each in self._arguments.items() if each is reference]
                self._arguments |= dict.fromkeys(keys, self.reference)
        self._space = random_tokens(env.action_space)
        self.action_space: Any = self._space
        self._bound: Binding | None = None
        self._has_warned = False
        # False in an evaluation, which measures KL by itself.
        self.training = True
        rows = getattr(env, "num_envs", 1)
        self._has_turns = "is_action" in getattr(env.observation_space, "spaces", ())
        self._segments: list[list[Segment]] = [[] for _ in range(rows)]
        self._actions = np.zeros(rows, dtype=np.int64)
        self._is_held = np.zeros(rows, dtype=bool)
        # While an agent plays: each row's log-probs as sampled, or None where its episode is over and unread.
        self.sampled: Sequence[Sequence[float] | None] | None = None

    def bind(
        self, log_probs: LogProbs, temperature: float = 1.0, default_reference: LanguageModel | None = None
    ) -> None:
        """Names the policy. Our agents and policies do this themselves.

        :param log_probs: given transcripts, returns for each the log-prob of every sampled token. One of a
            single turn unpacks as `prompt_ids, completion_ids`.
        """
        reference = self.reference or default_reference
        if reference is None:
            raise InputError("Give KLPenalty a `reference` model to compare this policy with.")
        self._bound = Binding(log_probs, reference, temperature)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = super().reset(seed=seed, options=options)  # type: ignore[misc]
        chosen = (options or {}).get("reset_mask", np.ones_like(self._is_held))
        if self._has_turns:
            contexts = read_segments(observation, self._rules.max_new_tokens, info)
            self._begin(np.flatnonzero(chosen).tolist(), contexts)
        return observation, info

    def step(self, action: Any) -> Any:
        # A held row's action is the one with which it ended its turn.
        self._actions = np.where(self._is_held, self._actions, np.reshape(action, -1))
        transition = super().step(action)  # type: ignore[misc]
        if self._has_turns:
            observation, _, terminated, truncated, info = transition
            self._follow(observation, np.atleast_1d(terminated | truncated), info)
        return transition

    def settle(self, endings: Sequence[FinalStep]) -> list[FinalReward]:
        steps = [step for step in endings if self.sampled is None or self.sampled[step.row] is not None]
        if not self.training or (self._bound is None and self._are_random(steps)):
            return settle_some(endings, [], list)
        episodes = list(map(self._transcripts, steps))
        log_probs: Sequence[Any]
        if self.sampled is None:
            log_probs = by_episode(self._binding().log_probs, episodes)
        else:
            log_probs = [self.sampled[step.row] for step in steps]
        infos = self.penalize(episodes, log_probs, [step.reward for step in steps])
        rewards = [FinalReward(info["reward_with_kl"], info) for info in infos]
        return settle_some(endings, steps, lambda: rewards)

    def penalize(
        self,
        episodes: Sequence[Sequence[Transcript]],
        log_probs: Sequence[ArrayLike],
        last_rewards: Sequence[float],
    ) -> list[EpisodeInfo]:
        """Returns the penalty of finished episodes, as keys for their infos, and adapts `coef`."""
        _, reference, temperature = self._binding()
        infos = []
        all_ratios = log_ratios(log_probs, reference, episodes, temperature)
        for ratios, reward in zip(all_ratios, last_rewards, strict=True):
            padded = np.zeros(max(self._rules.max_actions, len(ratios)))
            padded[: len(ratios)] = ratios
            terms = -self.coef * padded
            info = EpisodeInfo(kl=float(ratios.sum()), kl_terms=terms, reward_without_kl=float(reward))
            info["log_ratios"] = padded
            info["reward_with_kl"] = float(reward + terms.sum())
            infos.append(info)
        if self.target is not None and (measured := distributed.all_gather([info["kl"] for info in infos])):
            error = float(np.mean(measured)) / self.target - 1
            self.coef = adapt(self.coef, error, len(measured) / self.horizon)
        return infos

    def state_dict(self) -> dict[str, Any]:
        return {} if self.target is None else {"coef": self.coef}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.target is not None:
            self.coef = state.get("coef", self.coef)

    def _begin(self, rows: Sequence[int], contexts: Sequence[Segment]) -> None:
        for row in rows:
            self._segments[row] = [Segment(contexts[row].tokens())]
            self._is_held[row] = False

    def _follow(self, observation: Observation, done: np.ndarray, info: dict[str, Any]) -> None:
        """Keeps each episode's segments, since its last observation shows only the last."""
        contexts = read_segments(observation, self._rules.max_new_tokens, info)
        self._is_held = ~(info.get("active", True) | done)
        for row, context in enumerate(contexts):
            if done[row] and "final_obs" not in info:
                self._segments[row] = []
            elif done[row] or not self._segments[row]:
                self._begin([row], contexts)
            elif not self._is_held[row]:
                follow(self._segments[row], int(self._actions[row]), context)

    def _transcripts(self, step: FinalStep) -> list[Transcript]:
        segments = read_segments(step.observation, self._rules.max_new_tokens, step.info)
        if self._has_turns:
            follow(self._segments[step.row], int(self._actions[step.row]), segments[0])
            segments = self._segments[step.row]
        return Episode(segments).transcripts

    def _are_random(self, steps: Sequence[FinalStep]) -> bool:
        """Whether the last actions came from `action_space.sample()`, as a checker's do, and so from no policy."""
        rows, drawn = [step.row for step in steps], self._space.last_sample
        if drawn is None or (self._actions[rows] != np.atleast_1d(drawn)[rows]).any():
            return False
        if not self._has_warned:
            self._has_warned = True
            message = "KLPenalty has no policy to measure, so it charges nothing for random actions."
            warnings.warn(f"{message} {_HOW_TO_BIND}", TrainingWarning, stacklevel=2)
        return True

    def _binding(self) -> Binding:
        if self._bound is None:
            raise InputError(f"KLPenalty has no policy to measure. {_HOW_TO_BIND}")
        return self._bound
