"""What a run leaves on disk."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from textenv.errors import InputError, require
from textenv.evaluation.report import report


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def progress_file(self) -> Path:
        return self.path / "progress.jsonl"

    def checkpoint(self, timesteps: int) -> Path:
        return self.path / "checkpoints" / f"step_{timesteps:09d}.zip"

    def check_free(self) -> None:
        is_free = not self.path.exists() or (self.path.is_dir() and not any(self.path.iterdir()))
        require(is_free, f"{self.path} already exists, and a run is never overwritten. Choose another --out.")

    def claim(self, config: str) -> None:
        self.check_free()
        self.path.mkdir(parents=True, exist_ok=True)
        # Exclusive, so that of two runs started together only one gets the folder.
        with self.config.open("x", encoding="utf-8") as file:
            file.write(config)

    def trained_model(self) -> Path:
        require(self.model.is_dir(), f"{self.path} has no model/ folder: that run did not finish training.")
        return self.model

    def evaluation(self) -> dict[str, Any]:
        path = self.path / "eval.json"
        require(path.is_file(), f"{self.path} is not a finished run: it has no eval.json.")
        return _json(path.read_bytes(), path)

    def progress(self) -> list[dict[str, Any]]:
        lines = (
            self.progress_file.read_text(encoding="utf-8").splitlines() if self.progress_file.exists() else []
        )
        return [_json(line, self.progress_file) for line in lines]

    def write_evaluation(self, title: str, result: dict[str, Any], progress: list[dict[str, Any]]) -> None:
        (self.path / "eval.json").write_text(json.dumps(result, indent=1), encoding="utf-8")
        (self.path / "report.html").write_text(report(title, result, progress), encoding="utf-8")


def _json(text: str | bytes, path: Path) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from error
