"""Renders a run as one self-contained HTML page. The templates escape all text that they are given."""

import base64
import functools
import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jinja2
from tqdm import tqdm

from textenv.config.keys import redact
from textenv.evaluation.episodes import StoredEpisode
from textenv.evaluation.report import charts, held_out
from textenv.evaluation.report.phrases import rising_phrases
from textenv.evaluation.report.verdict import verdict_on
from textenv.evaluation.run_log import EVALUATION, PAGE, SAMPLES, SECONDS, STEP, RunLog
from textenv.rollouts.metrics import shortened
from textenv.training.files import atomically

ASSETS = Path(__file__).parents[1] / "assets"
MOST_ROLLOUTS = 64
MOST_BYTES = 6_000_000
# So that long episodes still leave room for several stages of the run.
MOST_BYTES_PER_ROLLOUT = MOST_BYTES // 6
LONGEST_SETTING = 200
MAIN_SETTINGS = (
    "algo",
    "agent.learning_rate",
    "agent.kl_coef",
    "env.max_new_tokens",
    "agent.lora.rank",
    "seed",
)


def write_report(folder: Path, run: RunLog) -> None:
    with atomically(folder / PAGE) as new:
        new.write_text(report_page(run), encoding="utf-8")


def evaluation_files(run: RunLog, samples: str) -> dict[str, str]:
    """Returns their texts by name. eval.json is last, since it says that a run has finished."""
    return {PAGE: report_page(run), SAMPLES: samples, EVALUATION: json.dumps(run.result, indent=1)}


def report_page(run: RunLog) -> str:
    shown = _shown_episodes(run)
    warned_at = [alarm.since for alarm in run.alarms if alarm.since in shown]
    reached = max((row.get(STEP, 0) for row in run.rollouts.values()), default=0)
    is_stale = reached > run.result.get("state", {}).get("trained_tokens", math.inf)
    return render(
        "report.jinja",
        run=run,
        title=redact(run.info.title),
        facts=_facts(run),
        verdict=verdict_on(run),
        charts=charts.training_charts(run),
        rollouts_per_point=len(run.rollouts) / charts.MOST_POINTS,
        phrases=rising_phrases(list(shown.values())),
        episodes=[episode for episodes in shown.values() for episode in episodes],
        shown_rollouts=len(shown),
        first_shown=warned_at[0] if warned_at else max(shown, default=0),
        trained_on_to=is_stale and reached,
        held_out=held_out,
        settings={name: as_setting(name, value) for name, value in flat(redact(run.info.settings))},
    )


def render(template: str, **values: Any) -> str:
    page = _templates().get_template(template).render(values)
    # A prompt may hold half of a surrogate pair, which no file can.
    return page.encode(errors="replace").decode()


def flat(settings: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields nested settings by their dotted names."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def as_setting(name: str, value: Any) -> str:
    """Returns a value as a short text. Prompts may be toxic or private, so they are only counted."""
    if isinstance(value, list) and name.rpartition(".")[2] in ("prompts", "data"):
        return f"a list of {len(value)}"
    return shortened(value if isinstance(value, str) else json.dumps(value, default=str), LONGEST_SETTING)


@functools.cache
def _templates() -> jinja2.Environment:
    def asset(name: str) -> str:
        return (ASSETS / name).read_text(encoding="utf-8")

    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(ASSETS),
        autoescape=True,
        extensions=["jinja2.ext.do"],
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    templates.filters["redact"] = redact
    templates.filters["score"] = lambda value: "-" if value is None else f"{value:.3g}"
    sources = map(asset, ("uPlot.iife.min.js", "charts.js", "episodes.js"))
    script = "\n".join([f"/* uPlot: {asset('uPlot.LICENSE.txt')} */", *sources])
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    style = asset("uPlot.min.css") + asset("page.css")
    templates.globals.update(script=script, script_digest=digest, style=style, shortened=shortened)
    return templates


def _facts(run: RunLog) -> dict[str, str]:
    """Picks the few settings and totals that say most."""
    settings = dict(flat(run.info.settings))
    if coefs := run.line("train/kl_coef"):
        settings["agent.kl_coef"] = coefs[0][1]
    names = [name for name in MAIN_SETTINGS if settings.get(name) is not None]
    found = {name.removeprefix("agent.").removeprefix("env."): str(settings[name]) for name in names}
    if weights := {term: run.info.weights.get(term, 1) for term in run.terms}:
        terms = [term if weight == 1 else f"{weight:g} \u00d7 {term}" for term, weight in weights.items()]
        found["reward"] = " + ".join(terms)
    if run.rollouts:
        last = run.rollouts[max(run.rollouts)]
        found["rollouts"] = f"{max(run.rollouts):,}"
        found["tokens"] = f"{last.get(STEP, 0):,}"
        found["training time"] = tqdm.format_interval(last.get(SECONDS, 0))
    return found


def _shown_episodes(run: RunLog) -> dict[int, list[StoredEpisode]]:
    """Chooses the episodes that the page has room for, by rollout."""
    shown: dict[int, list[StoredEpisode]] = {}
    room = MOST_BYTES
    for rollout, episodes in run.episodes(list(dict.fromkeys(_by_interest(run)))[:MOST_ROLLOUTS]).items():
        own_room = MOST_BYTES_PER_ROLLOUT
        if room < own_room / 2:
            break
        for episode in sorted(episodes, key=lambda each: each.get("kept_as") == "sample"):
            size = len(jinja2.utils.htmlsafe_json_dumps(episode))
            if size <= min(room, own_room):
                shown.setdefault(rollout, []).append(episode)
                room -= size
                own_room -= size
    return dict(sorted(shown.items()))


def _by_interest(run: RunLog) -> Iterator[int]:
    """Yields the last and first rollouts, those with alarms, and then ever finer steps between."""
    numbers = list(run.rollouts)
    yield from (*numbers[-1:], *numbers[:1])
    yield from (alarm.since for alarm in run.alarms)
    if numbers:
        for parts in (2**power for power in range(1, MOST_ROLLOUTS.bit_length())):
            yield from (numbers[len(numbers) * part // parts] for part in range(1, parts, 2))
