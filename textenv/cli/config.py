"""A run's settings: a recipe or a YAML file, with flags on top, as one nested dict."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Literal

import jsonargparse
import yaml

from textenv._compat import moved_file
from textenv.agents import PolicyGradient
from textenv.agents.callbacks import Checkpoints, Validation
from textenv.cli import names, variables
from textenv.cli.parser import Parser, flag_value, say, without_flags
from textenv.config.options import options_of
from textenv.data.files import read_text
from textenv.envs.entry_point import task_class
from textenv.errors import InputError, require, unknown
from textenv.evaluation.evaluator import EvalSettings
from textenv.recipes import RECIPES

Config = dict[str, Any]
Export = Literal["merged", "adapter"]
EXPORT_HELP = "with LoRA, write the whole model or only the adapter"
FORMAT_VERSION = 1
# Options whose value may be a file or a folder.
_PATH_OPTIONS = (
    "model",
    "prompts",
    "tokenizer",
    "perplexity_model",
    "reward_model",
    "data",
    "judge",
    "examples",
    "classifier",
    "task_model",
    "few_shot",
    "intent_model",
)

_ENV_KINDS = {
    "tokenizer": str | None,
    "prompts": None,
    "scorer": Any,
    "reward_model": str | None,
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
    _declare_top_options(parser)
    if source in RECIPES and (variant := f"{source}-{(algo or '').lower()}") in RECIPES:
        source = variant
    settings, arguments = read(source, "train", arguments, parser.option_names)
    env_settings = settings.get("env")
    require(
        isinstance(env_settings, dict | None), "`env` holds the env's settings: write its name as env.id."
    )
    written_id = (env_settings or {}).get("id", settings.get("env.id", "TextGen-v0"))
    env_id = flag_value(arguments, "env.id") or written_id
    agent_class = names.algorithm(algo or str(settings.get("algo", "ppo")))
    if algo and agent_class is not names.algorithm(str(settings.get("algo", "ppo"))):
        _drop_foreign_settings(settings, agent_class)

    _declare_groups(parser, str(env_id), agent_class)
    return with_absolute_paths(parser.parse(arguments, settings), Path.cwd())


def with_defaults(saved: Config) -> Config:
    """A run's config, and the default of each option that is newer than it. Nothing that it names is imported."""
    parser = Parser("textenv", None)
    algo = saved["algo"].lower()
    _declare_top_options(parser)
    agent_class = names.algorithm(algo) if algo in names.ALGORITHMS else PolicyGradient
    _declare_groups(parser, saved["env"]["id"], agent_class)
    return _merged(parser.parse([]), saved)


def split_source(arguments: Sequence[str]) -> tuple[str | None, Sequence[str]]:
    has_source = arguments and not arguments[0].startswith("-")
    return (arguments[0], arguments[1:]) if has_source else (None, arguments)


def dump(config: Config) -> str:
    return yaml.safe_dump({"format": FORMAT_VERSION, **config}, sort_keys=False, allow_unicode=True)


def read(
    source: str | None, command: str, arguments: Sequence[str], options: Collection[str]
) -> tuple[Config, Sequence[str]]:
    """The settings of a recipe, a file or a run, and the arguments that are left once its variables have theirs."""
    if not source:
        return {}, arguments
    path = RECIPES.get(source, Path(source))
    if not path.exists() and not path.suffix and "/" not in source:
        raise unknown("recipe", source, RECIPES)
    settings, own_flags = _load(path / "config.yaml" if path.is_dir() else path, arguments)
    written_for = settings.pop("command", "train" if source in RECIPES else command)
    require(written_for == command, f"{source} holds settings for `textenv {written_for}`.")
    return settings, without_flags(arguments, [name for name in own_flags if name not in options])


def read_file(path: Path) -> Config:
    return _load(path, [])[0]


