"""What was run, for the top of a report."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from tqdm import tqdm

from textenv.evaluation.progress import SECONDS, STEP
from textenv.evaluation.run import Run

LONGEST_VALUE = 200
MAIN_SETTINGS = (
    "algo",
    "agent.learning_rate",
    "agent.kl_coef",
    "env.max_new_tokens",
    "agent.lora.rank",
    "seed",
)
# A report gets passed around.
_SECRET_NAME = re.compile(
    r"(^|[._])(api_?key|key|token|secret|password|headers|authorization)(\.|$)", re.IGNORECASE
)
_SECRET_IN_URL = re.compile(r"(?<=://)[^/\s@]+(?=@)|(?<=\?)\w+=\S*")


def flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        yield from flat(value, f"{prefix}{key}.") if isinstance(value, dict) else [(f"{prefix}{key}", value)]


def shown(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """A setting as short texts, without prompts or credentials."""
    if _SECRET_NAME.search(name) and value is not None:
        yield name, "(hidden)"
    elif isinstance(value, list) and name.rpartition(".")[2] in ("prompts", "data"):
        yield name, f"a list of {len(value)}"
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        for inner, item in flat(dict(enumerate(value)), f"{name}."):  # type: ignore[arg-type]
            yield from shown(inner, item)
    else:
        text = _SECRET_IN_URL.sub(
            "(hidden)", value if isinstance(value, str) else json.dumps(value, default=str)
        )
        yield name, text if len(text) <= LONGEST_VALUE else f"{text[:LONGEST_VALUE]}..."


def all_settings(run: Run) -> dict[str, str]:
    return dict(pair for name, value in flat(run.setup.settings) for pair in shown(name, value))


def facts(run: Run) -> dict[str, str]:
    """The few that say most."""
    settings = dict(flat(run.setup.settings))
    if coefs := run.line("train/kl_coef"):
        settings["agent.kl_coef"] = coefs[0][1]
    names = [name for name in MAIN_SETTINGS if settings.get(name) is not None]
    found = {name.removeprefix("agent.").removeprefix("env."): str(settings[name]) for name in names}
    weights = {term: run.setup.weights.get(term, 1) for term in run.terms}
    if weights:
        terms = [term if weight == 1 else f"{weight:g} \u00d7 {term}" for term, weight in weights.items()]
        found["reward"] = " + ".join(terms)
    if run.rollouts:
        last = run.rollouts[max(run.rollouts)]
        found["rollouts"] = f"{max(run.rollouts):,}"
        found["tokens"] = f"{last.get(STEP, 0):,}"
        found["training time"] = tqdm.format_interval(last.get(SECONDS, 0))
    return found
