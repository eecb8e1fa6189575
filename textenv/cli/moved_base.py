"""An adapter names its base by an absolute path, which is stale once the project has moved."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from textenv.cli.run_folder import RunFolder
from textenv.lm.adapters import base_of
from textenv.lm.network import Network
from textenv.training import checkpoint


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


def place_of(saved: Path, start: str) -> str | None:
    """For a checkpoint that names its base: the folder that the run's starting model now points to, if any."""
    return _base(start) if checkpoint.values_of(saved).get("base") and Path(_base(start)).is_dir() else None


def rename_base(network: Network, start: str) -> None:
    """For a network from a checkpoint, so that its next export and checkpoint name the right place."""
    for module in network.modules():
        for config in getattr(module, "peft_config", {}).values():
            if _is_gone(config.base_model_name_or_path):
                config.base_model_name_or_path = _base(start)
                if network.origin:
                    network.origin.name = _base(start)


def _is_gone(name: str | None) -> bool:
    return name is not None and Path(name).is_absolute() and not Path(name).exists()


def _base(start: str) -> str:
    run = RunFolder(Path(start))
    model = str(run.model) if run.config.is_file() and run.model.is_dir() else start
    return base_of(model) or model
