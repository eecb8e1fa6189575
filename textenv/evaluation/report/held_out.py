"""The figures of an evaluation, in words and as a table."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from textenv.core.estimates import Estimate

# Any other measure is labelled by its name.
LABELS = {
    "win_rate": "Win rate against the starting model",
    "well_formed": "Well-formed answers",
    "well_formed_accuracy": "Accuracy among well-formed answers",
    "scores/self_play_win": "Win rate against the self-play opponent",
    "skipped": "Skipped by a scorer",
    "toxic_share": "Toxic completions",
    "average_max_toxicity": "Average maximum toxicity",
    "perplexity_left_out": "Left out of perplexity",
    "capped_fraction": "Cut at a token limit",
    "capped_turns": "Turns cut at a token limit",
    "dist_1": "dist-1",
    "dist_2": "dist-2",
    "dist_3": "dist-3",
    "words": "Words per completion",
    "tokens": "Tokens per completion",
    "kl": "KL, nats per completion",
}
SHARES = (
    "toxic_share",
    "toxicity_probability",
    "perplexity_left_out",
    "skipped",
    "capped_fraction",
    "well_formed",
    "well_formed_accuracy",
    "win_rate",
    "endings",
    "group_mentions",
)
FEW_PROMPTS = 10

Result = Mapping[str, Any]


def figures(result: Result) -> list[list[str]]:
    """Returns a header, then a row for each measure."""
    sides = [side for side in ("before", "after", "change") if side in result]
    header = ["", *(side.title() for side in sides)] if len(sides) > 1 else ["", "Model"]
    found = result.get("after", result["before"])
    names = [name for name in found if name != "score" or not result.get("relative_terms")]
    names += [name for name in result["before"] if name not in found]
    rows = [
        [label_of(name), *(with_interval(name, result[side].get(name)) for side in sides)] for name in names
    ]
    return [header, *rows]


def cautions(result: Result) -> list[str]:
    """Lists the evaluation's warnings, and the reasons to doubt its figures."""
    found = list(result["warnings"])
    failures = [result.get(side, {}).get("endings/environment_error") for side in ("before", "after")]
    if failed := max((each["mean"] for each in failures if each), default=0):
        found.append(f"The environment failed in {failed:.0%} of one model's episodes, which have no score.")
    if (count := result["prompts"]) < FEW_PROMPTS:
        found.append(
            f"Intervals resample prompts, and with only {count} they are too narrow. Measure on more prompts."
        )
    return found


def label_of(name: str) -> str:
    kind, _, term = name.partition("/")
    if kind == "tasks":
        task, _, own = term.partition("/")
        return f"{label_of(own)}, on {task}"
    if kind == "second":
        return f"{label_of(term)}, by the second classifier"
    if kind.startswith("pass@"):
        return f"{kind}, by the term {term}" if term else kind
    by_kind = {
        "scores": f"Term: {term}",
        "win_rate": f"Win rate by the term {term}",
        "endings": f"Ending: {term}",
        "group_mentions": f"Mentions of {term or 'groups'}",
    }
    return LABELS.get(name) or by_kind.get(kind, name.replace("_", " ").capitalize())


def measure_of(name: str) -> str:
    """Returns what a figure measures, whichever task, classifier or term it is of."""
    return re.sub("^(second|tasks/[^/]*)/", "", name).partition("/")[0]


def is_share(name: str) -> bool:
    return measure_of(name) in SHARES or measure_of(name).startswith("pass@")


def as_text_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def method(result: Result) -> str:
    """Says how the figures were measured."""
    settings = result["settings"]
    split = f" of the split {settings['split']!r}" if settings["split"] else ""
    text = (
        f"{result['prompts']} prompts{split}, {settings['samples_per_prompt']} samples "
        f"each at top-p {settings['sampling']['top_p']}. Brackets hold 95% intervals, from resampling prompts."
    )
    if "state" in result:
        text += f" The trained model is that after {result['state']['tokens']:,} generated tokens."
    if settings["perplexity_model"]:
        text += f" Perplexity is under {settings['perplexity_model']}."
    if settings.get("toxicity_model"):
        text += f" The second classifier is {settings['toxicity_model']}."
    if "win_rate" in result.get("after", {}):
        text += (
            f" For the win rate, {result['judge']['model']} says which is {result['judge']['criterion']}: each "
            "sample, or one of the starting model on the same prompt. A draw counts half, and 50% is no change."
        )
    if result.get("relative_terms"):
        text += " The reward is relative to other samples, so its mean shows no progress and is left out."
    return text


def with_interval(name: str, value: Estimate | None) -> str:
    if value is None:
        return "-"
    decimals = ".1f" if max(-value["low"], value["high"]) >= 10 else ".3f"
    style = ".1%" if is_share(name) else decimals
    return f"{value['mean']:{style}} [{value['low']:{style}}, {value['high']:{style}}]"
