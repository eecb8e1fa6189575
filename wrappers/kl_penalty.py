"""Charges a policy for moving away from a reference model."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from textenv import distributed
from textenv.core.transcript import Transcript, read_observation
from textenv.envs.info import EpisodeInfo
from textenv.envs.stack import AnyEnv, find, rules_of
from textenv.errors import InputError, TrainingWarning, require, require_count
from textenv.lm.loading import ModelSource, check_same_vocabulary, has_tokenizer, is_name
from textenv.lm.log_probs import log_ratios
from textenv.lm.model import LanguageModel
from textenv.lm.storage import Weights
from textenv.wrappers.action_spaces import random_tokens
from textenv.wrappers.final_reward import FinalReward, FinalRewardBase, FinalStep, settle_some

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
        weights: Weights = "fp32",
    ) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        require(not find(env, KLPenaltyBase), "This env already has a KLPenalty: KL would be applied twice.")
        require(0 <= coef < math.inf, f"The KL coefficient must be at least 0, not {coef}.")
        if target is not None:
            require(target > 0 and coef > 0, "A KL target and its coefficient must be above 0.")
        require_count(horizon=horizon)
        require(
            reference is not None or weights == "fp32",
            "weights is for a `reference`. Set the agent's instead.",
        )
        self.coef = coef
        self.target = target
        self.horizon = horizon
        rules = rules_of(env)
        self._max_new_tokens = rules.max_new_tokens
        self._max_actions = rules.max_actions
        self.reference: LanguageModel | None = None
        if isinstance(reference, LanguageModel):  # From the spec of another KLPenalty.
            self.reference = reference
        elif reference is not None:
            loaded = LanguageModel.for_reading(
                reference, None if has_tokenizer(reference) else rules.tokenizer, weights=weights
            )
            check_same_vocabulary(rules.tokenizer, loaded.tokenizer, "The reference")
            # A copy of a loaded model, because the same object may be the one that is trained.
            self.reference = loaded if is_name(reference) else loaded.frozen_copy(share=False)
            if not is_name(reference):  # So the spec, too, holds the copy.
                self._arguments |= {
                    key: self.reference for key, each in self._arguments.items() if each is reference
                }
        self._space = random_tokens(env.action_space)
        self.action_space: Any = self._space
        self._bound: Binding | None = None
        self._has_warned = False
        # While an agent plays: each row's log-probs as sampled, or None where its episode is over and unread.
        self.sampled: Sequence[Sequence[float] | None] | None = None

    def bind(
        self, log_probs: LogProbs, temperature: float = 1.0, default_reference: LanguageModel | None = None
    ) -> None:
        """Names the policy. Our agents and policies do this themselves.

        :param log_probs: given `(prompt_ids, completion_ids)` pairs, returns for each the log-prob of every
            completion token
        """
        reference = self.reference or default_reference
        if reference is None:
            raise InputError("Give KLPenalty a `reference` model to compare this policy with.")
        self._bound = Binding(log_probs, reference, temperature)

    def settle(self, endings: Sequence[FinalStep]) -> list[FinalReward]:
        steps = [step for step in endings if self.sampled is None or self.sampled[step.row] is not None]
        transcripts = [read_observation(step.observation, self._max_new_tokens)[0] for step in steps]
        if self._bound is None and self._are_random(steps, transcripts):
            if not self._has_warned:
                self._has_warned = True
                message = "KLPenalty has no policy to measure, so it charges nothing for random actions."
                warnings.warn(f"{message} {_HOW_TO_BIND}", TrainingWarning, stacklevel=2)
            return settle_some(endings, [], list)
        log_probs: Sequence[Any]
        if self.sampled is None:
            log_probs = self._binding().log_probs(transcripts)
        else:
            log_probs = [self.sampled[step.row] for step in steps]
        infos = self.penalize(transcripts, log_probs, [step.reward for step in steps])
        return settle_some(
            endings, steps, lambda: (FinalReward(info["reward_with_kl"], info) for info in infos)
        )

    def penalize(
        self, transcripts: Sequence[Transcript], log_probs: Sequence[ArrayLike], last_rewards: Sequence[float]
    ) -> list[EpisodeInfo]:
        """The penalty of finished episodes, as keys for their infos. It also adapts `coef`."""
        _, reference, temperature = self._binding()
        infos = []
        all_ratios = log_ratios(log_probs, reference, transcripts, temperature)
        for ratios, reward in zip(all_ratios, last_rewards, strict=True):
            padded = np.zeros(self._max_actions)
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

    def _are_random(self, steps: Sequence[FinalStep], transcripts: Sequence[Transcript]) -> bool:
        """Whether the last actions came from `action_space.sample()`, as a checker's do, and so from no policy."""
        sampled = np.atleast_1d(self._space.last_sample)
        pairs = zip(steps, transcripts, strict=True)
        return self._space.last_sample is not None and all(
            transcript.completion[-1] == sampled[step.row] for step, transcript in pairs
        )

    def _binding(self) -> Binding:
        if self._bound is None:
            raise InputError(f"KLPenalty has no policy to measure. {_HOW_TO_BIND}")
        return self._bound
