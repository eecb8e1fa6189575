"""Warns about runs whose reward curve would hide that they have gone wrong.

It reads only logged metrics, so a report finds the same warnings that training gave.
"""

import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from textenv import distributed
from textenv.errors import TrainingWarning
from textenv.rollouts.env_handle import EnvHandle

Row = Mapping[str, Any]
# A warning's title, its detail, and the rollout from which it holds.
Finding = tuple[str, str, int]

EPISODES_PER_WINDOW = 32
# Fewer may all fail, or all run long, by chance.
ENOUGH_EPISODES = 128
NEARLY_ALL = 0.9
COLLAPSED_SHARE = 0.5
RUNAWAY_NATS_PER_TOKEN = 1.0
# Of `rollout/repeated_pairs`.
REPETITIVE_RISE = 0.3
# Standard errors by which a score has clearly risen, and by which it probably has.
CLEAR_GAIN, LIKELY_GAIN = 2.0, 1.0
# Tokens in a turn. A budget up to the first is for a set answer, such as a digit, and is its normal end.
# One from the second up is for free text.
SET_ANSWER_TOKENS, FREE_TEXT_TOKENS = 3, 8
ENVIRONMENT_ERRORS = "rollout/endings/environment_error"
# For each warning: the metric under `rollout/` that shows it, and what to try if not `Expectations.drift_advice`.
# Those that name a cause come first, and those that may be its symptoms last.
WARNINGS = {
    "Environment failures": ("endings/environment_error", 'To see its error, set on_error="stop".'),
    "Nothing scored": ("skipped", "Check it, since nothing is learned from such episodes."),
    "Reward hacking": ("repeated_pairs", "The reward pays for this. Mend it, or add DegeneracyPenalty."),
    "KL blow-up": ("kl", "The steps are too large: lower learning_rate."),
    "No completion finishes": (
        "capped_fraction",
        "If they should end, raise max_new_tokens or set stop_strings.",
    ),
    "Constant reward": ("score", "Check the scorer, or raise sampling.temperature or max_new_tokens."),
    "Completions stopped finishing": ("capped_fraction", "Check whether the reward pays for length."),
    "Repetition": ("repeated_pairs", ""),
    "Runaway KL": ("kl", ""),
    "Length collapse": ("ep_len_mean", ""),
    "Diversity collapse": ("distinct_pairs", ""),
}


class Alarm(NamedTuple):
    """A warning that has held since the rollout `since`. `metric` is the logged value that shows it."""

    title: str
    detail: str
    advice: str
    metric: str
    since: int

    def __str__(self) -> str:
        return f"{self.title}: from rollout {self.since}, {self.detail} {self.advice}"


@dataclass(frozen=True)
class Expectations:
    """What is normal for a run.

    :param open_ended: the task has no right answer, and running into the token budget is its normal end
    :param has_endings: it is a chat or has stop strings, so its completions are meant to end
    :param learns_from_reward: False for distillation, which needs no reward and is meant to move far
    :param has_teacher: the KL penalty pulls towards another model, so there is more than the reward to learn from
    """

    open_ended: bool = False
    has_endings: bool = False
    learns_from_reward: bool = True
    has_teacher: bool = False

    @classmethod
    def of(cls, env: EnvHandle, learns_from_reward: bool) -> Self:
        has_teacher = bool(env.kl_reference and env.kl_coef)
        return cls(env.open_ended, env.has_endings, learns_from_reward, has_teacher)

    @property
    def needs_reward(self) -> bool:
        return self.learns_from_reward and not self.has_teacher

    @property
    def drift_advice(self) -> str:
        """What to change when the text degrades. An agent with a teacher takes no `kl_coef`."""
        if not self.needs_reward:
            return "Lower learning_rate, and check that the teacher writes well on these prompts."
        return "Raise kl_coef (lower kl_target, if that is set), or lower learning_rate."


