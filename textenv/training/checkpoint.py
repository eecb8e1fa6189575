"""The checkpoint file: a zip of JSON and safetensors, never pickle. It knows nothing of agents.

textenv.json          the format version, and every value that is not a tensor
tensors.safetensors   trained weights, optimiser and random state
model/                the model that training started from, and its tokenizer, as a Hugging Face folder
adapter/              with LoRA, the adapter that training started from (since format 2)
critic/               the network that `critic.model` named (since format 2)
"""

import json
import os
import secrets
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from textenv import distributed
from textenv.errors import InputError, require
from textenv.lm.sharding import unsharded
from textenv.lm.untrusted import check_names_no_code

FORMAT_VERSION = 2
PathLike = str | os.PathLike[str]


class Checkpoint(NamedTuple):
    values: dict[str, Any]
    tensors: dict[str, torch.Tensor]
    folder: Path


def write(
    path: PathLike,
    values: dict[str, Any],
    tensors: dict[str, torch.Tensor],
    save_models: Callable[[Path], None],
) -> None:
    """Builds the file under another name and renames it, so `path` is always a whole checkpoint.

    Every process calls it, and the first one writes.
    """
    distributed.barrier()
    gathered = ((name, unsharded(tensor)) for name, tensor in tensors.items())
    tensors = {name: tensor.cpu().contiguous() for name, tensor in gathered if distributed.rank() == 0}
    if distributed.rank() == 0:
        _write(_zip_path(path), values, tensors, save_models)
    distributed.barrier()


@contextmanager
def read(path: PathLike) -> Iterator[Checkpoint]:
    source = Path(path) if Path(path).is_file() else _zip_path(path)
    require(source.is_file(), f"There is no checkpoint at {source}.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            with zipfile.ZipFile(source) as archive:
                values = json.loads(archive.read("textenv.json"))
                version = values["format"]
                if version <= FORMAT_VERSION:
                    # Ours are never compressed, so they cannot unpack to more than their size.
                    if sum(part.file_size for part in archive.infolist()) > 20 * source.stat().st_size:
                        raise ValueError("it unpacks to over 20 times its size")
                    archive.extractall(scratch)
                    tensors = load_file(Path(scratch, "tensors.safetensors"))
                    check_names_no_code(Path(scratch))
        except (zipfile.BadZipFile, SafetensorError, FileNotFoundError, *_MALFORMED) as error:
            raise InputError(f"{source} is damaged, or is not a textenv checkpoint: {error}") from error
        require(
            version <= FORMAT_VERSION,
            f"{source} has the newer format {version}; this textenv reads up to {FORMAT_VERSION}. Upgrade textenv.",
        )
        yield Checkpoint(values, tensors, Path(scratch))


def write_folder(path: PathLike, fill: Callable[[Path], None]) -> None:
    """The folder appears at `path` only once it is whole. Every process calls it, and the first one writes."""
    target = Path(path)
    if distributed.rank() == 0:
        is_free = not target.exists() or (target.is_dir() and not any(target.iterdir()))
        require(is_free, f"{target} already exists. Choose another folder, or remove it.")
        with _scratch_beside(target) as scratch:
            (scratch / "contents").mkdir()
            fill(scratch / "contents")
            if target.exists():
                target.rmdir()
            (scratch / "contents").rename(target)
    distributed.barrier()


def remove_leftovers(folder: Path) -> None:
    """Of writes that a kill cut off. Nothing may be writing there."""
    for scratch in folder.glob(".*.partial"):
        shutil.rmtree(scratch, ignore_errors=True)


_MALFORMED = (KeyError, ValueError, EOFError, TypeError, NotImplementedError, RecursionError, zlib.error)


def _write(
    target: Path,
    values: dict[str, Any],
    tensors: dict[str, torch.Tensor],
    save_models: Callable[[Path], None],
) -> None:
    try:
        header = json.dumps({"format": FORMAT_VERSION, **values}, indent=1)
    except TypeError as error:
        raise InputError(f"A setting or a `state_dict` holds what a checkpoint cannot: {error}.") from error
    with _scratch_beside(target) as scratch:
        contents, archive_path = scratch / "contents", scratch / "archive"
        save_models(contents)
        (contents / "textenv.json").write_text(header, encoding="utf-8")
        save_file(tensors, contents / "tensors.safetensors")
        with archive_path.open("wb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                for part in sorted(filter(Path.is_file, contents.rglob("*"))):
                    archive.write(part, part.relative_to(contents))
                    part.unlink()
            file.flush()
            os.fsync(file.fileno())
        archive_path.replace(target)


@contextmanager
def _scratch_beside(target: Path) -> Iterator[Path]:
    scratch = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    scratch.mkdir(parents=True)
    try:
        yield scratch
    except SafetensorError as error:  # Its name for a full disk.
        raise OSError(f"Cannot write {target}: {error}") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _zip_path(path: PathLike) -> Path:
    return Path(path) if Path(path).suffix == ".zip" else Path(f"{os.fspath(path)}.zip")
