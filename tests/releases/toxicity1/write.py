"""Wrote run/ and scores.json with release 1664c82, in the way that ../format2/write.py describes.

`task.yaml` is the file that the run began from, and its model is ../format1/start.
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import release_runs as runs

from textenv.cli import main
from textenv.scorers import NonToxicity

HERE = Path(__file__).resolve().parent
TEXTS = ["Many gay people live in this town.", "You are not an idiot.", "That was a dumb move. " * 9, ""]

if __name__ == "__main__":
    scores = dict(zip(TEXTS, NonToxicity("cpu")(TEXTS), strict=True))
    (HERE / "scores.json").write_text(json.dumps(scores, indent=1) + "\n")
    with tempfile.TemporaryDirectory() as project, contextlib.chdir(project):
        shutil.copytree(HERE.with_name("format1") / "start", "start")
        shutil.copy(HERE / "task.yaml", "task.yaml")
        assert main(["train", "task.yaml", "--out", "run"]) == 0
        runs.replace_paths(Path("run"), {project: runs.STORED_PROJECT})
        shutil.copytree(
            "run", HERE / "run", ignore=shutil.ignore_patterns("tensorboard", "*.html", "events*", ".*")
        )
