"""The charts of a run's training."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from textenv.evaluation.page import Html, Mark, Series, chart
from textenv.evaluation.progress import SECONDS
from textenv.evaluation.report.measures import label_of
from textenv.evaluation.run import Run

X_LABEL = "Rollout"
TIME_PARTS = {
    "sampling": "sampling",
    "scoring": "scoring",
    "reference": "reference model",
    "update": "update",
    "callbacks": "validation and saving",
    "report": "episodes and report",
}


class Curve(NamedTuple):
    """A logged value. Its twin under `eval/`, from validation, is drawn with it."""

    name: str
    title: str
    caption: str
    is_share: bool = False


CURVES = (
    Curve("train/divergence", "Divergence", "from the teacher, per token"),
    Curve("rollout/kl", "KL", "nats per episode"),
    Curve("train/entropy_loss", "Entropy", "nats per token"),
    Curve("rollout/ep_len_mean", "Length", "sampled tokens per episode"),
    Curve("rollout/capped_fraction", "Unfinished", "ran into the token budget", True),
    Curve("rollout/distinct_pairs", "Diversity", "distinct token pairs", True),
    Curve("rollout/repeated_pairs", "Repetition", "repeated token pairs", True),
    Curve("rollout/turns", "Turns", "per episode"),
    Curve("rollout/tool_calls", "Tool calls", "per episode"),
    Curve("rollout/failed_tool_calls", "Failed tool calls", "per episode"),
    Curve("train/clip_fraction", "Clipping", "share of tokens", True),
    Curve("train/explained_variance", "Explained variance", "1 is perfect"),
    Curve("train/flat_group_fraction", "Flat groups", "all scored alike", True),
)


def charts(run: Run) -> list[Html]:
    return [*(_chart(run, curve) for curve in (*_reward_curves(run), *CURVES)), _time_chart(run)]


def time_shares(run: Run) -> dict[str, float]:
    """The share of training's time that each part took."""
    totals = {part: sum(value for _, value in run.line(f"time/{part}_seconds")) for part in TIME_PARTS}
    return {part: seconds / sum(totals.values()) for part, seconds in totals.items() if seconds > 0}


def _reward_curves(run: Run) -> Iterator[Curve]:
    if not run.is_relative and run.score_name == "rollout/score":
        yield Curve(
            "rollout/score", "Score", f"{run.terms[0]}, without KL" if len(run.terms) == 1 else "without KL"
        )
    elif not run.is_relative and run.setup.expected.learns_from_reward:
        yield Curve(run.score_name, "Reward", "with the KL penalty")
    if len(run.terms) > 1 or run.is_relative:
        for term in run.terms:
            weight = run.setup.weights.get(term)
            caption = "" if weight is None else f"before its weight of {weight:g}"
            yield Curve(f"rollout/scores/{term}", label_of(f"scores/{term}"), caption)


def _chart(run: Run, curve: Curve) -> Html:
    line = run.line(curve.name)
    if curve.name == "train/entropy_loss":
        line = [(rollout, -value) for rollout, value in line]
    if curve.name.endswith("tool_calls") and not any(calls for _, calls in run.line("rollout/tool_calls")):
        return Html()
    validation = run.line(f"eval/{curve.name.partition('/')[2]}")
    series = [Series("training", line), Series("validation", validation, "both")]
    return chart(curve.title, X_LABEL, series, _marks(run, curve.name), curve.caption, curve.is_share)


def _marks(run: Run, name: str) -> list[Mark]:
    """Each alarm is on the chart that shows it. The first is on all, and is named on the score's too."""
    marks = []
    for alarm in run.alarms:
        is_first = alarm is run.alarms[0] and alarm.cleared is None
        is_named = alarm.metric == name or (is_first and name == run.score_name)
        if is_named or is_first:
            marks.append(Mark(alarm.title if is_named else "", alarm.since, alarm.rollout))
    return marks


def _time_chart(run: Run) -> Html:
    series = [
        Series(f"{TIME_PARTS[part]} ({share:.1%})", run.line(f"time/{part}_seconds"))
        for part, share in time_shares(run).items()
    ]
    if not series:  # An earlier release logged only the clock.
        steps = itertools.pairwise([(0, 0.0), *run.line(SECONDS)])
        series = [Series("in all", [(rollout, now - before) for (_, before), (rollout, now) in steps])]
    return chart("Where the time went", X_LABEL, series, caption="seconds per rollout")
