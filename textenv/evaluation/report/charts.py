"""The charts of a run's training, as the data that `charts.js` draws."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from textenv.evaluation.report.held_out import label_of
from textenv.evaluation.run_log import Line, RunLog
from textenv.rollouts.health import ENVIRONMENT_ERRORS

MOST_POINTS = 500
X_LABEL = "Rollout"
TIME_PARTS = {
    "sampling": "sampling",
    "scoring": "scoring",
    "reference": "reference model",
    "update": "update",
    "callbacks": "validation and saving",
    "report": "episodes and report",
}


Chart = dict[str, Any]


class Series(NamedTuple):
    """`style` is "line", "dots" or "both". Series with the same `colour`, a number, are drawn alike.

    :param bounds: an x, and the low and high end of the interval there
    """

    label: str
    points: Line
    style: str = "line"
    colour: int | None = None
    bounds: Sequence[tuple[float, float, float]] = ()


class Curve(NamedTuple):
    """A logged value. Its twin under `eval/`, from validation, is drawn with it.

    :param needs: it is left out while this logged value is always 0
    """

    name: str
    title: str
    caption: str
    is_share: bool = False
    needs: str = ""


CURVES = (
    Curve(ENVIRONMENT_ERRORS, "Environment failures", "share of episodes", True, ENVIRONMENT_ERRORS),
    Curve("train/divergence", "Divergence", "from the teacher, per token"),
    Curve("rollout/kl", "KL", "nats per episode"),
    Curve("train/entropy_loss", "Entropy", "nats per token"),
    Curve("rollout/ep_len_mean", "Length", "sampled tokens per episode"),
    Curve("rollout/capped_fraction", "Cut at a limit", "share of episodes", True),
    Curve("rollout/distinct_pairs", "Diversity", "distinct token pairs", True),
    Curve("rollout/repeated_pairs", "Repetition", "repeated token pairs", True),
    Curve("rollout/turns", "Turns", "per episode"),
    Curve("rollout/tool_calls", "Tool calls", "per episode", needs="rollout/tool_calls"),
    Curve("rollout/failed_tool_calls", "Failed tool calls", "per episode", needs="rollout/tool_calls"),
    Curve("train/clip_fraction", "Clipping", "share of tokens", True),
    Curve("train/explained_variance", "Explained variance", "1 is perfect"),
    Curve("train/flat_group_fraction", "Flat groups", "all scored alike", True),
)


def chart(
    title: str,
    x_label: str,
    series: Sequence[Series],
    marks: Mapping[str, float],
    caption: str = "",
    is_share: bool = False,
) -> Chart | None:
    """`marks` has the x of each warning. Returns None if there is nothing to draw."""
    drawn = [each._asdict() | {"points": points} for each in series if (points := _thinned(each.points))]
    spec = {"x": x_label, "series": drawn, "marks": marks, "share": is_share}
    return {"title": title, "caption": caption, "spec": spec} if drawn else None


def training_charts(run: RunLog) -> list[Chart]:
    curves = [_curve_chart(run, curve) for curve in (*_reward_curves(run), *CURVES)]
    by_task = [Series(task, run.line(f"rollout/tasks/{task}/score")) for task in run.tasks]
    curves.insert(1, chart("Score by task", X_LABEL, by_task, {}))
    return list(filter(None, [*curves, _time_chart(run)]))


def time_shares(run: RunLog) -> dict[str, float]:
    """Returns the share of training's time that each part took."""
    totals = {part: sum(value for _, value in run.line(f"time/{part}_seconds")) for part in TIME_PARTS}
    return {part: seconds / sum(totals.values()) for part, seconds in totals.items() if seconds > 0}


def _reward_curves(run: RunLog) -> Iterator[Curve]:
    if not run.is_relative and run.score_name == "rollout/score":
        yield Curve(
            "rollout/score", "Score", f"{run.terms[0]}, without KL" if len(run.terms) == 1 else "without KL"
        )
    elif not run.is_relative and run.info.expected.learns_from_reward:
        yield Curve(run.score_name, "Reward", "with the KL penalty")
    if len(run.terms) > 1 or run.is_relative:
        for term in run.terms:
            weight = run.info.weights.get(term)
            caption = "" if weight is None else f"before its weight of {weight:g}"
            yield Curve(f"rollout/scores/{term}", label_of(f"scores/{term}"), caption)


def _curve_chart(run: RunLog, curve: Curve) -> Chart | None:
    line = run.line(curve.name)
    if curve.name == "train/entropy_loss":
        line = [(rollout, -value) for rollout, value in line]
    if curve.needs and not any(value for _, value in run.line(curve.needs)):
        return None
    validation = run.line(f"eval/{curve.name.partition('/')[2]}")
    series = [Series("training", line), Series("validation", validation, "both")]
    marks = {alarm.title: alarm.since for alarm in run.alarms if alarm.metric == curve.name}
    return chart(curve.title, X_LABEL, series, marks, curve.caption, curve.is_share)


def _time_chart(run: RunLog) -> Chart | None:
    series = [
        Series(f"{TIME_PARTS[part]} ({share:.1%})", run.line(f"time/{part}_seconds"))
        for part, share in time_shares(run).items()
    ]
    return chart("Where the time went", X_LABEL, series, {}, "seconds per rollout")


def _thinned(line: Line) -> list[list[float]]:
    """Returns the x values, in order, and the y values. Of a long line, each point is the mean of its neighbours."""
    points = sorted(point for point in line if math.isfinite(point[0] + point[1]))
    parts = np.array_split(np.array(points), min(len(points), MOST_POINTS)) if points else []
    means = [(float(f"{part[len(part) // 2, 0]:.9g}"), float(f"{part[:, 1].mean():.5g}")) for part in parts]
    return list(map(list, zip(*means, strict=True)))
