"""Sets runs side by side. Runs that differ only in their seed are one entry."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from textenv.evaluation.page import Html, Line, Mark, Series, chart, note, page, section, table, tag
from textenv.evaluation.progress import SECONDS, STEP
from textenv.evaluation.report.layout import alarm_text
from textenv.evaluation.report.measures import LABELS, is_share, label_of
from textenv.evaluation.report.settings import flat
from textenv.evaluation.run import Run

TITLE = "Runs compared"
MEASURES = ("score", "kl", "toxic_share", "second/toxic_share", "perplexity", "dist_2", "words")
# For each logged value that others are drawn against: its name, and its axis label.
AXES = {
    STEP: ("tokens", "Generated tokens"),
    "rollout/kl": ("KL", LABELS["kl"]),
    SECONDS: ("time", "Seconds"),
}
SIGNS = {"rollout/kl": "KL", "rollout/ep_len_mean": "Length", "rollout/repeated_pairs": "Repetition"}
SMOOTHED_POINTS = 8

Groups = Mapping[str, Sequence[Run]]


def grouped(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Named by the algorithm, and by the settings in which its runs differ."""
    settings = [{key: value for key, value in flat(run.setup.settings) if key != "seed"} for run in runs]
    groups: dict[str, list[Run]] = {}
    for run, own in zip(runs, settings, strict=True):
        peers = [other for other in settings if other["algo"] == own["algo"]]
        differing = [key for key in own if any(peer.get(key) != own[key] for peer in peers)]
        name = " ".join([own["algo"], *(f"{key}={own[key]}" for key in differing)])
        groups.setdefault(name, []).append(run)
    return groups


def incomparable(runs: Sequence[Run]) -> list[str]:
    """The settings that differ between runs and change what their figures mean."""
    settings = [dict(flat(run.setup.settings)) for run in runs]
    measuring = ("model", "prompts", "env.", "eval.", "wrappers")
    keys = dict.fromkeys(key for each in settings for key in each if key.startswith(measuring))
    return [key for key in keys if any(each.get(key) != settings[0].get(key) for each in settings)]


def summary(groups: Groups) -> list[list[str]]:
    """Held-out figures after training: the mean over seeds, and their standard deviation."""
    everything = [run for runs in groups.values() for run in runs]
    all_names = dict.fromkeys(name for run in everything for name in run.result["after"])
    wins = [name for name in all_names if name.startswith("win_rate")]
    names = [name for name in (*wins, *MEASURES) if any(run.result["after"].get(name) for run in everything)]

    def measured(runs: Sequence[Run], side: str) -> Iterator[str]:
        for name in names:
            means = [run.result[side][name]["mean"] for run in runs if run.result[side].get(name)]
            yield _spread(means, ".1%" if is_share(name) else "#.3g")

    rows = [["", "Seeds", *map(label_of, names), "Tokens", "Seconds", "Warnings"]]
    if not incomparable(everything):
        by_seed = list({run.setup.settings["seed"]: run for run in everything}.values())
        rows.append(["before training", str(len(by_seed)), *measured(by_seed, "before"), "-", "-", "-"])
    for label, runs in groups.items():
        spent = [_spread([_spent(run, axis) for run in runs], ",.0f") for axis in (STEP, SECONDS)]
        rows.append([label, str(len(runs)), *measured(runs, "after"), *spent, _in_brief(runs)])
    return rows


def warnings_of(run: Run) -> list[str]:
    """Those of its training that still hold, and those of its evaluation."""
    return [*(str(alarm) for alarm in run.alarms if alarm.cleared is None), *run.result["warnings"]]


def comparison_page(groups: Groups, warnings: Sequence[str]) -> str:
    """Each run goes by its setup's title."""
    runs = [run for runs in groups.values() for run in runs]
    charts = [
        _chart(groups, name, label, axis) for name, label in _progress_measure(runs).items() for axis in AXES
    ]
    charts += [_chart(groups, name, label, STEP) for name, label in SIGNS.items()]
    return page(
        TITLE,
        tag("header", tag("h1", TITLE)),
        *(tag("p", warning, class_="warning") for warning in warnings),
        section(
            "Held out",
            table(summary(groups), "figures runs"),
            note("Figures after training: mean \u00b1 standard deviation over seeds."),
        ),
        section("Warnings", *(part for run in runs for part in _warnings(run))),
        section(
            "Training",
            tag("div", *charts, class_="charts"),
            note("Moving averages. Each line is one run, and seeds share a colour."),
        ),
    )


def _warnings(run: Run) -> list[Html]:
    found = [
        *map(alarm_text, run.alarms),
        *(tag("p", text, class_="warning") for text in run.result["warnings"]),
    ]
    return [tag("h3", run.setup.title), *found] if found else []


def _chart(groups: Groups, name: str, label: str, axis: str) -> Html:
    series, marks, missing = [], [], []
    for colour, runs in enumerate(groups.values()):
        for run in runs:
            logged = run.score_name if name == "rollout/score" else name
            line = [
                (row[axis], row[logged]) for row in run.rollouts.values() if axis in row and logged in row
            ]
            # KL also falls, so its points are not joined.
            series.append(
                Series(run.setup.title, _smoothed(line), "dots" if axis == "rollout/kl" else "line", colour)
            )
            missing += [] if line else [run.setup.title]
            if axis == STEP and run.alarms and (alarm := run.alarms[0]).cleared is None:
                tokens = run.rollouts[alarm.rollout][STEP]
                marks.append(Mark(f"{run.setup.title}: {alarm.title}", tokens, tokens))
    caption = f"not measured in {', '.join(missing)}" if missing else ""
    return chart(f"{label} against {AXES[axis][0]}", AXES[axis][1], series, marks, caption)


def _progress_measure(runs: Sequence[Run]) -> dict[str, str]:
    """The score or, if any run's is relative, the first thing that shows that run's progress."""
    for run in runs:
        if run.is_relative:
            checks = [name.removeprefix("win_rate/") for name in run.result["after"] if "win_rate/" in name]
            terms = [
                *checks,
                *(term for term in run.terms if term not in run.result.get("relative_terms", ())),
            ]
            return {f"rollout/scores/{term}": label_of(f"scores/{term}") for term in terms[:1]}
    return {"rollout/score": "Score"}


def _spent(run: Run, axis: str) -> float:
    """Up to the weights that were measured, which with `export_best` are not the last."""
    tokens = run.result.get("state", {}).get("tokens", math.inf)
    if axis == STEP and tokens < math.inf:
        return tokens
    return max((row.get(axis, 0) for row in run.progress if row.get(STEP, 0) <= tokens), default=0)


def _in_brief(runs: Sequence[Run]) -> str:
    """The first warning of each."""
    firsts = [
        next((alarm.title for alarm in run.alarms if alarm.cleared is None), "See below")
        for run in runs
        if warnings_of(run)
    ]
    return ", ".join(dict.fromkeys(firsts)) or "-"


def _spread(values: Sequence[float], style: str) -> str:
    if len(values) < 2:
        return f"{values[0]:{style}}" if values else "-"
    return f"{np.mean(values):{style}} \u00b1 {np.std(values, ddof=1):{style.replace('#.3', '.2')}}"


def _smoothed(line: Line) -> Line:
    if not line:
        return []
    ends = np.arange(1, len(line) + 1)
    starts = np.maximum(0, ends - max(1, len(line) // SMOOTHED_POINTS))
    sums = np.vstack([[0, 0], np.cumsum(line, axis=0)])
    return [(x, y) for x, y in (sums[ends] - sums[starts]) / (ends - starts)[:, None]]