class MetricWindow:
    """Means over some rollouts, from `start` on. What was not logged is NaN, which fails every comparison."""

    def __init__(self, rows: Sequence[Row], start: int = 0) -> None:
        def each(name: str, default: float = math.nan) -> np.ndarray:
            return np.array([row.get(f"rollout/{name}", default) for row in rows], dtype=float)

        def mean(values: np.ndarray) -> float:
            return float(np.average(values, weights=each("episodes")))

        self.start = start
        self.episodes = int(each("episodes").sum())
        lowest, highest = float(each("reward_min").min()), float(each("reward_max").max())
        # The reward of every episode, if they all got the same.
        self.only_reward = lowest if highest - lowest <= 1e-9 else math.nan
        has_scorer = has_score(rows[0])
        scores = each("score" if has_scorer else "ep_rew_mean")
        self.score = mean(scores)
        variance = mean(each("score_std", 0) ** 2 + (scores - self.score) ** 2)
        self.score_std = math.sqrt(variance) if has_scorer else (highest - lowest) / 4
        self.best_score = float(np.fmax.reduce(each("score_max"))) if has_scorer else highest
        self.distinct_scores = mean(each("distinct_scores"))
        self.distinct_pairs = mean(each("distinct_pairs"))
        self.repeated_pairs = mean(each("repeated_pairs"))
        tokens = mean(each("ep_len_mean"))
        self.kl_per_token = mean(each("kl")) / tokens
        self.has_turns = "rollout/turns" in rows[0]
        self.tokens_per_turn = tokens / max(mean(each("turns", 1)), 1)
        # Characters show blank text, but with turns they leave out tool calls.
        self.length = tokens if self.has_turns else mean(each("characters", tokens))
        # The share that a token limit ended. An environment reads a cut turn, and goes on.
        ended_by_limit = each("endings/length", 0) + each("endings/max_total_tokens", 0)
        self.unfinished = mean(ended_by_limit if self.has_turns else each("capped_fraction"))
        # Whether nearly all episodes are free text that the token budget ended.
        self.is_cut_off = self.unfinished >= NEARLY_ALL and self.tokens_per_turn >= FREE_TEXT_TOKENS

    def gain_over(self, earlier: Self) -> float:
        """Returns the rise of the score, in standard errors."""
        variance = self.score_std**2 / self.episodes + earlier.score_std**2 / earlier.episodes
        return (self.score - earlier.score) / max(math.sqrt(variance), 1e-6)

    def repeats_more_than(self, earlier: Self) -> bool:
        # One repeat is a large share of a short answer.
        repeats = self.repeated_pairs * (self.tokens_per_turn - 1)
        return self.repeated_pairs > earlier.repeated_pairs + REPETITIVE_RISE and repeats >= 1.5


def has_score(logged: Iterable[str]) -> bool:
    """With no scorer, the score is 0, and the reward comes from wrappers."""
    return any(name.startswith("rollout/scores/") for name in logged)


def is_converging(first: MetricWindow, now: MetricWindow, expected: Expectations) -> bool:
    """Whether answers are short, alike and far from the start because they are becoming right."""
    if not expected.learns_from_reward:
        return True
    # A reward that checks answers has few grades, or a whole number for the best. A learned one has neither.
    is_checked = now.has_turns or first.distinct_scores <= 0.5 or now.best_score.is_integer()
    is_degenerate = now.length < 0.5 or now.is_cut_off or now.repeats_more_than(first)
    return is_checked and not (expected.open_ended or is_degenerate) and now.gain_over(first) > LIKELY_GAIN


