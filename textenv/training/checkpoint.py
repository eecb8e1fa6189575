"""The checkpoint file: a zip of JSON and safetensors, never pickle. It knows nothing of agents.

textenv.json          the format version, and every value that is not a tensor
tensors.safetensors   trained weights, optimiser and random state
shards/               in its place for a sharded run: the same tensors in many files, and their index
model/                the model that training started from, and its tokenizer, as a Hugging Face folder
adapter/              with LoRA, the adapter that training started from
critic/               the network that `critic.model` named

A supervised trainer's holds only the values and the tensors. Neither writing nor reading needs room for all tensors.
"""

import functools
import itertools
import json
import os
import re
import shutil
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, cast

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from textenv import distributed, migrations
from textenv.errors import InputError, require, require_count
from textenv.lm.load.untrusted import check_names_no_code
from textenv.lm.sharding import is_sharded, unsharded
from textenv.training.files import PathLike, atomically
from textenv.training.state import LazyTensors, Tensors

FORMAT_VERSION = 3
WHOLE = "tensors.safetensors"
SHARDS = "shards/"
INDEX = f"{SHARDS}index.json"
# A shard is larger only if a single tensor is.
BYTES_PER_SHARD = 2**27
_MALFORMED = (KeyError, ValueError, EOFError, TypeError, NotImplementedError, RecursionError)
_DAMAGED = (zipfile.BadZipFile, zlib.error, SafetensorError, FileNotFoundError, *_MALFORMED)


class Checkpoint(NamedTuple):
    values: dict[str, Any]
    tensors: Tensors
    folder: Path


def write(
    path: PathLike,
    values: dict[str, Any],
    tensors: Tensors,
    save_models: Callable[[Path], None] | None = None,
) -> None:
    """Writes a checkpoint. Every process calls it, but only the first writes and calls `save_models`."""
    distributed.barrier()
    if distributed.rank() == 0:
        with atomically(zip_path(path)) as archive:
            contents = archive.with_name("contents")
            _write_values(values, contents)
            if save_models:
                save_models(contents)
            _write_tensors(tensors, contents)
            _move_into_zip(contents, archive)
    else:  # The others send their rows of each tensor.
        for names in _tensor_files(tensors).values():
            distributed.barrier()
            for name in names:
                unsharded(tensors[name])
    distributed.barrier()


