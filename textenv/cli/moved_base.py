"""An adapter names its base by an absolute path, which is stale once the project has moved."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import nn

from textenv.cli.run_folder import RunFolder
from textenv.lm.adapters import base_of


@contextmanager
def loadable(export: Path, start: str) -> Iterator[Path]:
    """`export`, or a copy of it that names the place where the run's starting model is now."""
    if not _is_gone(base_of(str(export))):
        yield export
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        copy = shutil.copytree(export, Path(scratch, "model"))
        path = copy / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_bytes()) | {"base_model_name_or_path": _base(start)}))
        yield copy


def rename_base(network: nn.Module, start: str) -> None:
    """For a network from a checkpoint, so that its next export names the right place."""
    for module in network.modules():
        for config in getattr(module, "peft_config", {}).values():
            if _is_gone(config.base_model_name_or_path):
                config.base_model_name_or_path = _base(start)


def _is_gone(name: str | None) -> bool:
    return name is not None and Path(name).is_absolute() and not Path(name).exists()


def _base(start: str) -> str:
    run = RunFolder(Path(start))
    model = str(run.model) if run.config.is_file() and run.model.is_dir() else start
    return base_of(model) or model
