"""A run's settings: a recipe or a YAML file, with flags on top, as one nested dict."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jsonargparse
import yaml

from textenv.cli import names
from textenv.cli.parser import Parser, flag_value, say
from textenv.errors import InputError, require, unknown
from textenv.evaluation.evaluator import EvalSettings
from textenv.options import options_of
from textenv.recipes import RECIPES
from textenv.tasks.entry_points import task_class

Config = dict[str, Any]
FORMAT_VERSION = 1

_ENV_KINDS = {
    "tokenizer": str | None,
    "prompts": None,
    "scorer": Any,
    "scorer_weights": list[float] | dict[str, float] | None,
}
_AGENT_KINDS = dict.fromkeys(["model", "env", "tokenizer", "seed", "tensorboard_log"]) | {
    "learning_rate": float
}


def parse(parser: Parser, source: str | None, arguments: Sequence[str]) -> Config:
    """Adds the options of a run to `parser`, and reads them. `source` may be None only to show help."""
    require(
        source or {"-h", "--help"} & set(arguments),
        f"Name a recipe or a YAML file first: {parser.prog} toxicity ...",
    )
    algo = flag_value(arguments, "algo")
    settings = _read(source, algo) if source else {}
    env_settings = settings.get("env")
    require(
        isinstance(env_settings, dict | None), "`env` holds the env's settings: write its name as env.id."
    )
    env_id = flag_value(arguments, "env.id") or (env_settings or {}).get(
        "id", settings.get("env.id", "TextGen-v0")
    )
    agent_class = names.algorithm(algo or str(settings.get("algo", "ppo")))
    if algo and agent_class is not names.algorithm(str(settings.get("algo", "ppo"))):
        _drop_foreign_settings(settings, agent_class)

    parser.option("model", str, "distilbert/distilgpt2", "a hub name or a folder")
    parser.option("prompts", str | list[Any] | None, None, "a file or a list; by default the env's own")
    parser.option("algo", str, "ppo", f"{', '.join(names.ALGORITHMS)}, or the import path of your own")
    parser.option("seed", int, 0, "the same seed gives the same run")
    parser.option("total_timesteps", int, 20_000, "tokens to generate in training")
    parser.option(
        "wrappers", list[Any], [], "vector wrappers, innermost first: each class_path and init_args"
    )
    parser.option("env.id", str, "TextGen-v0", "see `textenv list`")
    parser.options_from(task_class(str(env_id)), "env.", _ENV_KINDS)
    parser.set_defaults({"env.tokenizer": None, "env.split": "train"})
    parser.options_from(agent_class, "agent.", _AGENT_KINDS)
    parser.options_from(EvalSettings, "eval.")
    return _with_absolute_paths(parser.parse(arguments, settings), Path.cwd())


def split_source(arguments: Sequence[str]) -> tuple[str | None, Sequence[str]]:
    has_source = arguments and not arguments[0].startswith("-")
    return (arguments[0], arguments[1:]) if has_source else (None, arguments)


def dump(config: Config) -> str:
    return yaml.safe_dump({"format": FORMAT_VERSION, **config}, sort_keys=False, allow_unicode=True)


def read_file(path: Path) -> Config:
    try:
        # Unlike PyYAML's, this loader reads 1e-5 as a number.
        settings = jsonargparse.get_loader("yaml")(path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read {path}: {' '.join(str(error).split())}") from error
    require(isinstance(settings, dict), f"{path} must hold settings as `name: value` lines.")
    version = settings.pop("format", FORMAT_VERSION)
    require(version in range(FORMAT_VERSION + 1), f"{path} has the newer format {version}. Upgrade textenv.")
    return _with_absolute_paths(settings, path.parent)


def _read(source: str, algo: str | None) -> Config:
    if source in RECIPES:
        return read_file(RECIPES.get(f"{source}-{(algo or '').lower()}", RECIPES[source]))
    if not Path(source).exists() and not Path(source).suffix and "/" not in source:
        raise unknown("recipe", source, RECIPES)
    return read_file(Path(source, "config.yaml") if Path(source).is_dir() else Path(source))


def _drop_foreign_settings(settings: Config, agent_class: type) -> None:
    """Settings were written for one algorithm, and `--algo` asks for another."""
    written_for = options_of(names.algorithm(str(settings.get("algo", "ppo"))))
    foreign = [
        name for name in settings.get("agent") or {} if name in written_for.keys() - options_of(agent_class)
    ]
    if foreign:
        say(f"note: {agent_class.__name__} has no {', '.join(foreign)}; leaving that out of the settings.")
    for name in foreign:
        del settings["agent"][name]


def _with_absolute_paths(value: Any, base: Path, key: str = "") -> Any:
    """So that a config means the same from any folder. A path in a file is tried beside that file first."""
    if isinstance(value, dict):
        return {
            name: _with_absolute_paths(item, base, "scorer" if key == "scorer" else name)
            for name, item in value.items()
        }
    if isinstance(value, list) and key in ("scorer", "wrappers"):
        return [_with_absolute_paths(item, base, "scorer") for item in value]
    if not isinstance(value, str):
        return value
    path, colon, name = value.rpartition(":") if ".py:" in value else (value, "", "")
    names_a_path = colon or key in ("model", "prompts", "tokenizer", "perplexity_model")
    return (
        f"{(base / path).resolve()}{colon}{name}"
        if names_a_path and path and (base / path).exists()
        else value
    )
