"""Brings the config of a run of format 1 up to date: its toxicity scorer was the one that is now version 1."""

import re
from typing import Any

from textenv.config.values import is_null

FORMAT_VERSION = 2
_TOXICITY_ID = "TextGen-Toxicity-v0"
_SCORER_PATH = re.compile(r"textenv\.scorers(\.toxicity)?[.:]NonToxicity")


def migrated(config: dict[str, Any], version: int) -> dict[str, Any]:
    return with_first_scorer(config) if version < 2 else config


def with_first_scorer(config: dict[str, Any]) -> dict[str, Any]:
    """A copy in which each built-in toxicity scorer that names no version is version 1."""
    config = config | {name: _pinned(config[name]) for name in ("env", "wrappers") if name in config}
    env = config.get("env")
    is_toxicity = isinstance(env, dict) and str(env.get("id")).removeprefix("textenv:") == _TOXICITY_ID
    if is_toxicity and all(is_null(config["env"].get(name)) for name in ("scorer", "scorer_version")):
        config["env"]["scorer_version"] = 1
    return config


def _pinned(value: Any) -> Any:
    if isinstance(value, list):
        return [_pinned(item) for item in value]
    if isinstance(value, str) and _SCORER_PATH.fullmatch(value):
        value = {"class_path": value}
    if not isinstance(value, dict):
        return value
    if _SCORER_PATH.fullmatch(str(value.get("class_path"))):
        given = value.get("init_args")
        return value | {"init_args": {"version": 1, **(given if isinstance(given, dict) else {})}}
    return {name: _pinned(item) for name, item in value.items()}
