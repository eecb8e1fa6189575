"""Sets runs side by side. Runs that differ only in their seed are one entry."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from textenv.evaluation.page import Line, chart, page, table, tag
from textenv.evaluation.report import LABELS, Progress, Result, curve, is_share, label_of, progress_measures

TITLE = "Runs compared"
MEASURES = ("score", "kl", "toxic_share", "perplexity", "dist_2", "words")
# For each logged value that the score is drawn against: its name, and its axis label.
AXES = {
    "rollout/kl": ("KL", LABELS["kl"]),
    "time/total_timesteps": ("tokens", "Generated tokens"),
    "time/time_elapsed": ("time", "Seconds"),
}
SMOOTHED_POINTS = 8


@dataclass(frozen=True)
class Run:
    config: Mapping[str, Any]
    result: Result
    progress: Progress

    def spent(self, axis: str) -> float:
        """Up to the weights that were measured, which with `export_best` are not the last."""
        tokens = self.result.get("state", {}).get("tokens", math.inf)
        if axis == "time/total_timesteps" and tokens < math.inf:
            return tokens
        rows = [row for row in self.progress if row.get("time/total_timesteps", 0) <= tokens]
        return max((row.get(axis, 0) for row in rows), default=0)


def grouped(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Named by the algorithm, and by the settings in which its runs differ."""
    settings = [{key: value for key, value in _flat(run.config) if key != "seed"} for run in runs]
    groups: dict[str, list[Run]] = {}
    for run, own in zip(runs, settings, strict=True):
        peers = [other for other in settings if other["algo"] == own["algo"]]
        differing = [key for key in own if any(peer.get(key) != own[key] for peer in peers)]
        name = " ".join([own["algo"], *(f"{key}={own[key]}" for key in differing)])
        groups.setdefault(name, []).append(run)
    return groups


def incomparable(runs: Sequence[Run]) -> list[str]:
    """The settings that differ between runs and change what their figures mean."""
    settings = [dict(_flat(run.config)) for run in runs]
    measuring = ("model", "prompts", "env.", "eval.", "wrappers")
    keys = dict.fromkeys(key for each in settings for key in each if key.startswith(measuring))
    return [key for key in keys if any(each.get(key) != settings[0].get(key) for each in settings)]


def summary(groups: Mapping[str, Sequence[Run]]) -> list[list[str]]:
    """Held-out figures after training: the mean over seeds, and their standard deviation."""
    everything = [run for runs in groups.values() for run in runs]
    all_names = dict.fromkeys(name for run in everything for name in run.result["after"])
    wins = [name for name in all_names if name.startswith("win_rate")]
    names = [name for name in (*wins, *MEASURES) if any(run.result["after"].get(name) for run in everything)]

    def measured(runs: Sequence[Run], side: str) -> Iterator[str]:
        for name in names:
            means = [run.result[side][name]["mean"] for run in runs if run.result[side].get(name)]
            yield _spread(means, ".1%" if is_share(name) else "#.3g")

    rows = [["", "Seeds", *map(label_of, names), "Tokens", "Seconds"]]
    if not incomparable(everything):
        by_seed = list({run.config["seed"]: run for run in everything}.values())
        rows.append(["before training", str(len(by_seed)), *measured(by_seed, "before"), "-", "-"])
    for label, runs in groups.items():
        spent = [_spread([run.spent(axis) for run in runs], ",.0f") for axis in list(AXES)[1:]]
        rows.append([label, str(len(runs)), *measured(runs, "after"), *spent])
    return rows


def comparison_page(groups: Mapping[str, Sequence[Run]], warnings: Sequence[str]) -> str:
    shown = _progress_measure([run for runs in groups.values() for run in runs])
    charts = []
    for key, measure in shown.items():
        for axis, (title, label) in AXES.items():
            series = {}
            for name, runs in groups.items():
                series[name] = [_smoothed(curve(run.progress, axis, f"rollout/{key}")) for run in runs]
            charts.append(chart(f"{measure} against {title}", label, series))
    note = "Held-out figures after training: mean \u00b1 standard deviation over seeds."
    return page(
        TITLE,
        *(tag("p", warning, class_="warning") for warning in warnings),
        table(summary(groups), "figures"),
        tag("p", note, class_="note"),
        tag("div", *charts, class_="charts"),
        tag("p", "Training rollouts, as moving averages. Each line is one seed.", class_="note"),
    )


def _progress_measure(runs: Sequence[Run]) -> dict[str, str]:
    """The score or, if any run's is relative, the first thing that shows that run's progress."""
    for run in runs:
        if run.result.get("relative_terms"):
            return dict(list(progress_measures(run.result, run.progress).items())[:1])
    return {"score": "Score"}


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        yield from _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def _spread(values: Sequence[float], style: str) -> str:
    if len(values) < 2:
        return f"{values[0]:{style}}" if values else "-"
    return f"{np.mean(values):{style}} \u00b1 {np.std(values, ddof=1):{style.replace('#.3', '.2')}}"


def _smoothed(line: Line) -> Line:
    window = max(1, len(line) // SMOOTHED_POINTS)
    means = [np.mean(line[max(0, end - window) : end], axis=0) for end in range(1, len(line) + 1)]
    return [(float(x), float(y)) for x, y in means]
