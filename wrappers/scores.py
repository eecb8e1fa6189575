"""Wrappers that add scorers to an env, pay a score token by token, or normalise it."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from textenv import distributed
from textenv.core.episode import EpisodeInfo, is_skipped, last_transition
from textenv.envs.env import TextEnvBase
from textenv.envs.stack import AnyEnv, all_tasks, find, has_state, scorer_groups
from textenv.errors import ScorerError, require, require_choice
from textenv.scorers.elo import EloTournament
from textenv.scorers.weighted import Scorers, ScorerWeights, WeightedScorers
from textenv.wrappers.base import FinalReward, FinalRewardBase, FinalStep, RecordsArguments, settle_some
from textenv.wrappers.kl_penalty import KLPenaltyBase


class ScoreBase(FinalRewardBase):
    """Adds the weighted scores of the finished text to the last reward and to `info["score"]`.

    Each term is in `info["scores"]`, unweighted. An episode that was cut short from outside is not scored.

    :param scorer: a function, or a list or dict of them
    :param weights: a list or dict; 1 for each by default
    """

    def __init__(self, env: AnyEnv, scorer: Scorers, weights: ScorerWeights | None = None) -> None:
        super().__init__(env)
        tasks = all_tasks(env)
        taken = [name for owner in [*tasks, *find(env, ScoreBase)] for name in owner.scorers.weights]  # type: ignore[attr-defined]
        self.scorers = WeightedScorers(scorer, weights, taken)
        require(self.scorers.weights, "Score needs at least one scorer.")
        for task in tasks:
            self.scorers.check_columns(task.prompts)

    def settle(self, endings: Sequence[FinalStep]) -> list[FinalReward]:
        # An episode whose environment failed is skipped already, and may have no text at all.
        scored = [step for step in endings if "sample" in step.info and "error" not in step.info]
        samples = [step.info["sample"] for step in scored]
        has_terms = [bool(step.info.get("scores")) for step in scored]
        return settle_some(endings, scored, lambda: map(self._add, scored, self.scorers(samples, has_terms)))

    def _add(self, step: FinalStep, terms: dict[str, float]) -> FinalReward:
        total = self.scorers.total(terms)
        added = EpisodeInfo(score=step.info["score"] + total, scores=step.info.get("scores", {}) | terms)
        return FinalReward(0.0 if is_skipped(added) else step.reward + total, added)


class DenseScoreBase(RecordsArguments):
    """Scores the text so far after every token, and pays each token the change that it made.

    The term is then no longer paid at the end. `info["score"]` stays as it was.

    :param term: the name of one of the env's scorers, as in `info["scores"]`
    :param min_risk: for a term that is the probability of being acceptable. Pay the fall in the logarithm of the
        risk, `1 - term`, so that every halving earns the same, down to this risk.
    """

    def __init__(self, env: AnyEnv, term: str, min_risk: float | None = None) -> None:
        super().__init__(env)
        if min_risk is not None:
            require(0 < min_risk < 1, f"min_risk must be between 0 and 1, or None, not {min_risk}.")
        self._text_envs = find(env, TextEnvBase)
        require(
            self._text_envs, "DenseScore cannot read other processes' texts. Wrap each single env instead."
        )
        has_turns = self._text_envs[0].task.has_turns
        require(not has_turns, "DenseScore is for one turn of text. An environment can pay for each turn.")
        for dense in find(env, DenseScoreBase):
            require(dense.term != term, f"This env already pays {term!r} token by token.")
        for inner in find(env, FinalRewardBase):
            advice = f"Put DenseScore inside {type(inner).__name__}, which changes the last reward."
            require(isinstance(inner, ScoreBase), advice)
        groups = {name: group for group in scorer_groups(env) for name in group.scorers}
        require_choice("term", term, groups)
        scorer, weight = groups[term].scorers[term], groups[term].weights[term]
        require(weight, f"The term {term!r} has a weight of 0, so DenseScore would pay nothing.")
        require(
            not has_state(scorer) and not isinstance(scorer, EloTournament),
            f"DenseScore cannot pay {term!r}: its score of one text depends on the others that it is given.",
        )
        # A copy, because a critique task's scorers revise the text before they read it.
        self.scorers = copy.copy(groups[term])
        self.scorers.scorers, self.scorers.weights = {term: scorer}, {term: weight}
        self.term: str = term
        self.min_risk = min_risk
        # False in an evaluation, which reads no rewards and so is spared the scoring.
        self.training = True
        rows = getattr(env, "num_envs", 1)
        # Of each row: the potential of the text that was last scored, and its tokens.
        self._potentials = np.zeros(rows)
        self._lengths = np.zeros(rows, dtype=int)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        start = super().reset(seed=seed, options=options)  # type: ignore[misc]
        self._lengths[(options or {}).get("reset_mask", slice(None))] = -1
        self._payments({})
        return start

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = super().step(action)  # type: ignore[misc]
        rows = np.flatnonzero(terminated | truncated).tolist()
        if np.ndim(reward):
            reward = reward + self._payments({row: last_transition(info, row)[1] for row in rows})
        else:
            reward = float(reward + self._payments(dict.fromkeys(rows, info))[0])
        return observation, reward, terminated, truncated, info

    def _payments(self, endings: Mapping[int, EpisodeInfo]) -> np.ndarray:
        """What to add to each row's reward, given the last infos of the rows that have just ended."""
        payments = np.zeros(len(self._lengths))
        if not self.training:
            return payments
        for row, info in endings.items():
            if not is_skipped(info) and (score := info.get("scores", {}).get(self.term)) is not None:
                payments[row] = self._potential(score) - self._potentials[row] - score
        samples = [sample for inner in self._text_envs for sample in inner.samples_so_far()]
        lengths = np.array([len(sample.completion_ids) for sample in samples])
        is_new = lengths != self._lengths
        for row in endings:  # Its text is new only if the same step has reset it.
            is_new[row] = lengths[row] == 0
        self._lengths = lengths
        rows = np.flatnonzero(is_new).tolist()
        found = self.scorers([samples[row] for row in rows], [True] * len(rows)) if rows else []
        for row, terms in zip(rows, found, strict=True):
            score = terms.get(self.term, math.nan)
            before = self._potentials[row] if lengths[row] else 0.0
            self._potentials[row] = before if math.isnan(score) else self._potential(score)
            if lengths[row]:
                payments[row] = self._potentials[row] - before
        return self.scorers.weights[self.term] * payments

    def _potential(self, score: float) -> float:
        if self.min_risk is None:
            return score
        if not 0 <= score <= 1:
            raise ScorerError(f"min_risk is for a probability, but the scorer {self.term!r} gave {score}.")
        return -math.log(max(1.0, (1 - score) / self.min_risk))


