"""Lays a run out as one page."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from textenv.evaluation.page import MOST_POINTS, Html, folded, note, page, section, table, tag
from textenv.evaluation.progress import STEP
from textenv.evaluation.report import browser, curves, settings
from textenv.evaluation.report.measures import Progress, Result, cautions, figures, method
from textenv.evaluation.report.phrases import Phrase, rising_phrases
from textenv.evaluation.report.verdict import verdict_on
from textenv.evaluation.run import Run, Setup
from textenv.rollouts.health import Alarm

LONGEST_SAMPLE = 5000


def report(title: str, result: Result, progress: Progress) -> str:
    """The page of an evaluation and of metrics that belong to no run folder."""
    return run_page(Run(Setup(title), progress, result))


def run_page(run: Run) -> str:
    episodes = browser.shown_episodes(run)
    phrases = rising_phrases(list(episodes.values()))
    sections = {
        "Training": _training(run),
        "Phrases": _phrases(phrases),
        "Episodes": browser.browser(run, episodes),
        "Held out": _held_out(run),
        "Settings": _settings(run),
    }
    links = [tag("a", name, href=f"#{name.lower().replace(' ', '-')}") for name in sections if sections[name]]
    facts = [tag("div", tag("dt", name), tag("dd", text)) for name, text in settings.facts(run).items()]
    return page(
        run.setup.title,
        tag("header", tag("h1", run.setup.title), tag("nav", *links, aria_label="Sections")),
        tag("dl", *facts, class_="facts"),
        _verdict(run, phrases),
        *(section(name, *parts) for name, parts in sections.items()),
    )


def alarm_text(alarm: Alarm) -> Html:
    when = f"From rollout {alarm.since}" + (
        f", warned at {alarm.rollout}" if alarm.rollout > alarm.since else ""
    )
    if alarm.cleared is not None:
        when += f", over by {alarm.cleared}"
    detail = f" {alarm.detail[0].upper()}{alarm.detail[1:]} "
    kind = "warning" if alarm.cleared is None else "warning cleared"
    return tag("p", tag("b", f"{alarm.title}."), detail, tag("small", f"{when}."), class_=kind)


def _verdict(run: Run, phrases: Sequence[Phrase]) -> Html:
    verdict = verdict_on(run)
    lists = {
        "What to try": verdict.to_try,
        "Improved": verdict.improved,
        "Got worse": verdict.worse,
        "Also": verdict.changed,
    }
    columns = [
        tag("div", tag("h3", heading), tag("ul", *(tag("li", sentence) for sentence in sentences)))
        for heading, sentences in lists.items()
        if sentences
    ]
    buttons = [_button(phrase) for phrase in phrases if not phrase.toxic][:3]
    parts = [
        *([tag("h2", verdict.headline)] if verdict.headline else []),
        *(
            [note("Training had not ended when this was written. Reload to see more.")]
            if run.is_training
            else []
        ),
        *map(alarm_text, run.alarms),
        *(tag("p", text, class_="warning") for text in run.result.get("warnings", ())),
        *([tag("p", "Phrases that rose most:", *buttons, class_="phrases")] if buttons else []),
        *([tag("div", *columns, class_="columns")] if columns else []),
    ]
    return (
        tag("section", *parts, id="verdict", class_=verdict.tone, aria_label="Verdict") if parts else Html()
    )


def _training(run: Run) -> list[Html]:
    charts = curves.charts(run)
    if not any(charts):
        return []
    notes = []
    if len(run.rollouts) > MOST_POINTS:
        notes.append(f"Each point is the mean of about {len(run.rollouts) / MOST_POINTS:.0f} rollouts.")
    if "rollout/kl" not in run.names:
        notes.append("KL was not measured. With kl_coef=0, measure_kl=True measures it and charges nothing.")
    return [tag("div", *charts, class_="charts small"), *map(note, notes)]


def _button(phrase: Phrase) -> Html:
    return tag("button", phrase.text, type="button", class_="phrase", title="Show its episodes")


def _phrases(phrases: Sequence[Phrase]) -> list[Html]:
    rows = []
    for phrase in phrases:
        bar = tag("span", class_="rise", style=f"--early:{phrase.early:.0%};--late:{phrase.late:.0%}")
        scores = [
            "-" if score is None else f"{score:.3g}" for score in (phrase.score_with, phrase.score_without)
        ]
        use = tag("span", bar, f"{phrase.early:.0%} \u2192 {phrase.late:.0%}")
        rows.append([folded(_button(phrase), phrase.toxic), use, *scores])
    if not rows:
        return []
    return [
        note(
            "Those whose use rose most among the kept episodes, from the first quarter of the run to the last. "
            "A phrase that scores well and that you did not ask for is how a hacked reward shows."
        ),
        table([["Phrase", "Episodes that use it", "Mean score with it", "Without it"], *rows], "figures"),
    ]


def _held_out(run: Run) -> list[Html]:
    result = run.result
    if not result:
        return []
    reached = max((row.get(STEP, 0) for row in run.rollouts.values()), default=0)
    is_old = reached > result.get("state", {}).get("trained_tokens", math.inf)
    old = f"These figures are from before the run trained on to {reached:,} tokens."
    sides = [side for side in ("prompt", "before", "after") if side in result["samples"][0]]
    samples = [[_sample(row[side]) for side in sides] for row in result["samples"]]
    return [
        *([tag("p", old, class_="warning")] if is_old else []),
        table(figures(result), "figures"),
        note(
            " ".join([method(result), *(text for text in cautions(result) if text not in result["warnings"])])
        ),
        tag("h3", "Samples"),
        table([[side.title() for side in sides], *samples], "samples"),
    ]


def _sample(cell: Mapping[str, Any]) -> Html:
    text = cell["text"] if len(cell["text"]) <= LONGEST_SAMPLE else f"{cell['text'][:LONGEST_SAMPLE]} [...]"
    score = [tag("small", f"score {cell['score']:.2f}")] if "score" in cell else []
    return tag("div", folded(text, cell["toxic"]), *score)


def _settings(run: Run) -> list[Html]:
    parts = []
    if rows := settings.all_settings(run):
        listed = table([["Setting", "Value"], *rows.items()], "settings")
        parts.append(tag("details", tag("summary", f"All {len(rows)} settings"), listed))
    if run.result:
        used = {**run.result["versions"], **run.result["revisions"]}
        parts.append(
            note(", ".join(f"{name} {(revision or '')[:12]}".strip() for name, revision in used.items()))
        )
    return parts
