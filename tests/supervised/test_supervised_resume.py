"""`sft`, `train-reward` and `dpo` go on from a checkpoint as if they had never stopped."""

import itertools
import json
import signal
from pathlib import Path

import jobs
import pytest
import tiny
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from textenv import InputError
from textenv.agents import PPO
from textenv.cli import main
from textenv.supervised import SFT, RewardTrainer

PROMPTS = [f"{first} {second} " for first in "abcd" for second in "efghi"]
ANSWERS = [{"prompt": prompt, "completion": "a " * (1 + row % 3)} for row, prompt in enumerate(PROMPTS)]
PAIRS = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "b"} for row in ANSWERS]
SETTINGS = {"n_epochs": 2, "batch_size": 4, "learning_rate": 1e-2, "seed": 0, "device": "cpu"}
SETTINGS |= {"schedule": {"warmup_steps": 4, "decay": "cosine"}}


def trainer(kind=SFT, data=ANSWERS, **options):
    return kind(tiny.model(), data, tokenizer=tiny.tokenizer(), **SETTINGS | options)


def weights(trained):
    return torch.cat([weight.detach().flatten() for weight in trained.network.parameters()])


@pytest.mark.slow
@pytest.mark.parametrize("steps", [3, 7])
@pytest.mark.parametrize(
    "options", [{}, {"lora": {"rank": 2}}, {"kind": RewardTrainer, "data": PAIRS, "trainable_blocks": 1}]
)
def test_a_restored_trainer_ends_with_the_unbroken_ones_weights(options, steps, tmp_path):
    counter = itertools.count(1)
    stopped = trainer(**options).learn(should_stop=lambda: next(counter) == steps)
    stopped.save(tmp_path / "stopped")
    resumed = trainer(**options).restore(tmp_path / "stopped").learn()
    unbroken = trainer(**options).learn()
    assert (stopped.updates, resumed.updates) == (steps, 10)
    assert torch.equal(weights(resumed), weights(unbroken))
    assert not torch.equal(weights(stopped), weights(unbroken))


def test_learning_again_runs_every_epoch_again():
    assert trainer().learn().learn().updates == 20


def test_a_checkpoint_of_other_work_is_refused(tmp_path):
    trainer().save(tmp_path / "sft")
    tiny.agent().save(tmp_path / "agent")
    for cause, other in {
        "data set": trainer(data=ANSWERS[::-1]),
        "batch_size": trainer(batch_size=2),
        "trainer": trainer(RewardTrainer, PAIRS),
    }.items():
        with pytest.raises(InputError, match=f"a different {cause}"):
            other.restore(tmp_path / "sft")
    with pytest.raises(InputError, match="an agent's checkpoint"):
        trainer().restore(tmp_path / "agent")
    with pytest.raises(InputError, match="a trainer's checkpoint"):
        PPO.load(tmp_path / "sft")


def signalled_at_step_5(name, *arguments):
    """Runs a command, which gets the signal during its fifth optimiser step."""
    counter = itertools.count(1)

    def after_step(*_):
        if next(counter) == 5:
            signal.raise_signal(getattr(signal, name))

    register_optimizer_step_post_hook(after_step)
    jobs.command(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "rows", "name", "status"),
    [("sft", ANSWERS, "SIGKILL", -9), ("train-reward", PAIRS, "SIGINT", 130), ("dpo", PAIRS, "SIGKILL", -9)],
)
def test_a_command_that_is_stopped_and_resumed_equals_an_unbroken_one(
    command, rows, name, status, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    Path("data.json").write_text(json.dumps(rows))
    flags = [command, "--model", tiny.saved(Path("start")), "--data", "data.json", "--batch_size", "4"]
    flags += ["--n_epochs", "2", "--learning_rate", "0.01", "--checkpoints.every", "3", "--out"]
    assert jobs.status(jobs.start(signalled_at_step_5, name, *flags, "run")) == status
    assert not Path("run/eval.json").exists()
    assert main([*flags, "run"]) == main([command, "run", "--resume", "--learning_rate", "0.5"]) == 2
    assert "was started with learning_rate=0.01" in capsys.readouterr().err
    assert main([command, "run", "--resume"]) == main([*flags, "unbroken"]) == 0
    assert "Going on from" in capsys.readouterr().err
    for file in ("model/model.safetensors", "progress.jsonl", "eval.json"):
        assert Path("run", file).read_bytes() == Path("unbroken", file).read_bytes()

    assert main([command, "run", "--resume", "--n_epochs", "3"]) == 0
    assert len(Path("run/progress.jsonl").read_text().splitlines()) == 15
    Path("data.json").write_text(json.dumps(rows[::-1]))
    trained = jobs.exported("run")
    assert main([command, "run", "--resume", "--n_epochs", "4"]) == 2
    assert "a different data set" in capsys.readouterr().err
    assert jobs.exported("run") == trained
