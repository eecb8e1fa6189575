"""Where a model's starting weights are stored, so that a checkpoint can name them instead of holding them."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn
from transformers import PreTrainedModel

from textenv.errors import InputError, require
from textenv.lm import adapters, loading
from textenv.lm.load import deferred, dtypes, nf4, tying
from textenv.lm.loading import ModelSource

# For each file of weights: its size, and when it was written.
Stamps = dict[str, tuple[int, int]]


@dataclass
class Origin:
    """A folder, or a hub model in this machine's cache.

    :param matched: the files as they were when they were last known to give the model in memory
    """

    name: str
    revision: str | None = None
    matched: Stamps | None = None
    sha256: str | None = None

    def __post_init__(self) -> None:
        if Path(self.name).is_dir():
            self.name = str(Path(self.name).resolve())

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @classmethod
    def of(cls, model: nn.Module, source: ModelSource) -> Self | None:
        """Describes a model that has just been loaded from `source`. Returns None if it has no name."""
        adapted = adapters.wrapper_of(model)
        config = adapted and adapted.active_peft_config
        name = config.base_model_name_or_path if config else getattr(model, "name_or_path", "")
        if not name:
            return None
        origin = cls(name, (config and config.revision) or loading.revision_of(name))
        # A caller may have changed a model that they loaded.
        if loading.is_name(source) and origin._is_built_like(adapters.base_model_of(model)):
            keys = adapters.saved_shapes(model.name_or_path) if config else ()  # type: ignore[arg-type]
            if all(map(adapters.is_added, keys)) and not adapters.changes_base(config):
                origin.matched = origin.stamps()
        return origin

    @classmethod
    def find(cls, named: dict[str, Any], checkpoint: Path, given: loading.Name | None) -> Self:
        """Finds the base that `describe` named. A project may have moved, with the checkpoint and the base in it."""
        places = [str(named["name"])]
        if given is not None:
            places = [os.fspath(given)]
        elif named["relative"]:
            places.insert(0, os.path.normpath(checkpoint.resolve().parent / named["relative"]))
        problem = f"There is no model at {' or '.join(dict.fromkeys(places))}"
        for place in dict.fromkeys(places):
            origin = cls(place, None if Path(place).is_dir() else named["revision"])
            origin.matched = origin.stamps()
            if origin.matched:
                if origin.digest() == named["sha256"]:
                    return origin
                problem = f"The weights in {place} have changed since it was saved"
        advice = "Put the original back, or say where it is: base= in Python, or --model on the command line."
        if named["revision"]:
            advice = f"Fetch it with: hf download {named['name']} --revision {named['revision']}"
        raise InputError(f"{checkpoint} names its base, {named['name']}, and lacks it. {problem}. {advice}")

    @property
    def is_matched(self) -> bool:
        return self.matched is not None and self.matched == self.stamps()

    def files(self) -> list[Path]:
        """Lists its safetensors, with their index, or nothing if any is missing."""
        try:
            files = deferred.weight_files(self.name, revision=self.revision, local_files_only=True)
        except (OSError, ValueError, KeyError):
            return []
        return files if len({file.parent for file in files}) == 1 else []

    def stamps(self) -> Stamps:
        return {file.name: (file.stat().st_size, file.stat().st_mtime_ns) for file in self.files()}

    def digest(self) -> str:
        if self.sha256 is None:
            digest = hashlib.sha256()
            for path in self.files():
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
            self.sha256 = digest.hexdigest()
        return self.sha256

    def describe(self, checkpoint: Path) -> dict[str, Any]:
        """Returns JSON values that name it. Call it only while the files are matched."""
        relative = None
        if Path(self.name).is_absolute() and Path(self.name).drive == checkpoint.resolve().drive:
            relative = Path(os.path.relpath(self.name, checkpoint.resolve().parent)).as_posix()
        return {"name": self.name, "revision": self.revision, "relative": relative, "sha256": self.digest()}

    def link_into(self, folder: Path) -> None:
        """Completes a model folder that has no weights."""
        for file in self.files():
            (folder / file.name).unlink(missing_ok=True)
            (folder / file.name).symlink_to(file.resolve())

    def match(
        self, model: PreTrainedModel, skipped: Collection[str], write_configs: Callable[[Path], None]
    ) -> None:
        """Loads the files as a checkpoint would, and refuses them unless they give the weights of `model`."""
        stamps = self.stamps()
        require(stamps, f"there are no safetensors weights at {self.name}")
        kind = dtypes.weight_dtype_of(model)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            write_configs(Path(scratch))
            self.link_into(Path(scratch))
            try:
                stored = loading.load_generator(scratch, kind)
            except (InputError, RuntimeError) as error:
                raise InputError(f"the model is no longer built like {self.name}") from error
            tying.tie_as(stored, tying.tied_names(model))
            theirs = dict(stored.named_parameters(remove_duplicate=False))
            for name, ours in model.named_parameters():
                if name in theirs and ours.dtype == torch.int8:
                    theirs[name] = nf4.packed(stored.get_submodule(name.rpartition(".")[0]), ours.device)
                is_same = name in theirs and torch.equal(ours.cpu(), theirs.pop(name).cpu())
                require(is_same or name in skipped, f"its weight {name} is not the one in {self.name}")
        self.matched = stamps
        self.sha256 = None

    def _is_built_like(self, model: PreTrainedModel) -> bool:
        """Says no if `model` was resized, or is only the text part of one that also reads images."""
        paths = [file.with_name("config.json") for file in self.files()]
        stored = json.loads(paths[0].read_bytes()) if paths and paths[0].is_file() else {}
        return all(
            stored.get(key) == getattr(model.config, key, None) for key in ("model_type", "vocab_size")
        )


def stored_dtype(source: ModelSource) -> torch.dtype:
    """Returns the dtype of the files, or of a loaded model as it is now."""
    if not loading.is_name(source):
        return getattr(source, "dtype", torch.float32)
    config = loading.load_config(source)
    return config.dtype or config.get_text_config().dtype or torch.float32  # type: ignore[return-value]