def _load(path: Path, arguments: Sequence[str]) -> tuple[Config, list[str]]:
    require(path.is_file(), f"Cannot read {path}: there is no such file.")
    try:
        # Unlike PyYAML's, this loader reads 1e-5 as a number.
        load = jsonargparse.get_loader("yaml")
        text = read_text(path, str(path))
        settings, declared = variables.load(text, load, lambda name: flag_value(arguments, name))
    except yaml.YAMLError as error:
        raise InputError(f"Cannot read {path}: {' '.join(str(error).split())}") from error
    require(isinstance(settings, dict), f"{path} must hold settings as `name: value` lines.")
    version = settings.pop("format", FORMAT_VERSION)
    require(version in range(FORMAT_VERSION + 1), f"{path} has the newer format {version}. Upgrade textenv.")
    return with_absolute_paths(settings, path.parent), declared


def _declare_top_options(parser: Parser) -> None:
    parser.option("model", str, "distilbert/distilgpt2", "a hub name or a folder")
    parser.option("prompts", str | list[Any] | None, None, "a file or a list; by default the env's own")
    parser.option("algo", str, "ppo", f"{', '.join(names.ALGORITHMS)}, or the import path of your own")
    parser.option("seed", int, 0, "the same seed gives the same run")
    parser.option("total_timesteps", int, 20_000, "tokens to generate in training")
    parser.option("export", Export, "merged", EXPORT_HELP)
    parser.option(
        "wrappers", list[Any], [], "vector wrappers, innermost first: each class_path and init_args"
    )
    parser.option("callbacks", list[Any], [], "SB3 callbacks: each class_path and init_args")


def _declare_groups(parser: Parser, env_id: str, agent_class: type) -> None:
    parser.option("env.id", str, "TextGen-v0", "see `textenv list`")
    parser.options_from(task_class(env_id), "env.", _ENV_KINDS)
    parser.set_defaults({"env.tokenizer": None, "env.split": "train"})
    parser.options_from(agent_class, "agent.", _AGENT_KINDS)
    parser.options_from(Checkpoints, "checkpoints.", {"folder": None})
    parser.option(
        "validation.n_prompts", int, 0, "training prompts to set aside for validation; 0 turns it off"
    )
    parser.options_from(Validation, "validation.", {"env": None, "best_path": None})
    parser.option("validation.export_best", bool, False, "export and evaluate the best weights, not the last")
    parser.option(
        "wandb", dict[str, Any] | None, None, "arguments of wandb.init, to log there too: {project: NAME}"
    )
    parser.options_from(EvalSettings, "eval.")


def _merged(defaults: Any, given: Any) -> Any:
    if not (isinstance(defaults, dict) and isinstance(given, dict)):
        return given
    return defaults | {name: _merged(defaults.get(name), value) for name, value in given.items()}


def _drop_foreign_settings(settings: Config, agent_class: type) -> None:
    """Settings were written for one algorithm, and `--algo` asks for another."""
    written_for = options_of(names.algorithm(str(settings.get("algo", "ppo"))))
    unused = written_for.keys() - options_of(agent_class)
    foreign = [name for name in settings.get("agent") or {} if name in unused]
    if foreign:
        say(f"note: {agent_class.__name__} has no {', '.join(foreign)}; leaving that out of the settings.")
    for name in foreign:
        del settings["agent"][name]


def with_absolute_paths(value: Any, base: Path, key: str = "") -> Any:
    """So that a config means the same from any folder. A path in a file is tried beside that file first."""
    if isinstance(value, dict):
        if key == "env" and isinstance(value.get("cache"), str):  # The file may not exist yet.
            value = value | {"cache": str((base / Path(value["cache"]).expanduser()).resolve())}
        return {
            name: with_absolute_paths(item, base, "scorer" if key == "scorer" else name)
            for name, item in value.items()
        }
    if isinstance(value, list) and key in ("scorer", "wrappers", "callbacks"):
        return [with_absolute_paths(item, base, "scorer") for item in value]
    if not isinstance(value, str):
        return value
    value = moved_file(value)
    path, colon, name = value.rpartition(":") if ".py:" in value else (value, "", "")
    names_a_path = colon or key in _PATH_OPTIONS
    if names_a_path and path and (base / path).exists():
        return f"{(base / path).resolve()}{colon}{name}"
    return value
