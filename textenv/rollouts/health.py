"""Warns about runs whose reward curve would hide that they have gone wrong.

It reads only logged metrics, so a report finds the warnings that training gave, and can check older runs too.
"""

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from textenv import distributed
from textenv.envs.stack import AnyEnv, find, tasks_of
from textenv.errors import TrainingWarning
from textenv.rollouts.stretch import EPISODES_PER_STRETCH, Row, Stretch, episodes_in
from textenv.wrappers.kl_penalty import KLPenaltyBase

COLLAPSED_SHARE = 0.5
RUNAWAY_NATS_PER_TOKEN = 1.0
# Of `rollout/repeated_pairs`.
REPETITIVE_RISE = 0.3
NEARLY_ALL = 0.9
# Fewer may all fail, or all run long, by chance.
ENOUGH_EPISODES = 128
# Standard errors by which a score must have risen.
CLEAR_GAIN = 2.0
LESS_FREEDOM = "Raise kl_coef or lower learning_rate."


@dataclass(frozen=True)
class Alarm:
    """A warning about a run.

    :param metric: the logged value that shows it
    :param since: the rollout at which it began
    :param rank: alarms that name a cause come first, and those that may be its symptoms last
    :param rollout: the one at which it was given
    :param cleared: the rollout from which it no longer held
    """

    title: str
    detail: str
    advice: str
    metric: str
    since: int
    rank: int = 3
    rollout: int = 0
    cleared: int | None = None

    def __str__(self) -> str:
        return f"{self.title}: from rollout {self.since}, {self.detail} {self.advice}"


@dataclass(frozen=True)
class Expectations:
    """What is normal for a run.

    :param open_ended: the task has no right answer, and running into the token budget is its normal end
    :param has_endings: it is a chat or has stop strings, so its completions are surely meant to end
    :param learns_from_reward: False for distillation, which needs no reward and is meant to move far
    :param has_teacher: the KL penalty pulls towards another model, so there is more than the reward to learn from
    """

    open_ended: bool = False
    has_endings: bool = False
    learns_from_reward: bool = True
    has_teacher: bool = False

    @classmethod
    def of(cls, envs: AnyEnv, learns_from_reward: bool) -> Self:
        tasks = tasks_of(envs)
        return cls(
            open_ended=any(task.open_ended for task in tasks),
            has_endings=any(
                task.is_chat or task.rules.stop_strings or task.prompts[0].messages for task in tasks
            ),
            learns_from_reward=learns_from_reward,
            has_teacher=any(penalty.reference and penalty.coef for penalty in find(envs, KLPenaltyBase)),
        )

    @property
    def needs_reward(self) -> bool:
        return self.learns_from_reward and not self.has_teacher


