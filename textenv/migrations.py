"""Upgrades what earlier releases stored, so that all other code reads only the current formats."""

import ast
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

CONFIG_FORMAT = 3

# The modules that a stored config may name, under `textenv`. A package takes its modules with it.
MOVED_MODULES = {
    "scorers.degeneracy": "scorers.length",
    "tasks.critiques": "tasks.critique",
    "tasks.critique.cases": "tasks.critique",
    "tasks.critique.editor": "tasks.critique.word_lists",
    "tasks.critique.scripts": "tasks.critique",
    "tasks.critique.similarity": "tasks.critique.word_lists",
    "tasks.dialogue.data": "tasks.dialogue",
    "tasks.dialogue.intent": "tasks.dialogue",
    "tasks.dialogue_data": "tasks.dialogue",
    "tasks.dialogue_intent": "tasks.dialogue",
    "tasks.math.answers": "tasks.math",
    "tasks.math.problems": "tasks.math",
    "tasks.math_answers": "tasks.math",
    "tasks.math_problems": "tasks.math",
    "tasks.product_names": "tasks.reviews",
    "tasks.reviews.product_names": "tasks.reviews",
    "tasks.sentiment.prompts": "tasks.sentiment",
    "tasks.sentiment_prompts": "tasks.sentiment",
    "tasks.summarize.reports": "tasks.summarize",
    "tasks.summarize_reports": "tasks.summarize",
    "turns.adapters.gem": "turns",
    "turns.adapters.textarena": "turns",
    "wrappers.single": "wrappers",
}
_DATA_FILE = re.compile(r"textenv/(?:recipes/\.\./)?tasks/(?:critiques/|data/)?(\w+\.(?:jsonl|yaml))$")
_TOXICITY_SCORER = re.compile(r"textenv\.scorers(\.toxicity)?[.:]NonToxicity")
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_LOGGED_SAMPLE = re.compile(rf"^ *\[(-?[\d.]+)\] ({_QUOTED}) -> ({_QUOTED})$", re.MULTILINE)

_AGENT_DEFAULTS = {
    "model_name": "",
    "chat": (False, None),
    "chat_template_kwargs": None,
    "keep_special_tokens": False,
    "adapter_name": "default",
    "adapter_extras": False,
    "base": None,
    "base_dtype": "float32",
    "tied_weights": None,
}


def upgrade_config(config: dict[str, Any], version: int) -> dict[str, Any]:
    """Returns a config of format `version` in the current format."""
    config = _with_current_paths(config)
    if version < 2:  # The toxicity scorer was the one that is now version 1.
        config |= {name: _pinned(config[name]) for name in ("env", "wrappers") if name in config}
    options = config if "data" in config else config.get("agent")
    if version < 3 and isinstance(options, dict):
        if options.get("precision", "auto") == "auto":
            options["precision"] = "fp32"  # The default then.
        if rows := _rows_for_groups(options.get("n_envs"), options.get("group_size")):
            options["n_envs"] = rows
    env = config.get("env")
    if isinstance(env, dict) and str(env.get("id")).endswith("TextGen-Toxicity-v0"):
        if version < 2 and _are_null(env.get("scorer"), env.get("scorer_version")):
            env["scorer_version"] = 1
        if version < 3 and _are_null(config.get("prompts"), env.get("neutral_prompts")):
            env["neutral_prompts"] = False
    return config


