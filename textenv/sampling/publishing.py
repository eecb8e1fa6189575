"""Hands weights to an engine, through files that both can read."""

import dataclasses
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

from textenv import distributed
from textenv.errors import EngineError
from textenv.lm.model import LanguageModel
from textenv.lm.serving import is_plain_adapter, write_for_serving
from textenv.sampling.vllm import VLLM

# A server that has stalled must not hold up the end of a run.
_SECONDS_TO_UNLOAD = 5.0


class Publisher:
    """Each set of weights gets a new folder, and each adapter a new name.

    The server keys its prefix cache by that name, and refuses one that it does not have. So it cannot answer
    from an earlier adapter.
    """

    def __init__(self, engine: VLLM) -> None:
        self.engine = engine
        # The name to sample from. None is the server's own model.
        self.adapter: str | None = None
        self._remove_files: weakref.finalize[..., Publisher] | None = None

    def publish(self, lm: LanguageModel, version: int) -> None:
        """Every process must call it."""
        self.withdraw()
        self.adapter = distributed.broadcast(self._send(lm, version) if distributed.rank() == 0 else None)

    def withdraw(self) -> None:
        """Removes the files, and the server's entry for an adapter."""
        adapter, self.adapter = self.adapter, None
        if adapter and distributed.rank() == 0:
            brief = dataclasses.replace(
                self.engine, retries=0, timeout=min(self.engine.timeout, _SECONDS_TO_UNLOAD)
            )
            with suppress(EngineError):  # The next request that matters reports a server that is gone.
                brief.unload_adapter(adapter)
        if self._remove_files:
            self._remove_files()

    def _send(self, lm: LanguageModel, version: int) -> str | None:
        folder = self._new_folder(version)
        write_for_serving(lm, folder)
        if not is_plain_adapter(lm):
            self.engine.load_model(folder)
            return None
        self.engine.load_adapter(folder.name, folder)
        return folder.name

    def _new_folder(self, version: int) -> Path:
        parent = Path(self.engine.folder or tempfile.gettempdir()).expanduser().resolve()
        parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"textenv-{version}-", dir=parent))
        self._remove_files = weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return folder