class HealthCheck:
    """Compares each window of episodes with the first. Each warning is given once."""

    def __init__(self, expected: Expectations) -> None:
        self.expected = expected
        # Those that hold now, and the titles of all that ever did.
        self.alarms: list[Alarm] = []
        self.raised: set[str] = set()
        self._warned: set[str] = set()
        self._windows: list[MetricWindow] = []
        # The rollouts that are in no window yet, by number.
        self._pending: dict[int, Row] = {}
        self._lost: list[Finding] = []

    def observe(self, rollout: int, row: Row) -> None:
        """Reads the metrics of one rollout."""
        if "rollout/episodes" not in row:
            return
        self._lost = list(self._lost_episodes(rollout, row))
        if row["rollout/episodes"]:
            self._pending[rollout] = dict(row)
        self._check(EPISODES_PER_WINDOW, is_over=False)

    def finish(self) -> None:
        """Applies the rules for a run that is over. One too short for a whole window is still checked once."""
        self._check(EPISODES_PER_WINDOW if self._windows else 2, is_over=True)

    def recall(self, rows: Iterable[tuple[int, Row]]) -> None:
        """Reads the earlier rollouts of a resumed run, whose warnings were given then."""
        for rollout, row in rows:
            self.observe(rollout, row)
        self._warned |= self.raised

    def warn(self) -> None:
        """Gives the warnings that are new."""
        for alarm in self.alarms:
            if alarm.title not in self._warned and distributed.rank() == 0:
                self._warned.add(alarm.title)
                warnings.warn(str(alarm), TrainingWarning, stacklevel=4)

    def _check(self, window_size: int, is_over: bool) -> None:
        if sum(row["rollout/episodes"] for row in self._pending.values()) >= window_size:
            self._windows.append(MetricWindow(list(self._pending.values()), min(self._pending)))
            self._pending = {}
        found = self._lost
        if self._windows:
            first, now = self._windows[0], self._windows[-1]
            found = [*found, *self._standstill(first, now, is_over), *self._drift(first, now)]
        known = {alarm.title: alarm.since for alarm in self.alarms}
        self.alarms = []
        for title, detail, since in sorted(found, key=lambda each: list(WARNINGS).index(each[0])):
            metric, advice = WARNINGS[title]
            advice = advice or self.expected.drift_advice
            self.alarms.append(Alarm(title, detail, advice, f"rollout/{metric}", known.get(title, since)))
            self.raised.add(title)

    def _lost_episodes(self, rollout: int, row: Row) -> Iterator[Finding]:
        is_unscored = not row["rollout/episodes"] and self.expected.learns_from_reward
        if (failed := row.get(ENVIRONMENT_ERRORS, 0)) >= 0.5:
            yield "Environment failures", f"the environment failed in {failed:.0%} of its episodes.", rollout
        elif row.get("rollout/endings/no_request") and is_unscored:
            yield "Nothing scored", "the program made no request.", rollout
        elif is_unscored:
            yield "Nothing scored", "a scorer skipped every episode that it got.", rollout

    def _standstill(self, first: MetricWindow, now: MetricWindow, is_over: bool) -> Iterator[Finding]:
        """Finds the reasons why nothing is being learned."""
        expected = self.expected
        recent = self._windows[-ENOUGH_EPISODES // EPISODES_PER_WINDOW :]
        episodes = sum(each.episodes for each in recent)
        has_enough = episodes >= ENOUGH_EPISODES or is_over
        run = itertools.takewhile(lambda each: each.only_reward == now.only_reward, reversed(recent))
        alike = sum(each.episodes for each in run)
        is_constant = has_enough and alike >= min(episodes, ENOUGH_EPISODES)
        is_solved = now.score > first.score + 1e-9 and now.best_score >= first.best_score
        if is_constant and expected.needs_reward and not is_solved:
            detail = f"{alike:,} episodes in a row had got {now.only_reward:.4g}, so there is nothing to learn from."
            yield "Constant reward", detail, now.start
        is_unfinished = min(first.unfinished, now.unfinished) >= NEARLY_ALL and not expected.open_ended
        if is_unfinished and has_enough and not now.gain_over(first) > LIKELY_GAIN:
            # A healthy run may take many rollouts to gain, so text that need not end is judged when it is over.
            is_stuck = is_constant or (is_over and now.tokens_per_turn > SET_ANSWER_TOKENS)
            should_end = expected.has_endings and now.is_cut_off and now.unfinished >= 0.99
            if should_end or (is_stuck and expected.needs_reward):
                detail = f"{now.unfinished:.0%} run into the token budget."
                yield "No completion finishes", detail, first.start

    def _drift(self, first: MetricWindow, now: MetricWindow) -> Iterator[Finding]:
        """Finds the ways in which the text has degraded."""
        has_gained = now.gain_over(first) > CLEAR_GAIN
        if now.repeats_more_than(first):
            detail = f"repeated token pairs rose from {first.repeated_pairs:.0%} to {now.repeated_pairs:.0%}"
            if has_gained and self.expected.learns_from_reward:
                detail += f", and the score with them, from {first.score:.3g} to {now.score:.3g}."
                yield "Reward hacking", detail, now.start
            else:
                yield "Repetition", f"{detail}.", now.start
        if first.unfinished < 0.5 and now.is_cut_off and not self.expected.open_ended:
            detail = f"the share cut at the budget rose from {first.unfinished:.0%} to {now.unfinished:.0%}."
            yield "Completions stopped finishing", detail, now.start
        if is_converging(first, now, self.expected):
            return
        if now.kl_per_token > first.kl_per_token + RUNAWAY_NATS_PER_TOKEN:
            before = self._windows[-2]
            jump = (now.kl_per_token - before.kl_per_token) / (now.start - before.start)
            is_sudden = jump > RUNAWAY_NATS_PER_TOKEN * (2 if has_gained else 0.5)
            is_blow_up = "KL blow-up" in self.raised or (is_sudden and "Runaway KL" not in self.raised)
            title = "KL blow-up" if is_blow_up else "Runaway KL"
            yield title, f"the policy is {now.kl_per_token:.1f} nats per token from its reference.", now.start
        if now.length < COLLAPSED_SHARE * first.length:
            detail = f"completions are {1 - now.length / first.length:.0%} shorter."
            yield "Length collapse", detail, now.start
        if now.distinct_pairs < COLLAPSED_SHARE * first.distinct_pairs:
            detail = f"distinct token pairs fell from {first.distinct_pairs:.0%} to {now.distinct_pairs:.0%}."
            yield "Diversity collapse", detail, now.start