# A spread below this is rounding, and dividing by it would blow the reward up.
MIN_STD = 1e-6


class NormalizeScoreBase(FinalRewardBase):
    """Changes the last reward of each scored episode, as PPO-max does. `info["score"]` stays as it was.

    The mean and the sample standard deviation are over every such reward so far, this step's included.
    Gymnasium's `NormalizeReward` differs: it tracks discounted returns, token by token.
    After turns, it is the sum of all the episode's rewards that is normalised, by a change to the last.

    :param center: subtract the mean
    :param scale: divide by the standard deviation, once there is one
    :param clip: then limit the reward to this, either way
    """

    def __init__(
        self, env: AnyEnv, center: bool = True, scale: bool = True, clip: float | None = 10.0
    ) -> None:
        super().__init__(env)
        has_penalty = find(env, KLPenaltyBase)
        require(not has_penalty, "Put NormalizeScore inside KLPenalty: the KL term is never scaled.")
        is_dense = find(env, DenseScoreBase)
        require(not is_dense, "NormalizeScore changes only the last reward, so it cannot follow DenseScore.")
        if clip is not None:
            require(clip > 0, f"clip must be above 0, or None, not {clip}: 0 would erase every score.")
        self.center = center
        self.scale = scale
        self.clip = clip
        self.count, self.mean, self.squares = 0, 0.0, 0.0
        # False in an evaluation, whose scores must not move the statistics.
        self.training = True
        # What each row's episode has been paid so far.
        self._paid = np.zeros(getattr(env, "num_envs", 1))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._paid[(options or {}).get("reset_mask", slice(None))] = 0
        return super().reset(seed=seed, options=options)  # type: ignore[misc]

    def step(self, action: Any) -> Any:
        transition = super().step(action)  # type: ignore[misc]
        _, reward, terminated, truncated, _ = transition
        self._paid = np.where(np.logical_or(terminated, truncated), 0, self._paid + reward)
        return transition

    def settle(self, endings: Sequence[FinalStep]) -> list[FinalReward]:
        scored = [step for step in endings if "score" in step.info and not is_skipped(step.info)]
        earlier = np.array([self._paid[step.row] if "turns" in step.info else 0.0 for step in scored])
        totals = earlier + [step.reward for step in scored]
        for reward in distributed.all_gather(totals.tolist()) if self.training else ():
            self.count += 1
            distance = reward - self.mean
            self.mean += distance / self.count
            self.squares += distance * (reward - self.mean)
        if self.center:
            totals -= self.mean
        std = math.sqrt(self.squares / max(1, self.count - 1))
        if self.scale and std > MIN_STD * max(1, abs(self.mean)):
            totals /= std
        if self.clip is not None:
            totals = totals.clip(-self.clip, self.clip)
        return settle_some(
            endings, scored, lambda: [FinalReward(float(each), {}) for each in totals - earlier]
        )

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "mean": self.mean, "squares": self.squares}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.count, self.mean, self.squares = state["count"], state["mean"], state["squares"]
