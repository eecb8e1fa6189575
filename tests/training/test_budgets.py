"""Budgets in tokens, rollouts and passes over the prompts."""

import collections
import json
from pathlib import Path

import jobs
import pytest
import tiny
import torch
import yaml

from textenv import InputError
from textenv.agents import GRPO, PPO, Quark
from textenv.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::textenv.TrainingWarning")
DECAY = {"learning_rate": 1e-2, "schedule": {"decay": "linear"}}


def test_a_schedule_follows_the_rollouts(logged):
    agent = tiny.agent(**DECAY)
    rows = logged(agent)
    agent.learn(total_rollouts=4, progress_bar=True)
    assert [row["train/learning_rate"] for row in rows] == pytest.approx([0.01, 0.0075, 0.005, 0.0025])


def test_quarks_schedule_follows_the_rollouts_within_each(logged):
    agent = tiny.agent(None, None, Quark, gradient_steps=2, **DECAY)
    rows = logged(agent)
    agent.learn(total_rollouts=2)
    assert [row["train/learning_rate"] for row in rows] == pytest.approx([0.0075, 0.0025], rel=0.02)


@pytest.mark.parametrize(("algorithm", "options", "size"), [(PPO, {}, 1), (GRPO, {"group_size": 2}, 2)])
def test_an_epoch_deals_every_prompt_to_one_group(algorithm, options, size, logged):
    dealt = collections.Counter()

    def counting(prompts):
        dealt.update(prompts)
        return [0.0] * len(prompts)

    agent = tiny.agent(tiny.envs(4, scorer=counting), None, algorithm, **DECAY, **options)
    rows = logged(agent)
    agent.learn(total_epochs=2)
    assert dealt == dict.fromkeys(tiny.PROMPTS, 2 * size)
    assert rows[-1]["train/learning_rate"] == pytest.approx(1e-2 / (3 * size))


@pytest.mark.parametrize(
    ("budget", "message"),
    [
        ({}, "Say how long"),
        ({"total_timesteps": 5, "total_epochs": 1}, "total_timesteps and total_epochs"),
        ({"total_rollouts": 0}, "at least 1"),
        ({"total_epochs": float("nan")}, "above 0"),
    ],
)
def test_a_run_needs_one_budget(budget, message):
    with pytest.raises(InputError, match=message):
        tiny.agent().learn(**budget)


def test_a_run_that_is_stopped_ends_where_an_unbroken_one_does():
    unbroken = tiny.agent(**DECAY).learn(total_epochs=3.9)
    stopped = tiny.agent(**DECAY).learn(total_epochs=3.9, callback=lambda *_: False)
    stopped.learn(total_epochs=3.9 - stopped.spent("total_epochs"), reset_num_timesteps=False)
    assert stopped.n_rollouts == unbroken.n_rollouts == 3
    torch.testing.assert_close(tiny.weights(stopped), tiny.weights(unbroken))


@pytest.mark.slow
def test_a_flags_budget_replaces_the_files_and_a_resume_may_change_its_unit(tmp_path, monkeypatch, capsys):
    def rollouts():
        rows = map(json.loads, Path("run/progress.jsonl").read_text().splitlines())
        return sum("rollout/score" in row for row in rows)

    monkeypatch.chdir(tmp_path)
    job = jobs.write(".")
    assert main(["train", job, "--out", "run", "--total_rollouts", "2"]) == 0
    assert rollouts() == 2
    assert yaml.safe_load(Path("run/config.yaml").read_text())["total_timesteps"] is None
    # 18 training prompts, and 8 in a rollout.
    assert main(["train", "run", "--resume", "--total_epochs", "1"]) == 0
    assert rollouts() == 3
    assert main(["train", jobs.write(".", total_rollouts=2), "--out", "other"]) == 2
    assert "total_timesteps and total_rollouts" in capsys.readouterr().err
    assert not Path("other").exists()
