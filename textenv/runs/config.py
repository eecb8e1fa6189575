"""Reads and writes a file of settings, such as a recipe or a run's config.yaml, as one nested dict."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from textenv.config import yaml_text
from textenv.config.values import assigned, read_settings, typed
from textenv.data.files import read_text
from textenv.errors import require
from textenv.migrations import CONFIG_FORMAT, upgrade_config
from textenv.runs import references, schema

Config = dict[str, Any]


class ConfigFile(NamedTuple):
    """A file's settings, with absolute paths. Their unquoted values have no types yet."""

    settings: Config
    variables: list[str]
    # The folder of the run that wrote it, if one did.
    run: Path | None


def load(path: Path, flags: Mapping[str, str]) -> ConfigFile:
    """Reads a file, or a run folder's config.yaml. `flags` may give the values of its variables."""
    path = path / "config.yaml" if path.is_dir() else path
    require(path.is_file(), f"Cannot read {path}: there is no such file.")
    settings, declared = yaml_text.load_with_variables(read_text(path, str(path)), str(path), flags)
    require(isinstance(settings, dict), f"{path} must hold settings as `name: value` lines.")
    is_stored = "format" in settings and path.name == "config.yaml"
    version = typed(settings.pop("format", CONFIG_FORMAT))
    require(version in range(CONFIG_FORMAT + 1), f"{path} has the newer format {version}. Upgrade textenv.")
    old_folder = typed(settings.pop("run_folder", None), str)
    settings = upgrade_config(nested(settings, path), version)
    run = path.parent.resolve() if is_stored else None
    if run:
        settings = references.relocated(settings, old_folder, run)
    return ConfigFile(references.with_absolute_paths(settings, path.parent), declared, run)


def read_file(path: Path) -> Config:
    """The settings as they are written, not validated. No code of the user's is imported."""
    return typed(load(path, {}).settings)


def dump(config: Config, folder: Path) -> str:
    """The text of the config.yaml in `folder`, by which its paths are found after the project has moved."""
    return yaml_text.dump({"format": CONFIG_FORMAT, "run_folder": str(folder.resolve()), **config})


def with_defaults(saved: Config) -> Config:
    """Adds the default of each option that is newer than a run's config. No code of the user's is imported."""
    if saved.get("python"):
        return saved
    if saved.get("command") in schema.TRAINERS:
        options = schema.trainer_schema(saved["command"])
    else:
        options = schema.train_schema(saved["env"], schema.algorithm(saved["algo"], imports_code=False))
    return merged(read_settings(options, {}), saved)


def merged(defaults: Any, given: Any) -> Any:
    """Returns `given`, with what it lacks at any depth taken from `defaults`."""
    if not (isinstance(defaults, dict) and isinstance(given, dict)):
        return given
    return defaults | {name: merged(defaults.get(name), value) for name, value in given.items()}


def nested(settings: Config, path: Path) -> Config:
    """Makes `agent.n_epochs` a key of the block `agent`. Deeper keys are the user's, and may hold dots."""
    blocks: Config = {}
    for key, value in settings.items():
        is_block = isinstance(value, dict) and value and "." not in str(key)
        entries = {f"{key}.{name}": item for name, item in value.items()} if is_block else {str(key): value}
        for name, item in entries.items():
            blocks = _joined(blocks, assigned({}, name.split("."), item), path)
    return blocks


def _joined(first: Any, second: Any, path: Path, name: str = "") -> Config:
    are_blocks = isinstance(first, dict | None) and isinstance(second, dict | None)
    require(are_blocks, f"{path}: the setting {name[1:]!r} is given twice. Keep one.")
    joined = dict(first or {})
    for key, value in (second or {}).items():
        joined[key] = _joined(joined[key], value, path, f"{name}.{key}") if key in joined else value
    return joined
