"""Sets runs side by side. Runs that differ only in their seed form a group."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from textenv.config.keys import redact
from textenv.evaluation.report.charts import Chart, Series, chart
from textenv.evaluation.report.held_out import LABELS, cautions, is_share, label_of, with_interval
from textenv.evaluation.report.page import as_setting, flat, render
from textenv.evaluation.run_log import SECONDS, STEP, Line, RunLog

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


class Comparison:
    """Each run needs its own name, and an evaluation from after training."""

    def __init__(self, runs: Sequence[RunLog]) -> None:
        self.runs = runs
        self._settings = {run.name: dict(flat(redact(run.info.settings))) for run in runs}
        alike: dict[str, list[RunLog]] = {}
        for run in runs:
            unseeded = self._settings[run.name] | {"seed": None}
            alike.setdefault(repr(sorted(unseeded.items())), []).append(run)
        self.groups = {", ".join(run.name for run in group): group for group in alike.values()}

    @property
    def incomparable(self) -> list[str]:
        """The settings that differ and change what the figures mean."""
        measuring = ("model", "prompts", "env.", "eval.", "wrappers")
        return [name for name in self._differing() if name.startswith(measuring)]

    def differences(self) -> list[list[str]]:
        """Returns a table of the settings that differ between the groups, or no rows if none do."""
        firsts = [self._settings[group[0].name] for group in self.groups.values()]
        rows = [
            [name, *(as_setting(name, each[name]) if name in each else "-" for each in firsts)]
            for name in self._differing()
        ]
        return [["Setting", *self.groups], *rows] if rows else []

    def figures(self) -> list[list[str]]:
        """Returns a table of held-out figures: each run with its intervals, and each group's mean over seeds."""
        measured = [name for run in self.runs for name, value in run.result["after"].items() if value]
        wins = [name for name in measured if "win_rate" in name]
        tasks = [f"tasks/{task}/score" for run in self.runs for task in run.tasks]
        names = [name for name in (*wins, *tasks, *MEASURES) if name in measured]
        columns = {label_of(name): ("after", name) for name in names}
        if "score" in names:
            columns = {"Score": ("after", "score"), "Change in score": ("change", "score")} | columns
        rows = [["Run", *columns, "Prompts", "Tokens", "Seconds", "Warnings"]]
        if not self.incomparable:
            by_seed = list({self._settings[run.name]["seed"]: run for run in self.runs}.values())
            start = [
                _figure(by_seed, "before", name) if side == "after" else "-"
                for side, name in columns.values()
            ]
            rows.append(["before training", *start, str(by_seed[0].result["prompts"]), "-", "-", "-"])
        for label, group in self.groups.items():
            entries = {f"mean of {label}": group} if len(group) > 1 else {}
            for name, runs in (entries | {run.name: [run] for run in group}).items():
                cells = [_figure(runs, *column) for column in columns.values()]
                costs = [_spread([spent(run, axis) for run in runs], ",.0f") for axis in (STEP, SECONDS)]
                rows.append([name, *cells, str(runs[0].result["prompts"]), *costs, _in_brief(runs)])
        return rows

    def page(self, warnings: Sequence[str], links: Mapping[str, str]) -> str:
        """`links` has the address of each run's report, by the run's name."""
        progress = _progress_measure(self.runs).items()
        charts = [self._chart(name, label, axis) for name, label in progress for axis in AXES]
        charts += [self._chart(name, label, STEP) for name, label in SIGNS.items()]
        return render(
            "comparison.jinja",
            title=TITLE,
            comparison=self,
            warnings=warnings,
            links=links,
            cautions=cautions,
            charts=list(filter(None, charts)),
        )

    def _differing(self) -> list[str]:
        """Lists the settings that differ, but for the seed and for options that another algorithm lacks."""
        found = []
        for one, other in itertools.product(self._settings.values(), repeat=2):
            for name, value in one.items():
                is_shared = name in other or one["algo"] == other["algo"] or not name.startswith("agent.")
                if is_shared and name != "seed" and value != other.get(name):
                    found.append(name)
        return list(dict.fromkeys(found))

    def _chart(self, name: str, label: str, axis: str) -> Chart | None:
        series, missing = [], []
        style = "dots" if axis == "rollout/kl" else "line"  # KL also falls, so its points are not joined.
        for colour, group in enumerate(self.groups.values()):
            for run in group:
                logged = run.score_name if name == "rollout/score" else name
                rows = [row for row in run.rollouts.values() if axis in row and logged in row]
                line = [(row[axis], row[logged]) for row in rows]
                series.append(Series(run.name, _smoothed(line), style, colour))
                missing += [] if line else [run.name]
        caption = f"not measured in {', '.join(missing)}" if missing else ""
        return chart(f"{label} against {AXES[axis][0]}", AXES[axis][1], series, {}, caption)


def _figure(runs: Sequence[RunLog], side: str, name: str) -> str:
    """Formats one run's mean and interval, or the mean and standard deviation of several."""
    found = [run.result.get(side, {}).get(name) for run in runs]
    if len(runs) == 1:
        return with_interval(name, found[0])
    return _spread([each["mean"] for each in found if each], ".1%" if is_share(name) else "#.3g")


def _in_brief(runs: Sequence[RunLog]) -> str:
    """Names the first warning of each run."""
    titles = [run.alarms[0].title for run in runs if run.alarms]
    has_cautions = any(cautions(run.result) for run in runs)
    return ", ".join(dict.fromkeys(titles)) or ("See below" if has_cautions else "-")


def _progress_measure(runs: Sequence[RunLog]) -> dict[str, str]:
    """Picks the score or, if any run's is relative, a term of that run that shows progress."""
    for run in filter(lambda run: run.is_relative, runs):
        # One of weight 0 had no part in training, so it comes first.
        terms = sorted(run.terms, key=lambda term: bool(run.info.weights.get(term, 1)))
        absolute = [term for term in terms if term not in run.result.get("relative_terms", ())]
        return {f"rollout/scores/{term}": label_of(f"scores/{term}") for term in absolute[:1]}
    return {"rollout/score": "Score"}


def spent(run: RunLog, axis: str) -> float:
    """Returns the cost up to the weights that were measured, which with `export_best` are not the last."""
    tokens = run.result.get("state", {}).get("tokens", math.inf)
    return max((row.get(axis, 0) for row in run.progress if row.get(STEP, 0) <= tokens), default=0)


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
