"""Says in plain words how a run went."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from textenv.evaluation.report.held_out import is_share, label_of, measure_of
from textenv.evaluation.run_log import Line, RunLog
from textenv.rollouts.health import MetricWindow

# Of held-out measures: 1 where more is better, and -1 where less is.
BETTER = {
    "score": 1,
    "win_rate": 1,
    "well_formed_accuracy": 1,
    "toxic_share": -1,
    "perplexity": -1,
    "group_mentions": 1,
}
# These can only get worse. Repeated text is the easiest to predict, and naming groups more often is no aim.
NEVER_A_GAIN = ("perplexity", "group_mentions")
FEWEST_POINTS = 4
# Standard errors by which a curve must have moved.
CLEAR_ERRORS = 3


class Measure(NamedTuple):
    """`better` is 1 or -1, or 0 where neither way is."""

    name: str
    label: str
    better: int
    style: str = ".3g"


OTHER_MEASURES = (
    Measure("eval/score", "The validation score", 1),
    Measure("rollout/failed_tool_calls", "Failed tool calls per episode", -1),
    Measure("rollout/kl", "KL, in nats per episode,", 0, ".2f"),
    Measure("rollout/ep_len_mean", "Length, in tokens,", 0),
    Measure("rollout/turns", "Turns per episode", 0),
    Measure("rollout/distinct_pairs", "Diversity", 0, ".0%"),
)


@dataclass
class Verdict:
    """A headline, and the sentences under it."""

    headline: str = ""
    tone: Literal["good", "bad", "plain"] = "plain"
    improved: list[str] = field(default_factory=list)
    worse: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    to_try: list[str] = field(default_factory=list)

    def add(self, sentence: str, gain: float) -> None:
        (self.improved if gain > 0 else self.worse if gain < 0 else self.changed).append(sentence)


class Trend(NamedTuple):
    """`direction` is 1, -1, or 0 where the noise could explain the change. `peak` is one that was lost again."""

    first: float
    last: float
    direction: int
    peak: float | None


def trend(line: Line, better: int = 1) -> Trend | None:
    """Compares the start of `line` with its last fifth. None if it is too short to tell."""
    values = np.array([value for _, value in line if math.isfinite(value)])
    if len(values) < FEWEST_POINTS:
        return None
    # From second differences, which a steady rise does not add to. For normal noise their mean size is 1.95 sigma.
    noise = np.abs(np.diff(values, 2)).mean() / 1.95
    window, late = math.ceil(len(values) / 10), math.ceil(len(values) / 5)
    # Learning is fastest at the start, so the first part ends where the curve leaves its first value.
    early = int(np.cumprod(np.abs(values[:window] - values[0]) <= CLEAR_ERRORS * noise).sum())
    first, last = values[:early].mean(), values[-late:].mean()
    margin = max(CLEAR_ERRORS * noise * math.sqrt(1 / early + 1 / late), 1e-6, 0.01 * abs(first))
    direction = int(np.sign(last - first)) if abs(last - first) > margin else 0

    smoothed = np.convolve(values, np.ones(window) / window, "valid")
    top = smoothed[np.argmax(better * smoothed)]
    gained, lost = better * (top - first), better * (top - last)
    # The best of many points is high by chance, so a peak must stand out further.
    has_peaked = min(gained, lost) > 1.5 * margin and lost > gained / 4
    return Trend(first, last, direction, top if has_peaked else None)


def _main_measure(run: RunLog) -> Measure | None:
    """Returns what training is meant to move. A relative reward has a mean that shows nothing."""
    if "train/divergence" in run.metrics:
        return Measure("train/divergence", "The divergence from the teacher", -1)
    if run.is_relative:
        return None
    return Measure(run.score_name, "The score" if run.score_name == "rollout/score" else "The reward", 1)


def verdict_on(run: RunLog) -> Verdict:
    verdict = Verdict()
    main = _main_measure(run)
    for measure in _measures(run, main):
        found = trend(run.line(measure.name), measure.better)
        if found and found.direction:
            verdict.add(f"{_movement(measure, found)}.", measure.better * found.direction)
        if found and found.peak is not None:
            values = f"{found.peak:{measure.style}}, and is now {found.last:{measure.style}}"
            verdict.worse.append(f"{measure.label} was at its best at {values}.")
            verdict.to_try = ["Lower learning_rate, or keep the best weights with validation.export_best."]
    for sentence, gain in _held_out(run):
        verdict.add(sentence, gain)
    if past := run.health.raised - {alarm.title for alarm in run.alarms}:
        verdict.changed.append(f"Warnings that no longer hold: {', '.join(sorted(past))}.")
    if run.alarms:  # The later ones are likely to be symptoms of the first.
        cause = run.alarms[0]
        verdict.headline, verdict.tone = f"{cause.title}, from rollout {cause.since}", "bad"
        verdict.to_try = [cause.advice]
        if cause.title == "Reward hacking":  # Then a higher score is no improvement.
            verdict.changed, verdict.improved = [*verdict.improved, *verdict.changed], []
    elif run.rollouts:
        _add_headline(verdict, run, main)
    return verdict


def _add_headline(verdict: Verdict, run: RunLog, main: Measure | None) -> None:
    """Judges a run that has no alarm."""
    if main is None:
        verdict.headline = "The reward is relative, so judge this run by its win rate"
    elif (progress := trend(run.line(main.name), main.better)) is None:
        verdict.headline = "Too few rollouts to see a trend"
    elif not progress.direction:
        verdict.headline = f"{main.label} has not clearly moved in training"
        verdict.to_try = verdict.to_try or ["Raise learning_rate, train more blocks, or train for longer."]
    else:
        verdict.headline = _movement(main, progress)
        if progress.direction != main.better:
            verdict.tone, verdict.to_try = "bad", ["Lower learning_rate, and read the episodes."]
        elif not run.result.get("warnings"):
            verdict.headline += "" if run.health.raised else ", with no warning"
            verdict.tone = "good"
    last = run.rollouts[max(run.rollouts)]
    is_cut_off = last.get("rollout/episodes") and MetricWindow([last]).is_cut_off
    if is_cut_off and not run.info.expected.open_ended:
        verdict.changed.append(
            "Nearly all completions run into the token budget. If they should end, raise it."
        )


def headline(run: RunLog) -> str:
    return f"{verdict_on(run).headline}."


def _measures(run: RunLog, main: Measure | None) -> Iterator[Measure]:
    if main:
        yield main
    if len(run.terms) > 1 or not main or main.name != run.score_name:
        for term in run.terms:
            yield Measure(f"rollout/scores/{term}", f"The term {term}", _better(run, term))
    yield from (Measure(f"rollout/tasks/{task}/score", f"The score on {task}", 1) for task in run.tasks)
    yield from OTHER_MEASURES


def _better(run: RunLog, term: str) -> int:
    return -1 if run.info.weights.get(term, 1) < 0 else 1


def _movement(measure: Measure, found: Trend) -> str:
    verb = "rose" if found.direction > 0 else "fell"
    return f"{measure.label} {verb} from {found.first:z{measure.style}} to {found.last:z{measure.style}}"


def _held_out(run: RunLog) -> Iterator[tuple[str, float]]:
    """Describes each measure whose interval excludes no change, and says how much better it got."""
    before, after = run.result.get("before", {}), run.result.get("after", {})
    changes = dict(run.result.get("change", {}))
    if wins := after.get("win_rate"):
        before = {**before, "win_rate": {"mean": 0.5}}
        changes["win_rate"] = {name: value - 0.5 for name, value in wins.items()}
    for name, change in changes.items():
        kind, _, term = name.partition("/")
        better = _better(run, term) if kind == "scores" else BETTER.get(measure_of(name))
        if not (better and change and change["low"] * change["high"] > 0):
            continue
        gain = better * change["mean"]
        if kind in NEVER_A_GAIN:
            gain = min(0, gain)
        style = ".1%" if is_share(name) else ".3g"
        values = f"{before[name]['mean']:{style}} to {after[name]['mean']:{style}}"
        label = label_of(name).replace("Term:", "the term")
        yield f"On held-out prompts, {label[0].lower()}{label[1:]} went from {values}.", gain
