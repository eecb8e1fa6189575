"""The checkpoint file: a zip of JSON and safetensors, never pickle. It knows nothing of agents.

textenv.json          the format version, and every value that is not a tensor
tensors.safetensors   trained weights, optimiser and random state
model/                the model that training started from, and its tokenizer, as a Hugging Face folder
"""

import json
import os
import secrets
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file

from textenv.errors import InputError, require
from textenv.lm.model import LanguageModel

FORMAT_VERSION = 1
PathLike = str | os.PathLike[str]


class Checkpoint(NamedTuple):
    values: dict[str, Any]
    tensors: dict[str, torch.Tensor]
    model_folder: Path


def write(
    path: PathLike, values: dict[str, Any], tensors: dict[str, torch.Tensor], model: LanguageModel
) -> None:
    """Builds the file under another name and renames it, so `path` is always a whole checkpoint."""
    target = _zip_path(path)
    header = json.dumps({"format": FORMAT_VERSION, **values}, indent=1)
    with _scratch_beside(target) as scratch:
        contents, archive_path = scratch / "contents", scratch / "archive"
        model.save_pretrained(contents / "model")
        (contents / "textenv.json").write_text(header, encoding="utf-8")
        save_file(
            {name: tensor.contiguous() for name, tensor in tensors.items()}, contents / "tensors.safetensors"
        )
        with archive_path.open("wb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                for part in sorted(filter(Path.is_file, contents.rglob("*"))):
                    archive.write(part, part.relative_to(contents))
                    part.unlink()
            file.flush()
            os.fsync(file.fileno())
        archive_path.replace(target)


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
                    archive.extractall(scratch)
        except (zipfile.BadZipFile, KeyError, ValueError, EOFError) as error:
            raise InputError(f"{source} is damaged, or is not a textenv checkpoint: {error}") from error
        require(
            version <= FORMAT_VERSION,
            f"{source} has the newer format {version}; this textenv reads up to {FORMAT_VERSION}. Upgrade textenv.",
        )
        yield Checkpoint(values, load_file(Path(scratch, "tensors.safetensors")), Path(scratch, "model"))


@contextmanager
def new_folder(path: PathLike) -> Iterator[Path]:
    """A folder to fill, which appears at `path` only once it is whole."""
    target = Path(path)
    is_free = not target.exists() or (target.is_dir() and not any(target.iterdir()))
    require(is_free, f"{target} already exists. Choose another folder, or remove it.")
    with _scratch_beside(target) as scratch:
        (scratch / "contents").mkdir()
        yield scratch / "contents"
        if target.exists():
            target.rmdir()
        (scratch / "contents").rename(target)


@contextmanager
def _scratch_beside(target: Path) -> Iterator[Path]:
    scratch = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    scratch.mkdir(parents=True)
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _zip_path(path: PathLike) -> Path:
    return Path(path) if Path(path).suffix == ".zip" else Path(f"{os.fspath(path)}.zip")
