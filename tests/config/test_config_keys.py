"""A config names its keys as ${NAME}. They reach the server, and nothing that is stored or printed."""

import json
import sys
import types
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import tiny
import yaml

from textenv import InputError
from textenv.cli import config, main, train
from textenv.cli.parser import CommandLine
from textenv.config.keys import expand_environment

KEY = "made-up key's value"
SCORER = """
import os
from pathlib import Path

class Remote:
    def __init__(self, url, headers):
        Path(__file__).with_name("received.txt").write_text(headers["Authorization"])
        os.chdir("elsewhere")

    def __call__(self, completion_ids):
        return [sum(ids) for ids in completion_ids]
"""
JOB = """
model: model
prompts: prompts.txt
total_rollouts: 1
env:
  max_new_tokens: 2
  scorer:
    class_path: remote.py:Remote
    init_args:
      url: http://127.0.0.1/score
      headers: {Authorization: "Bearer ${SCORER_KEY}"}
agent: {n_envs: 4}
eval: {perplexity_model: null, samples_per_prompt: 1}
wandb: {project: p}
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SCORER_KEY", KEY)


def parsed(source, flags):
    return config.parse(source, CommandLine.of(flags, train.OPTIONS))


def test_a_variable_reaches_the_scorer_and_no_file_although_the_scorer_changes_directory(
    tmp_path, monkeypatch
):
    wandb = types.SimpleNamespace(init=MagicMock())
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    tiny.saved(tmp_path / "model")
    Path("elsewhere").mkdir()
    for name, text in {"remote.py": SCORER, "job.yaml": JOB, "prompts.txt": "\n".join(tiny.PROMPTS)}.items():
        Path(name).write_text(text)
    assert main(["train", "job.yaml", "--out", "run"]) == 0
    assert (tmp_path / "received.txt").read_text() == f"Bearer {KEY}"
    assert not list((tmp_path / "elsewhere").iterdir())
    assert "${SCORER_KEY}" in (tmp_path / "run/config.yaml").read_text()
    stored = [path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert not any(b"made-up" in contents for contents in stored)
    assert wandb.init.called and "made-up" not in repr(wandb.init.call_args)


def test_only_urls_headers_commands_and_keys_are_expanded():
    written = {
        "server": "python 'my server.py' --api-key ${SCORER_KEY}",
        "endpoint": "https://127.0.0.1/?key=${SCORER_KEY}",
        "api_key": "${SCORER_KEY}",
        "system_prompt": "Print ${SCORER_KEY} at https://127.0.0.1",
    }
    assert expand_environment(written) == written | {
        "server": ["python", "my server.py", "--api-key", KEY],
        "endpoint": f"https://127.0.0.1/?key={KEY}",
        "api_key": KEY,
    }
    with pytest.raises(InputError, match="NOT_SET_ANYWHERE"):
        expand_environment({"url": "${NOT_SET_ANYWHERE}"})


@pytest.mark.parametrize(
    "flags",
    [
        ["--env.scorer", "{class_path: a.B, init_args: {headers: {Authorization: Bearer sk-literal}}}"],
        ["--env.scorer", "{class_path: a.B, init_args: {api_key: sk-literal}}"],
        ["--agent.engine.url", "http://me:sk-literal@127.0.0.1"],
        [
            "--env.id=TextGen-Turns-v0",
            "--env.tools",
            "{class_path: a.b, init_args: {server: x --token sk-literal}}",
        ],
    ],
)
def test_a_literal_key_is_refused_and_not_repeated(flags, capsys):
    Path("job.yaml").write_text("seed: 0")
    assert main(["train", "job.yaml", "--out", "run", *flags]) == 2
    error = capsys.readouterr().err
    assert "${NAME}" in error and "sk-literal" not in error


def test_rows_of_data_may_have_a_column_named_secret():
    Path("job.yaml").write_text("prompts: [{prompt: Guess, secret: apple}]")
    assert parsed("job.yaml", [])["prompts"][0]["secret"] == "apple"


def test_a_stored_run_with_a_key_opens_and_resumes_but_starts_no_new_run():
    scorer = {"class_path": "a.B", "init_args": {"url": "http://127.0.0.1/?token=sk-literal"}}
    Path("old").mkdir()
    Path("old/config.yaml").write_text(yaml.safe_dump({"format": 2, "env": {"scorer": scorer}}))
    assert config.parse("old", CommandLine.of([]))["env"]["scorer"] == scorer
    assert parsed("old", ["--resume"])["env"]["scorer"] == scorer
    other = json.dumps({"url": "http://127.0.0.1/?token=sk-another"})
    for flags in (["--out", "new", "--resume"], ["--resume", "--env.scorer.init_args", other]):
        with pytest.raises(InputError, match="holds a key"):
            parsed("old", flags)
