"""`weights`, `export_dtype` and checkpoints that name their base, from the command line."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file

from textenv.cli import main

pytestmark = pytest.mark.slow
JOB = """
model: start
prompts: [a, b c, d e, f]
total_timesteps: 32
env: {scorer: "rewards.py:total", max_new_tokens: 4}
agent: {n_envs: 8, n_epochs: 1, learning_rate: 0.01, sampling: {min_new_tokens: 4}, weights: nf4, lora: {rank: 2}}
eval: {perplexity_model: null, samples_per_prompt: 1, kl_samples: 0, split: all}
"""


def run(command):
    return main(command.split())


def weights_in(folder):
    return load_file(Path(folder, "model", "model.safetensors"))


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    tiny.saved(folder / "start", tiny.model().bfloat16())
    (folder / "job.yaml").write_text(JOB)
    (folder / "rewards.py").write_text("def total(completion_ids): return list(map(sum, completion_ids))")
    monkeypatch.chdir(folder)
    return folder


def test_a_qlora_run_names_its_base_and_resumes_exactly_after_a_move(project, monkeypatch, capsys):
    assert run("train job.yaml --out whole --total_timesteps 64") == run("train job.yaml --out half") == 0
    [saved] = Path("half/checkpoints").iterdir()
    assert "model/model.safetensors" not in zipfile.ZipFile(saved).namelist()
    monkeypatch.chdir(shutil.move(project, project.with_name("moved")))
    assert run("train half --resume --total_timesteps 64") == 0
    whole, resumed = weights_in("whole"), weights_in("half")
    assert all(torch.equal(resumed[name], whole[name]) for name in whole)
    assert run("generate half a") == run("eval half") == 0

    shutil.move("start", "original")
    tiny.saved("start", tiny.model(seed=1))
    capsys.readouterr()
    assert run("train half --resume --total_timesteps 96") != 0
    assert "have changed since it was saved" in capsys.readouterr().err
    assert run("train half --resume --total_timesteps 96 --model original") == 0


def test_a_lora_run_can_hold_its_base_and_export_in_its_dtype(project):
    assert run("train job.yaml --out run --checkpoints.base true --export_dtype base") == 0
    assert {each.dtype for each in weights_in("run").values()} == {torch.bfloat16}
    [saved] = Path("run/checkpoints").iterdir()
    assert "model/model.safetensors" in zipfile.ZipFile(saved).namelist()


@pytest.mark.parametrize(
    ("command", "row"), [("sft", {"completion": "a b"}), ("train-reward", {"chosen": "a", "rejected": "b"})]
)
def test_the_supervised_commands_take_weights_and_resume_exactly(project, command, row):
    Path("data.json").write_text(json.dumps([{"prompt": f"{text} ", **row} for text in tiny.PROMPTS]))
    flags = "--model start --data data.json --test_share 0 --weights bf16 --export_dtype base --learning_rate 0.01"
    assert run(f"{command} {flags} --out whole --n_epochs 2") == run(f"{command} {flags} --out half") == 0
    assert run(f"{command} half --resume --n_epochs 2") == 0
    whole, resumed = weights_in("whole"), weights_in("half")
    assert {each.dtype for each in resumed.values()} == {torch.bfloat16}
    assert all(torch.equal(resumed[name], whole[name]) for name in whole)
