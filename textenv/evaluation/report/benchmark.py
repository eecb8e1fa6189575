"""Sums up a benchmark's runs over their seeds, as the contents of `results.json`, a table and a page."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from textenv.core.estimates import Estimate
from textenv.evaluation.report.charts import Chart, Series, chart
from textenv.evaluation.report.comparison import MEASURES, spent
from textenv.evaluation.report.held_out import LABELS, as_text_table, is_share, label_of, with_interval
from textenv.evaluation.report.page import render
from textenv.evaluation.run_log import SECONDS, STEP, RunLog

Results = Mapping[str, Any]

COSTS = ("episodes", "tokens", "seconds")
# For each value that the score is drawn against: its name, and its axis label.
AXES = {"episodes": ("episodes", "Episodes"), "seconds": ("time", "Seconds"), "kl": ("KL", LABELS["kl"])}
CURVE_POINTS = 10
# Rollouts are whole, so runs pass their budget by different amounts. More than this is worth a warning.
FAIR_TOKEN_RATIO = 1.2


def over_seeds(values: Sequence[float]) -> Estimate:
    """Returns the mean and its 95% interval by Student's t. One value has NaN for its interval."""
    mean, count = float(np.mean(values)), len(values)
    margin = _t_quantile(count - 1) * float(np.std(values, ddof=1)) / count**0.5 if count > 1 else math.nan
    return {"mean": mean, "low": mean - margin, "high": mean + margin}


def run_results(log: RunLog) -> dict[str, Any]:
    """Returns a finished run's held-out means, its costs, and a point for each rollout."""
    rows = list(log.rollouts.values())
    # SB3 learns from more episodes than it logs.
    counts = [
        row.get("train/episodes", row.get("rollout/episodes", 0) + row.get("rollout/skipped", 0))
        for row in rows
    ]
    episodes = list(itertools.accumulate(counts))
    logged = {"seconds": SECONDS, "kl": "rollout/kl", "score": "" if log.is_relative else log.score_name}
    return {
        **{side: _means(log.result[side]) for side in ("before", "after")},
        "cost": {"episodes": sum(counts), "tokens": spent(log, STEP), "seconds": spent(log, SECONDS)},
        "warnings": [*(alarm.title for alarm in log.alarms), *log.result["warnings"]],
        "curve": {"episodes": episodes}
        | {name: [row.get(key) for row in rows] for name, key in logged.items()},
    }


def task_results(runs: Mapping[str, Sequence[Results]]) -> dict[str, Any]:
    """Sums up each algorithm's `runs`, and names a winner only if its interval lies above all others."""
    algorithms: dict[str, Any] = {}
    for name, own in runs.items():
        summed: dict[str, Any] = {
            part: _summed([run[part] for run in _finished(own)]) for part in ("after", "cost")
        }
        algorithms[name] = summed | {"runs": own}
    # The starting model is measured alike in all runs of one seed.
    by_seed = {run["seed"]: run["before"] for own in runs.values() for run in _finished(own)}
    measure = "score" if any("score" in each["after"] for each in algorithms.values()) else "win_rate"
    scores = {name: each["after"][measure] for name, each in algorithms.items() if measure in each["after"]}
    best = max(scores, key=lambda name: scores[name]["mean"], default="")
    winner = None
    if len(scores) < 2:
        verdict = "No winner is named, since fewer than two algorithms have a score."
    elif any(len(_finished(own)) < len(own) for own in runs.values()):
        verdict = "No winner is named, since some runs have not finished."
    elif any(each["low"] is None for each in scores.values()):
        verdict = "No winner is named, since one seed gives no interval."
    elif close := [name for name in scores if name != best and scores[name]["high"] >= scores[best]["low"]]:
        verdict = f"No winner: the intervals of {', '.join([best, *close[:-1]])} and {close[-1]} overlap."
    else:
        winner, verdict = best, f"{best} scores highest, and its interval overlaps no other."
    before = _summed(list(by_seed.values()))
    return {"winner": winner, "verdict": verdict, "before": before, "algorithms": algorithms}


def as_text(results: Results) -> str:
    parts = [results["description"]]
    for name, task in results["tasks"].items():
        not_run = [f"{label} is not run: {reason}" for label, reason in task["not_run"].items()]
        lines = [f"{name}: {_about(task)}", as_text_table(_table(task)), task["verdict"]]
        parts.append("\n".join([*lines, *_warnings(task), *not_run]))
    return "\n\n".join(parts)


def page(results: Results) -> str:
    parts = {
        "about": _about,
        "figures": _table,
        "warnings": _warnings,
        "charts": _charts,
        "finished": _finished,
    }
    return render("benchmark.jinja", title=f"Benchmark: {results['suite']}", results=results, **parts)


