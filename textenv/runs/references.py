"""The files, folders and Python code that a config names. Nothing here imports that code."""

import functools
import glob
import hashlib
import inspect
import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from textenv.config import kinds
from textenv.config.importing import ALGORITHMS, is_ours, split_path
from textenv.config.options import Option, options_of
from textenv.envs.env import task_class
from textenv.registry import env_ids
from textenv.runs import schema

# These are written to, so they may not exist yet, and are no inputs of the run.
OUTPUTS = ("out", "env.cache")
# The keys of a dict under one of these are the user's own names.
_NAMED_CODE = ("scorer", "environment_factory")
_CODE = (*_NAMED_CODE, "algo", "class_path", "wrappers", "callbacks", "environment", "tools", "task_model")
_COMMAND = re.compile(r"env\.(.+\.)?(tools(\.\d+)?\.init_args\.server|program)(\.\d+)?")
_SCRIPTS = (".py", ".js", ".mjs", ".ts", ".sh")
# Of a larger file in a folder, such as a model's weights, only this many evenly spaced blocks are read.
_BLOCKS, _BLOCK_SIZE = 1024, 2**16


class Setting(NamedTuple):
    """One value of a config.

    :param name: dotted, as in `wrappers.0.class_path`. Only lists of code and commands are numbered.
    :param option: the key that says what the value is for
    """

    name: str
    option: str = ""
    value: Any = None

    @property
    def text(self) -> str:
        return self.value if isinstance(self.value, str) else ""

    @property
    def symbol(self) -> str:
        """The name that is imported, if the value is the import path of code outside textenv."""
        where, symbol = split_path(self.text)
        is_file = where.endswith(".py") and (self.option in _CODE or symbol.isidentifier())
        is_built_in = is_ours(self.text) or (self.option == "algo" and where.lower() == "sb3")
        is_module = self.option in _CODE and where and "/" not in where and not is_built_in
        return symbol if is_file or is_module else ""

    @property
    def is_data(self) -> bool:
        """Whether it holds examples, in place or as a file."""
        return self.option in ("prompts", "data")

    @property
    def is_command(self) -> bool:
        """Whether it is a command, or a word of one."""
        return bool(self.text and _COMMAND.fullmatch(self.name) and "://" not in self.text.split(" ")[0])

    @property
    def path(self) -> str:
        """The part of the value that may be a path, if any."""
        if self.symbol:
            where, _ = split_path(self.text)
            return where if where.endswith(".py") else ""
        is_script = self.is_command and self.text.endswith(_SCRIPTS)
        return self.text if is_script or self.option in _path_options() or self.name in OUTPUTS else ""

    @property
    def file(self) -> Path | None:
        """The file or folder that it names, or that of a module in the working directory."""
        if self.symbol and not self.path:
            return Path.cwd() / f"{split_path(self.text)[0].replace('.', '/')}.py"
        return Path(self.path) if Path(self.path).is_absolute() else None

    def with_path(self, path: Path) -> str:
        return f"{path}{self.text.removeprefix(self.path)}"


def map_settings(change: Callable[[Setting], Any], value: Any, name: str = "", option: str = "") -> Any:
    """Returns a copy of a config, in which each setting has the value that `change` gives it."""
    prefix = f"{name}." if name else ""
    if isinstance(value, dict):
        is_named = option in _NAMED_CODE and "class_path" not in value
        return {
            key: map_settings(change, item, f"{prefix}{key}", option if is_named else key)
            for key, item in value.items()
        }
    setting = Setting(name, option, value)
    if setting.is_command and name.endswith(option):
        with suppress(ValueError):  # Starting it will say what is wrong.
            words = shlex.split(value)
            value = words if any(word.endswith(_SCRIPTS) for word in words) else value
    if isinstance(value, list) and (option in _CODE or _COMMAND.fullmatch(name)):
        return [map_settings(change, item, f"{prefix}{index}", option) for index, item in enumerate(value)]
    return change(setting)


def settings_in(config: Any) -> dict[str, Setting]:
    """Returns each setting by its dotted name."""
    found: dict[str, Setting] = {}
    map_settings(lambda setting: found.setdefault(setting.name, setting), config)
    return found