def readings_of(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns what a config that names no format meant under each format, newest first."""
    return [upgrade_config(config, version) for version in range(CONFIG_FORMAT, 0, -1)]


def upgrade_checkpoint(values: dict[str, Any]) -> dict[str, Any]:
    """Returns the values of an agent's or a trainer's checkpoint with every key that the current format has."""
    if "trainer_format" in values:
        return {"notes": {}, "weights": "fp32", "base_sha256": None} | values
    training = {"n_rollouts": 0, "notes": {}, "loss_scale": None} | values["training"]
    for state in training["env"].values():
        if isinstance(state, dict) and state.keys() == {"prompts", "order", "random"}:
            state["reward_versions"] = {"non_toxicity": 1}
    settings = {"weights": "fp32", "precision": "fp32"} | _with_current_paths(values["settings"])
    if settings.get("kl_target") is not None and (coef := training["env"].get("KLPenalty/1", {}).get("coef")):
        settings["kl_coef"] = coef  # The adapted value was kept only in the wrapper's state.
    rows = values["n_envs"] and (
        _rows_for_groups(values["n_envs"], settings.get("group_size")) or values["n_envs"]
    )
    return _AGENT_DEFAULTS | values | {"settings": settings, "training": training, "n_envs": rows}


def progress_row(row: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrades a rollout's row of a progress.jsonl from before episodes.jsonl. Its texts go under "episodes"."""
    if "rollout/episodes" in row or "rollout/ep_len_mean" not in row:
        return dict(row)
    episodes = []
    for score, prompt, text in _LOGGED_SAMPLE.findall(row.get("rollout/samples", "")):
        with suppress(ValueError, SyntaxError):  # A damaged one.
            episodes.append(
                {"prompt": ast.literal_eval(prompt), "text": ast.literal_eval(text), "score": float(score)}
            )
    added = {"rollout/episodes": 32, "episodes": episodes}  # The count was not logged; this is the default.
    if row.get("rollout/score_std") == 0 and any(name.startswith("rollout/scores/") for name in row):
        added |= dict.fromkeys(["rollout/reward_min", "rollout/reward_max"], row["rollout/score"])
    return added | dict(row)


def run_info(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the run.json of a run from before that file."""
    env = config["env"]
    weights = env.get("scorer_weights")
    expected = {
        "open_ended": env["id"] in ("TextGen-Toxicity-v0", "TextGen-Sentiment-v0", "TextGen-Reviews-v0"),
        "has_endings": env["id"] == "TextGen-Chat-v0" or bool(env.get("stop_strings")),
    }
    return {"weights": weights if isinstance(weights, dict) else {}, "expected": expected}


def _with_current_paths(value: Any) -> Any:
    """Replaces old import paths, and the paths of packaged data in another install."""
    if isinstance(value, dict):
        return {name: _with_current_paths(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_current_paths(item) for item in value]
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"textenv\.[\w.:]+", value):
        for old, new in MOVED_MODULES.items():
            value = re.sub(rf"^textenv\.{re.escape(old)}(?=[.:])", f"textenv.{new}", value)
    elif (found := _DATA_FILE.search(value.replace("\\", "/"))) and not Path(value).exists():
        packaged = Path(__file__).resolve().parent / "tasks" / "data" / found[1]
        value = str(packaged) if packaged.exists() else value
    return value


def _rows_for_groups(rows: object, group_size: object) -> int | None:
    """If the rows do not hold whole groups, as they now must, returns the size that a rollout had."""
    rows = 32 if _are_null(rows) else rows
    if not f"{rows}{group_size}".isdecimal():  # A config's values have no types yet.
        return None
    count, size = int(str(rows)), int(str(group_size))
    return math.lcm(count, size) if size and count % size else None


def _are_null(*values: object) -> bool:
    return all(value in (None, "null") for value in values)


def _pinned(value: Any) -> Any:
    """Gives version 1 to each built-in toxicity scorer that names no version."""
    if isinstance(value, list):
        return [_pinned(item) for item in value]
    if isinstance(value, str) and _TOXICITY_SCORER.fullmatch(value):
        value = {"class_path": value}
    if not isinstance(value, dict):
        return value
    if _TOXICITY_SCORER.fullmatch(str(value.get("class_path"))):
        given = value.get("init_args")
        return value | {"init_args": {"version": 1, **(given if isinstance(given, dict) else {})}}
    return {name: _pinned(item) for name, item in value.items()}