@functools.cache
def _t_quantile(freedom: int) -> float:
    """Returns the 97.5% quantile. With t = sqrt(freedom) tan(a), the density of a is cos(a) ** (freedom - 1)."""
    angles = np.linspace(0, np.pi / 2, 200_001)
    mass = np.cumsum(np.cos(angles) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(angles[np.searchsorted(mass, 0.95 * mass[-1])])


def _means(measures: Results) -> dict[str, float]:
    return {name: each["mean"] for name, each in measures.items() if each}


def _finished(runs: Sequence[Results]) -> list[Results]:
    return [run for run in runs if "after" in run]


def _summed(rows: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    """Estimates each measure that all rows have. JSON has no NaN, so a missing bound is None."""
    names = [name for row in rows[:1] for name in row if all(name in other for other in rows)]
    found: dict[str, Any] = {name: over_seeds([row[name] for row in rows]) for name in names}
    return {
        name: each if len(rows) > 1 else each | {"low": None, "high": None} for name, each in found.items()
    }


def _about(task: Results) -> str:
    if "model" not in task:
        return "not run"
    budget = (
        f"{task['total_epochs']:g} epochs"
        if "total_epochs" in task
        else f"{task['total_timesteps']:,} tokens"
    )
    return f"{task['model']} on {task['env']}, {budget} for each run"


def _table(task: Results) -> list[list[str]]:
    def cell(name: str, value: Any) -> str:
        if value and value["low"] is None:
            return f"{value['mean']:{'.1%' if is_share(name) else '.3f'}}"
        if value and is_share(name):
            value = {bound: min(1, max(0, number)) for bound, number in value.items()}
        return with_interval(name, value)

    measured = [name for each in task["algorithms"].values() for name in each["after"]]
    passes = [name for name in measured if name.startswith("pass@") and "/" not in name]
    names = [name for name in ("win_rate", "score", *passes[-1:], *MEASURES[1:5]) if name in measured]
    rows = [["Algorithm", *map(label_of, names), *map(str.title, COSTS), "Seeds"]]
    if task["before"]:
        rows.append(["before training", *(cell(name, task["before"].get(name)) for name in names), *"----"])
    for label, each in task["algorithms"].items():
        costs = [f"{each['cost'][name]['mean']:,.0f}" if each["cost"] else "-" for name in COSTS]
        seeds = f"{len(_finished(each['runs']))} of {len(each['runs'])}"
        rows.append([label, *(cell(name, each["after"].get(name)) for name in names), *costs, seeds])
    return rows


def _warnings(task: Results) -> Iterator[str]:
    tokens = {
        name: each["cost"]["tokens"]["mean"] for name, each in task["algorithms"].items() if each["cost"]
    }
    for name, each in task["algorithms"].items():
        if tokens.get(name, 0) > FAIR_TOKEN_RATIO * min(tokens.values(), default=0):
            ratio = tokens[name] / min(tokens.values())
            yield f"{name} played {ratio:.1f} times the tokens of another. Make its rollouts smaller."
        for run in each["runs"]:
            problems = [f"failed: {run['error']}"] if run["error"] else run.get("warnings", [])
            yield from (f"{name}, seed {run['seed']}: {problem}" for problem in problems)


def _charts(task: Results) -> list[Chart]:
    charts = []
    for axis, (title, label) in AXES.items():
        lines = {name: _curves(each["runs"], axis) for name, each in task["algorithms"].items()}
        # KL also falls, so its points are not joined.
        series = _series(lines, "dots" if axis == "kl" else "both")
        charts.append(chart(f"Score against {title}", label, series, {}, "in training"))
    ends = {}
    for name, each in task["algorithms"].items():
        runs = _finished(each["runs"]) if {"kl", "score"} <= each["after"].keys() else []
        ends[name] = [[(run["after"]["kl"], run["after"]["score"])] for run in runs]
    charts.append(chart("Final score against KL", LABELS["kl"], _series(ends, "dots"), {}, "held out"))
    return list(filter(None, charts))


def _curves(runs: Sequence[Results], axis: str) -> list[Any]:
    """Cuts each run's rollouts into as many stages, and returns each stage's mean x and score."""
    pairs = [zip(run["curve"][axis], run["curve"]["score"], strict=True) for run in _finished(runs)]
    lines = list(filter(None, ([point for point in each if None not in point] for each in pairs)))
    stages = min([CURVE_POINTS, *map(len, lines)])
    return [[part.mean(0) for part in np.array_split(np.array(line), stages)] for line in lines]


def _series(curves: Mapping[str, Sequence[Any]], style: str) -> list[Series]:
    """Averages each algorithm's curves, which are [seeds, stages, x and y], over the seeds."""
    series = []
    for colour, (name, own) in enumerate(curves.items()):
        stages = [
            (stage[:, 0].mean(), over_seeds(stage[:, 1].tolist()))
            for stage in map(np.array, zip(*own, strict=True))
        ]
        bounds = [(x, y["low"], y["high"]) for x, y in stages if len(own) > 1]
        series.append(Series(name, [(x, y["mean"]) for x, y in stages], style, colour, bounds))
    return series