@contextmanager
def read(path: PathLike) -> Iterator[Checkpoint]:
    """Unpacks a checkpoint. Its tensors are read as they are asked for, so ask for them inside the `with`."""
    source = zip_path(path)
    source = Path(path) if Path(path).is_file() else source
    require(source.is_file(), f"There is no checkpoint at {source}.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, ExitStack() as stack:
        try:
            archive = stack.enter_context(zipfile.ZipFile(source))
            values = json.loads(archive.read("textenv.json"))
            version = values["format"]
            if version <= FORMAT_VERSION:
                # Ours are never compressed, so they cannot unpack to more than their size.
                if sum(part.file_size for part in archive.infolist()) > 20 * source.stat().st_size:
                    raise ValueError("it unpacks to over 20 times its size")
                values = migrations.upgrade_checkpoint(values)
                tensors = _unpack(archive, Path(scratch))
                check_names_no_code(Path(scratch))
        except _DAMAGED as error:
            raise InputError(f"{source} is damaged, or is not a textenv checkpoint: {error}") from error
        require(
            version <= FORMAT_VERSION,
            f"{source} has the newer format {version}; this textenv reads up to {FORMAT_VERSION}. Upgrade textenv.",
        )
        yield Checkpoint(values, tensors, Path(scratch))


def values_of(path: Path) -> dict[str, Any]:
    """Reads what is not a tensor, and unpacks nothing."""
    with zipfile.ZipFile(path) as archive:
        return migrations.upgrade_checkpoint(json.loads(archive.read("textenv.json")))


def is_damaged(path: Path) -> bool:
    """Returns whether the file is missing or fails its checksums. It reads the whole file."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is not None or "format" not in json.loads(archive.read("textenv.json"))
    except _DAMAGED:
        return True


class CheckpointFolder:
    """Holds `step_N.zip` files.

    :param every: rollouts, or a supervised trainer's optimiser steps, between checkpoints. With None,
        only the end of a run saves.
    :param keep: remove all but this many of the newest; None keeps all
    """

    def __init__(self, folder: PathLike, every: int | None = 10, keep: int | None = 2) -> None:
        require_count(**{"checkpoints.every": every, "checkpoints.keep": keep})
        self.folder = Path(folder).absolute()  # Users' code may change the working directory.
        self.every = every
        self.keep = keep

    def saved(self) -> list[Path]:
        """Returns the checkpoints, oldest first."""
        found = [path for path in self.folder.glob("step_*.zip") if re.fullmatch(r"step_\d+", path.stem)]
        return sorted(found, key=lambda path: int(path.stem.removeprefix("step_")))

    def newest(self) -> Path | None:
        """Returns the newest checkpoint that is whole. Every process must call it."""
        return distributed.broadcast(self.newest_whole() if distributed.rank() == 0 else None)

    def newest_whole(self, last_resort: Path | None = None) -> Path | None:
        """Returns the newest checkpoint that is whole, and renames the damaged ones after it, with a warning."""
        paths = [*reversed(self.saved()), *([last_resort] if last_resort and last_resort.exists() else [])]
        damaged = list(itertools.takewhile(is_damaged, paths))
        if not paths:
            return None
        require(
            damaged != paths,
            f"{paths[0]} is damaged, and no earlier checkpoint is whole. Put back a copy of it, or start again "
            "in another folder.",
        )
        whole = paths[len(damaged)]
        for path in damaged:
            # Out of the way, or it would stand in for the save at that step.
            aside = path.replace(path.with_suffix(".damaged"))
            warnings.warn(f"{path} is damaged, and is now {aside.name}. Going on from {whole}.", stacklevel=2)
        return whole

    def path(self, timesteps: int) -> Path:
        return self.folder / f"step_{timesteps:09d}.zip"

    def is_due(self, count: int) -> bool:
        return self.every is not None and count % self.every == 0

    def add(self, step: int, save: Callable[[Path], None], replace: bool = False) -> None:
        """Saves the checkpoint of `step`, unless it exists, and only then removes the oldest."""
        if replace or not distributed.broadcast(self.path(step).exists()):
            save(self.path(step))
        if self.keep is not None and distributed.rank() == 0:
            saved = self.saved()
            for old in saved[: saved.index(self.path(step)) + 1][: -self.keep]:
                old.unlink()


def zip_path(path: PathLike) -> Path:
    # SB3 also takes an open file.
    require(isinstance(path, str | os.PathLike), f"A checkpoint needs a path, not a {type(path).__name__}.")
    return Path(path) if Path(path).suffix == ".zip" else Path(f"{os.fspath(path)}.zip")


def _write_values(values: dict[str, Any], folder: Path) -> None:
    try:
        text = json.dumps({"format": FORMAT_VERSION, **values}, indent=1)
    except TypeError as error:
        raise InputError(f"A setting or a `state_dict` holds what a checkpoint cannot: {error}.") from error
    (folder / SHARDS).mkdir(parents=True)
    (folder / "textenv.json").write_text(text, encoding="utf-8")


def _write_tensors(tensors: Tensors, folder: Path) -> None:
    files = _tensor_files(tensors)
    for file, names in files.items():
        distributed.barrier()
        save_file({name: unsharded(tensors[name]).cpu().contiguous() for name in names}, folder / file)
    if WHOLE not in files:
        (folder / INDEX).write_text(json.dumps(files, indent=1), encoding="utf-8")


def _move_into_zip(folder: Path, target: Path) -> None:
    with target.open("wb") as file:
        with zipfile.ZipFile(file, "w") as archive:
            for part in sorted(filter(Path.is_file, folder.rglob("*"))):
                archive.write(part, part.relative_to(folder))
                part.unlink()
        file.flush()
        os.fsync(file.fileno())


def _tensor_files(tensors: Tensors) -> dict[str, list[str]]:
    """Assigns the names to files. Every process must come to the same ones, so only sharded tensors count."""
    if not any(map(is_sharded, tensors.values())):
        return {WHOLE: list(tensors)}
    groups: list[list[str]] = [[]]
    total = 0
    for name, tensor in tensors.items():
        size = tensor.numel() * tensor.element_size() if is_sharded(tensor) else 0
        if total and size and total + size > BYTES_PER_SHARD:
            groups.append([])
            total = 0
        groups[-1].append(name)
        total += size
    return {f"{SHARDS}{number:05d}.safetensors": names for number, names in enumerate(groups, 1)}


def _unpack(archive: zipfile.ZipFile, folder: Path) -> Tensors:
    """Unpacks all but the shards, which are checked now and unpacked one at a time. `archive` must stay open."""
    members = archive.namelist()
    archive.extractall(folder, [name for name in members if name != WHOLE and not name.startswith(SHARDS)])

    @functools.lru_cache(maxsize=1)
    def unpacked(file: str) -> str:
        shutil.rmtree(folder / SHARDS, ignore_errors=True)
        return archive.extract(file, folder)

    def read(file: str, name: str) -> Any:
        with safe_open(unpacked(file), "pt") as opened:
            return opened.get_tensor(name)

    tensors = LazyTensors()
    for file, listed in dict(json.loads(archive.read(INDEX)) if INDEX in members else {WHOLE: None}).items():
        with safe_open(unpacked(file), "pt") as opened:
            names = opened.keys()
        if listed is not None and set(listed) != set(names):
            raise ValueError(f"{file} does not hold the tensors that its index lists")
        tensors.update({name: functools.partial(read, file, name) for name in names})
    return cast(Tensors, tensors)
