"""A command's settings: a recipe, a YAML file or a run's folder, with flags on top."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from textenv.agents.agent import Agent
from textenv.cli.parser import CommandLine
from textenv.config import yaml_text
from textenv.config.keys import redact
from textenv.config.options import options_of
from textenv.config.terminal import say
from textenv.config.values import assigned, typed
from textenv.data.prompts import check_yaml_prompts
from textenv.envs.env import task_class
from textenv.errors import require, unknown
from textenv.recipes import RECIPES
from textenv.runs import schema
from textenv.runs.config import Config, ConfigFile, load
from textenv.runs.references import settings_in, with_absolute_paths
from textenv.training.budget import BUDGETS


def parse(source: str | None, line: CommandLine, command: str = "train") -> Config:
    """Returns the settings of `command`, and the line's own options among them."""
    if source in RECIPES and (variant := f"{source}-{line.flags.get('algo')}".lower()) in RECIPES:
        source = variant
    return parse_file(
        _read(source, command, line.flags) if source else ConfigFile({}, [], None), line, command
    )


def parse_file(file: ConfigFile, line: CommandLine, command: str = "train") -> Config:
    """Validates a file's settings, with the line's flags on top."""
    start = Path.cwd()  # The user's algorithm may leave it when it is imported.
    settings = file.settings
    if command == "train":
        options = schema.train_schema(_env(settings, line.flags), _algorithm(settings, line))
        settings = _with_one_budget(settings, line.flags)
    else:
        options = schema.trainer_schema(command)
    options = {**line.options, **options}
    flags = {name: text for name, text in line.flags.items() if name in options or name not in file.variables}
    config = with_absolute_paths(replace(line, options=options, flags=flags).read(settings), start)
    _refuse_keys(config, file)
    _name_code(config | {"algo": None})
    if command == "train" and not file.run:  # A run goes on as it began.
        env = config["env"] | {"prompts": config["prompts"]}
        for task in (env.get("tasks") or {"": env}).values():
            _check_spelling(task)
    return config


def parse_for_playing(source: str | None, line: CommandLine, used: Sequence[str]) -> Config:
    """Reads a run's settings for a command that does not train. Flags may set only those under `used`."""
    config = parse(source, line)
    for name in line.flags:
        block = name.partition(".")[0]
        require(block in used or block not in config, f"--{name} has no effect on this command.")
    return config


def is_config(source: str) -> bool:
    """Whether `source` names a recipe, a file or a run, as opposed to a model."""
    path = Path(source)
    is_file = path.is_file() and path.suffix.lower() in (".yaml", ".yml")
    return is_file or (path / "config.yaml").is_file() or (source in RECIPES and not path.exists())


def has_turns(source: str, flags: Mapping[str, str]) -> bool:
    """Whether a config can build an env of turns, which that of a run from Python cannot. It imports no code."""
    settings = load(RECIPES.get(source, Path(source)), flags).settings
    env_id = _env(settings, flags).get("id") or schema.DEFAULT_ENV
    return not settings.get("python") and task_class(env_id).has_turns


def _read(source: str, command: str, flags: Mapping[str, str]) -> ConfigFile:
    path = RECIPES.get(source, Path(source))
    if not path.exists() and not path.suffix and "/" not in source:
        raise unknown("recipe", source, RECIPES)
    file = load(path, flags)
    require(
        not file.settings.get("python"),
        f"{source} was trained from Python. Go on with textenv.train(..., resume=True), "
        "or measure it with textenv.evaluate.",
    )
    written_for = file.settings.pop("command", "train" if source in RECIPES else command)
    require(written_for == command, f"{source} holds settings for `textenv {written_for}`.")
    return file


def _env(settings: Config, flags: Mapping[str, str]) -> Config:
    """Returns the `env` block with its flags put in, before the types of its values are known."""
    for name, text in flags.items():
        if name.partition(".")[0] == "env":
            is_block = re.fullmatch(r"env(\.tasks(\.[^.]+)?)?", name)
            settings = assigned(settings, name.split("."), yaml_text.load(text, name) if is_block else text)
    return settings["env"] if isinstance(settings.get("env"), dict) else {}


def _algorithm(settings: Config, line: CommandLine) -> type[Agent]:
    """Imports the agent's class. If `--algo` asks for another, it removes the settings that this one lacks."""
    written = str(settings.get("algo") or schema.DEFAULT_ALGORITHM)
    asked = line.flags.get("algo", written)
    if not line.wants_help:
        _name_code({"algo": asked})
    agent_class = schema.algorithm(asked, imports_code=not line.wants_help)
    if asked != written and isinstance(block := settings.get("agent"), dict):
        unused = options_of(schema.algorithm(written, imports_code=False)).keys() - options_of(agent_class)
        if foreign := [name for name in block if name in unused]:
            say(
                f"note: {agent_class.__name__} has no {', '.join(foreign)}; leaving that out of the settings."
            )
            settings["agent"] = {name: value for name, value in block.items() if name not in foreign}
    return agent_class


def _with_one_budget(settings: Config, flags: Mapping[str, str]) -> Config:
    """A budget in a flag replaces the file's, and one in the file replaces the default, whatever their units."""
    unset = dict.fromkeys(BUDGETS)
    if any(flags.get(name, "null") != "null" for name in BUDGETS):
        return settings | unset
    return unset | settings if unset.keys() & settings.keys() else settings


def _name_code(config: Config) -> None:
    """Prints the code outside textenv and the commands that a config names. Call it before any of them runs."""
    named: dict[str, list[str]] = {}
    for name, setting in settings_in(config).items():
        if setting.symbol or setting.is_command:
            command = name.rstrip(".0123456789") if setting.is_command else name
            named.setdefault(command, []).append(setting.text)
    if lines := dict.fromkeys(map(" ".join, named.values())):
        say("\n  ".join(["These settings run Python code from outside textenv, or a command:", *lines]))


def _check_spelling(task: Config) -> None:
    """Catches text that YAML or a shell has read otherwise than it was meant."""
    check_yaml_prompts(task.get("prompts"), task.get("prompt_column"))
    if {"\\n", "\\n\\n"} & {*task.get("stop_strings", ())}:
        advice = """For a line break, write "\\n" in double quotes, or in a flag '["\\n"]'."""
        warnings.warn(f"stop_strings holds a backslash and the letter n. {advice}", stacklevel=2)


def _refuse_keys(config: Config, file: ConfigFile) -> None:
    """Refuses a literal key. A run that an earlier release stored with one opens and goes on, but is not copied."""
    starts_new_run = "resume" in config and config["out"] not in (None, str(file.run))
    stored = settings_in(typed(file.settings)) if file.run and not starts_new_run else {}
    redacted = settings_in(redact(config))
    for name, setting in settings_in(config).items():
        is_rows = setting.is_data and isinstance(setting.value, list)
        require(
            is_rows or setting in (redacted.get(name), stored.get(name)),
            f"{name} holds a key, token or secret, which would be stored with the run. Put it in an "
            "environment variable, and write ${NAME} in its place.",
        )