def with_absolute_paths(config: Any, base: Path) -> Any:
    """Resolves each path that exists under `base`, so that the config means the same from any folder."""

    def absolute(setting: Setting) -> Any:
        found = base / Path(setting.path).expanduser()
        is_path = setting.path and (_exists(found) or setting.name in OUTPUTS)
        return setting.with_path(found.resolve()) if is_path else setting.value

    return map_settings(absolute, config)


def relocated(config: Any, old_folder: str | None, folder: Path) -> Any:
    """Returns the config of a run that was in `old_folder`, with the paths that have moved along with it."""
    folder = folder.resolve()

    def moved(setting: Setting) -> Any:
        path = Path(setting.path)
        if not path.is_absolute():
            return setting.value
        if old_folder:
            places = [folder / os.path.relpath(path, old_folder)]
        else:  # Earlier releases did not note the folder.
            endings = [Path(*path.parts[start:]) for start in range(1, len(path.parts))]
            around = [parent / ending for ending in endings for parent in folder.parents]
            places = [path, *(place for place in around if not place.is_relative_to(folder))]
        found = next(filter(_exists, places), path)
        return setting.with_path(Path(os.path.normpath(found)))

    return map_settings(moved, config)


def digests_of(config: Any) -> dict[str, str]:
    """Returns the SHA-256 of each file and folder that a config names, by dotted name."""
    files = {name: each.file for name, each in settings_in(config).items() if name not in OUTPUTS}
    digest = functools.cache(_digest)
    return {name: digest(file) for name, file in files.items() if file and _is_readable(file)}


@functools.cache
def _path_options() -> frozenset[str]:
    """The names of our options whose type is a path. A user's class may have arguments of the same names."""

    def names_in(options: Mapping[str, Option]) -> Iterator[str]:
        for name, declared in options.items():
            if kinds.is_path(declared.annotation):
                yield name
            yield from names_in(declared.fields or {})
            for member in kinds.members(declared.annotation):
                if inspect.isclass(member) and member.__module__.startswith("textenv."):
                    yield from names_in(options_of(member))

    schemas = [schema.train_schema({}, schema.algorithm(name)) for name in ALGORITHMS]
    tasks = [options_of(task_class(env_id)) for env_id in env_ids()]
    return frozenset(name for options in (*schemas, *tasks) for name in names_in(options))


def _exists(path: Path) -> bool:
    return path.exists() or bool(_matches(path))


def _is_readable(path: Path) -> bool:
    """A pipe is not, since reading it would use it up."""
    return path.is_file() or path.is_dir() or bool(_matches(path))


def _matches(path: Path) -> list[Path]:
    """Data may be named by a pattern, such as `shards/train-*`."""
    return sorted(map(Path, glob.glob(str(path), recursive=True))) if "*" in str(path) else []  # noqa: PTH207


def _digest(path: Path) -> str:
    if not path.exists():
        return hashlib.sha256("".join(map(_digest, _matches(path))).encode()).hexdigest()
    if path.is_file():
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    digest = hashlib.sha256()
    for part in sorted(_contents(path)):
        size = (path / part).stat().st_size
        digest.update(f"{part.as_posix()} {size}".encode())
        with (path / part).open("rb") as file:
            for start in range(0, size, max(_BLOCK_SIZE, size // _BLOCKS)):
                file.seek(start)
                digest.update(file.read(_BLOCK_SIZE))
    return digest.hexdigest()


def _contents(root: Path) -> Iterator[Path]:
    """Not what git, a file browser or the `datasets` cache leaves in a folder, nor its model card, nor runs' logs."""
    for folder, folders, files in os.walk(root):
        if "progress.jsonl" in files:
            files = []
            folders[:] = ["model"] if Path(folder) == root else []
        folders[:] = [name for name in folders if not name.startswith(".")]
        for name in files:
            if not name.startswith((".", "cache-", "README")) and Path(folder, name).is_file():
                yield Path(folder, name).relative_to(root)