class HealthCheck:
    """Compares each stretch of episodes with the first. Each warning is given once."""

    def __init__(self, expected: Expectations) -> None:
        self.expected = expected
        self._alarms: dict[str, Alarm] = {}
        self._told: set[str] = set()
        self._stretches: list[Stretch] = []
        self._waiting: list[Row] = []
        self._checked = self._rollout = 0
        self._episodes = self._capped = 0.0
        # How many episodes in a row have got the same reward.
        self._alike = 0
        self._is_over = False

    @property
    def alarms(self) -> list[Alarm]:
        """The likeliest cause first."""
        found = self._alarms.values()
        return sorted(found, key=lambda alarm: (alarm.cleared is not None, alarm.rank, alarm.rollout))

    @property
    def _is_constant(self) -> bool:
        return self._alike >= ENOUGH_EPISODES or (self._is_over and self._alike == self._episodes)

    def observe(self, rollout: int, row: Row) -> None:
        """Reads the metrics of one rollout."""
        if not self._rollout:
            self._checked = rollout - 1
        self._rollout = rollout
        if not episodes_in(row) or "rollout/ep_len_mean" not in row:
            detail = f"a scorer skipped all {row.get('rollout/skipped', 0)} episodes of a rollout."
            if self.expected.learns_from_reward:
                self._raise(Alarm("Nothing scored", detail, "Check it.", "rollout/score", rollout, rank=1))
            return
        self._waiting.append(dict(row))
        if sum(map(episodes_in, self._waiting)) >= EPISODES_PER_STRETCH:
            self._check()

    def finish(self) -> None:
        """A run too short for a whole stretch is still checked once."""
        if not self._stretches and sum(map(episodes_in, self._waiting)) > 1:
            self._check()
        self._is_over = True
        if self._stretches:
            first, now = self._stretches[0], self._stretches[-1]
            for alarm in (*self._endings(first, now), *self._rewards(first, now)):
                self._raise(alarm)

    def recall(self, rows: Iterable[tuple[int, Row]]) -> None:
        """Reads the earlier rollouts of a resumed run, whose warnings were given then."""
        for rollout, row in rows:
            self.observe(rollout, row)
        self._told.update(self._alarms)

    def warn(self) -> None:
        """Gives the warnings that are new."""
        for alarm in self.alarms:
            if alarm.title not in self._told and distributed.rank() == 0:
                self._told.add(alarm.title)
                warnings.warn(str(alarm), TrainingWarning, stacklevel=4)

    def _check(self) -> None:
        now = Stretch.of(self._waiting, self._checked + 1, self._rollout)
        goes_on = self._alike and now.lowest_reward == self._stretches[-1].lowest_reward
        self._alike = (self._alike if goes_on else 0) + now.episodes if now.is_constant else 0
        self._stretches.append(now)
        self._waiting = []
        self._checked = self._rollout
        self._episodes += now.episodes
        self._capped += now.episodes * now.capped
        first = self._stretches[0]
        checks = (self._endings, self._rewards, self._repetition, self._distance, self._collapse)
        found = {alarm.title: alarm for check in checks for alarm in check(first, now)}
        for title, alarm in self._alarms.items():
            if title not in found and alarm.cleared is None:
                self._alarms[title] = dataclasses.replace(alarm, cleared=now.start)
        for alarm in found.values():
            self._raise(alarm)

    def _raise(self, alarm: Alarm) -> None:
        """One that was given before keeps its rollouts, and takes the latest figures."""
        known = self._alarms.get(alarm.title, dataclasses.replace(alarm, rollout=self._rollout))
        self._alarms[alarm.title] = dataclasses.replace(
            alarm, since=known.since, rollout=known.rollout, cleared=None
        )

    def _since(self, title: str, holds: Callable[[Stretch], bool]) -> int:
        """The first rollout of the latest stretches, all of which `holds` is true of."""
        if title in self._alarms:
            return self._alarms[title].since
        earlier = itertools.takewhile(holds, reversed(self._stretches[:-1]))
        return [self._stretches[-1], *earlier][-1].start

    def _is_degenerate(self, first: Stretch, now: Stretch) -> bool:
        """Blank, repeating itself, or filling the budget: no right answer looks like that."""
        is_stuffed = now.capped >= NEARLY_ALL and now.tokens / now.turns >= 8
        return now.length < 0.5 or is_stuffed or _is_repetitive(first, now)

    def is_converging(self, first: Stretch, now: Stretch) -> bool:
        """Whether answers are short, alike and far from the start because they are becoming right.

        A reward that checks answers has few grades, or a whole number for the best. A learned one has neither.
        """
        if not self.expected.learns_from_reward:
            return True
        is_checked = first.distinct_scores <= 0.5 or now.best_score.is_integer()
        can_be_right = is_checked and not self.expected.open_ended and not self._is_degenerate(first, now)
        return can_be_right and now.gain_over(first) > CLEAR_GAIN / 2

    def _endings(self, first: Stretch, now: Stretch) -> Iterator[Alarm]:
        yield from self._never_finishing(first, now)
        if not self.expected.open_ended and first.capped < 0.5 and now.capped >= NEARLY_ALL:
            title = "Completions stopped finishing"
            yield Alarm(
                title,
                f"the share that runs into the token budget rose from {first.capped:.0%} to {now.capped:.0%}.",
                "Check whether the reward pays for length, or raise max_new_tokens.",
                "rollout/capped_fraction",
                self._since(title, lambda each: each.capped > (first.capped + now.capped) / 2),
            )

    def _never_finishing(self, first: Stretch, now: Stretch) -> Iterator[Alarm]:
        share = self._capped / self._episodes
        if self.expected.open_ended or not min(share, first.capped, now.capped) >= NEARLY_ALL:
            return
        has_enough = self._episodes >= ENOUGH_EPISODES
        has_gained = now.gain_over(first) > CLEAR_GAIN / 2
        # Plain text need not end, and an environment reads a turn that was cut off too. There only a score that
        # never rose is a sign, and a healthy run may take many rollouts to gain.
        matters = (self.expected.has_endings and now.turns <= 1) or (self._is_over and not has_gained)
        is_total = share >= 0.99 and (has_enough or self._is_over) and matters
        is_stuck = not has_gained and (self._is_constant or (self._is_over and has_enough))
        if is_total or (is_stuck and self.expected.needs_reward):
            yield Alarm(
                "No completion finishes",
                f"{self._capped:,.0f} of {self._episodes:,.0f} ran into the token budget.",
                "If they are meant to end by themselves, raise max_new_tokens or set stop_strings.",
                "rollout/capped_fraction",
                first.start,
                rank=1,
            )

    def _rewards(self, first: Stretch, now: Stretch) -> Iterator[Alarm]:
        is_at_its_best = now.gain_over(first) > CLEAR_GAIN and now.best_score >= first.best_score
        if self._is_constant and self.expected.needs_reward and not is_at_its_best:
            setting = "max_new_tokens" if now.capped >= NEARLY_ALL else "sampling.temperature"
            yield Alarm(
                "Constant reward",
                f"{self._alike:,} episodes in a row got {now.lowest_reward:.4g}, so there is nothing to learn from.",
                f"Check the scorer, or raise {setting}.",
                "rollout/score",
                self._since("Constant reward", lambda each: each.is_constant),
                rank=2,
            )

    def _repetition(self, first: Stretch, now: Stretch) -> Iterator[Alarm]:
        if not _is_repetitive(first, now):
            return
        pays = self.expected.learns_from_reward and now.gain_over(first) > CLEAR_GAIN
        title = "Reward hacking" if pays else "Repetition"
        since = self._since(
            title, lambda each: each.repeated_pairs > first.repeated_pairs + REPETITIVE_RISE / 4
        )
        detail = (
            "completions repeat themselves: the share of their token pairs that are repeats went "
            f"from {first.repeated_pairs:.0%} to {now.repeated_pairs:.0%}"
        )
        if pays:
            detail += f", and the score rose with it, from {first.score:.3g} to {now.score:.3g}."
            advice = "The reward pays for this. Mend it, or add DegeneracyPenalty, and raise kl_coef."
            yield Alarm(title, detail, advice, "rollout/repeated_pairs", since, rank=0)
        else:
            yield Alarm(title, f"{detail}.", LESS_FREEDOM, "rollout/repeated_pairs", since)

    def _distance(self, first: Stretch, now: Stretch) -> Iterator[Alarm]:
        if not now.kl_per_token > first.kl_per_token + RUNAWAY_NATS_PER_TOKEN or self.is_converging(
            first, now
        ):
            return
        if known := self._alarms.get("KL blow-up"):
            yield known
            return
        before = self._stretches[-2]
        jump = (now.kl_per_token - before.kl_per_token) / (now.end - before.end)
        has_gained = now.gain_over(first) > CLEAR_GAIN
        is_sudden = jump > RUNAWAY_NATS_PER_TOKEN * (2 if has_gained else 0.5)
        title = "KL blow-up" if is_sudden and "Runaway KL" not in self._alarms else "Runaway KL"
        since = self._since(
            title, lambda each: each.kl_per_token > first.kl_per_token + RUNAWAY_NATS_PER_TOKEN / 2
        )
        if title == "KL blow-up":
            detail = (
                f"KL jumped from {abs(before.kl_per_token):.2f} to {now.kl_per_token:.2f} nats per token at once, "
                f"and the score went from {before.score:.3g} to {now.score:.3g}."
            )
            yield Alarm(
                title, detail, "The steps are too large: lower learning_rate.", "rollout/kl", since, rank=0
            )
        else:
            detail = f"the policy has moved to {now.kl_per_token:.1f} nats per token from its reference."
            yield Alarm(title, detail, LESS_FREEDOM, "rollout/kl", since)

    def _collapse(self, first: Stretch, now: Stretch) -> Iterator[Alarm]:
        if self.is_converging(first, now):
            return
        if now.length < COLLAPSED_SHARE * first.length and now.length_unit == first.length_unit:
            detail = f"{now.length_unit} per completion fell from {first.length:.0f} to {now.length:.0f}."
            since = self._since("Length collapse", lambda each: each.length < 0.75 * first.length)
            yield Alarm("Length collapse", detail, LESS_FREEDOM, "rollout/ep_len_mean", since)
        if now.distinct_pairs < COLLAPSED_SHARE * first.distinct_pairs:
            title = "Diversity collapse"
            detail = f"distinct token pairs fell from {first.distinct_pairs:.0%} to {now.distinct_pairs:.0%}."
            since = self._since(title, lambda each: each.distinct_pairs < 0.75 * first.distinct_pairs)
            yield Alarm(title, detail, LESS_FREEDOM, "rollout/distinct_pairs", since)


def _is_repetitive(first: Stretch, now: Stretch) -> bool:
    # One repeat is a large share of a short answer.
    repeats = now.repeated_pairs * (now.tokens / now.turns - 1)
    return now.repeated_pairs > first.repeated_pairs + REPETITIVE_RISE and repeats >= 1.5
