"""An algorithm with a replay buffer, a second network and its own optimiser resumes exactly."""

import collections
import runpy
import tempfile
from pathlib import Path

import pytest
import tiny
import torch

from textenv import InputError

pytestmark = pytest.mark.filterwarnings("ignore::textenv.TrainingWarning")
SoftQ = runpy.run_path(str(Path(__file__).parents[2] / "examples/off_policy.py"))["SoftQ"]


def soft_q(cls=SoftQ, **options):
    return cls(
        tiny.model(), tiny.envs(4), seed=0, device="cpu", learning_rate=1e-3, buffer_size=10, **options
    )


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    unbroken = soft_q().learn(total_rollouts=4)
    first = soft_q().learn(total_rollouts=2)
    first.save(tmp_path / "half")
    loaded = SoftQ.load(tmp_path / "half", tiny.envs(4), device="cpu")
    first.learn(total_rollouts=1, reset_num_timesteps=False).restore(tmp_path / "half")
    assert unbroken.value_net.weight.any()
    for resumed in (loaded, first):
        resumed.learn(total_rollouts=2, reset_num_timesteps=False)
        assert [each["rewards"] for each in resumed.buffer] == [each["rewards"] for each in unbroken.buffer]
        for name in ("policy", "value_net"):
            states = [getattr(agent, name).state_dict() for agent in (resumed, unbroken)]
            torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("buffer", [collections.deque([1]), [collections.Counter("a")], [{1: "a"}]])
def test_state_that_would_come_back_changed_is_refused(buffer, tmp_path):
    agent = soft_q()
    agent.buffer = buffer
    with pytest.raises(InputError, match="'buffer' holds"):
        agent.save(tmp_path / "agent")
    assert not list(tmp_path.iterdir())


def test_a_lone_parameter_stays_the_one_that_its_optimiser_holds(tmp_path):
    agent = soft_q()
    agent.checkpointed, agent.log_alpha = ("log_alpha",), torch.nn.Parameter(torch.ones(()))
    held = agent.log_alpha
    agent.save(tmp_path / "agent")
    held.data += 1
    agent.restore(tmp_path / "agent")
    assert agent.log_alpha is held
    assert held.item() == 1


def test_a_checkpoint_that_lacks_some_of_the_state_is_refused(tmp_path):
    agent = soft_q()
    agent.checkpointed = ("buffer",)
    agent.save(tmp_path / "agent")
    with pytest.raises(InputError, match="without 'value_net'"):
        SoftQ.load(tmp_path / "agent", device="cpu")


@pytest.mark.parametrize("verbose", [0, 1])
def test_training_leaves_no_log_folder_behind(verbose, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    soft_q(verbose=verbose).learn(total_rollouts=1)
    assert not list(tmp_path.glob("SB3-*"))
    assert ("value_loss" in capsys.readouterr().out) == bool(verbose)
