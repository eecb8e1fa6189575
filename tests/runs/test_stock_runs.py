"""SB3's own algorithms as agents, and as runs."""

import json

import games
import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import tiny
import torch
from run_project import replace

from textenv import InputError
from textenv.agents.stock import stock_agent
from textenv.scorers import SKIPPED
from textenv.wrappers.vector import ActionMask, KLPenalty

pytestmark = pytest.mark.filterwarnings("ignore::textenv.TrainingWarning", "ignore:You have specified a mini")


def stock(name="PPO", envs=None, model=None, **options):
    return tiny.agent(envs, model, stock_agent(name), **options)


def played(agent):
    rollouts = []
    agent.learn(total_rollouts=2, callback=lambda seen, _: rollouts.append(seen["rollout"]) or True)
    return rollouts[-1]


@pytest.fixture
def buffers(monkeypatch):
    """What SB3's `train` is given each time. It then runs as it is."""
    seen, train = [], sb3.PPO.train

    def spy(self):
        assert type(self) is sb3.PPO
        seen.append({name: np.copy(getattr(self.rollout_buffer, name)) for name in ("rewards", "advantages")})
        train(self)

    monkeypatch.setattr(sb3.PPO, "train", spy)
    return seen


@pytest.mark.parametrize("name", ["PPO", "A2C", "TRPO", "MaskablePPO"])
def test_each_learns_within_the_action_mask(name):
    envs = ActionMask(tiny.envs(16), allowed_tokens=["a", "b", "c"])
    options = {"target_kl": 0.1, "cg_max_steps": 3, "n_critic_updates": 1} if name == "TRPO" else {}
    options["activation_checkpointing"] = name == "A2C"
    agent = stock(name, envs, learning_rate=1e-2, kl_coef=0, **options)
    before = agent.collect_rollout().task_returns.mean()
    assert agent.learn(total_rollouts=6).collect_rollout().task_returns.mean() > before + 0.25


@pytest.mark.parametrize("n_steps", [2, 16])
@pytest.mark.parametrize("has_turns", [False, True])
def test_the_logged_episodes_have_the_policys_own_log_probs(has_turns, n_steps):
    envs, model = (games.envs(4), games.model()) if has_turns else (ActionMask(tiny.envs(4), ["b"]), None)
    options = {"n_steps": n_steps, "batch_size": 8, "sampling": {"temperature": 0.7}}
    agent = stock("PPO", envs, model, learning_rate=0, **options)
    episodes = played(agent).episodes
    assert len(episodes) == 4
    for episode, expected in zip(episodes, agent.policy.log_probs(episodes), strict=True):
        assert episode.log_probs == pytest.approx(expected, abs=1e-4)
        assert sum(episode.rewards) == pytest.approx(episode.info["score"])


@pytest.mark.parametrize("is_nested", [False, True])
def test_sb3_is_paid_the_score_less_the_kl_penalty(is_nested, buffers):
    envs = KLPenalty(ActionMask(tiny.envs(16), min_new_tokens=4), coef=0.5)
    agent = stock(envs=gym.vector.VectorWrapper(envs) if is_nested else envs, learning_rate=1e-2)
    infos = played(agent).infos
    assert max(abs(info["kl"]) for info in infos) > 0.1
    expected = [info["score"] - 0.5 * info["kl"] for info in infos]
    assert buffers[-1]["rewards"].sum(0) == pytest.approx(expected, abs=1e-5)
    assert (agent.num_timesteps, agent.policy.updates) == (2 * 16 * 4, 2 * 2)


def test_a_skipped_episode_has_no_advantage(buffers):
    def scorer(completion_ids):
        return [SKIPPED if ids[0] % 2 else 1.0 for ids in completion_ids]

    episodes = played(stock(envs=ActionMask(tiny.envs(16, scorer=scorer), min_new_tokens=4))).episodes
    assert 0 < sum(episode.skipped for episode in episodes) < 16
    assert buffers[-1]["advantages"].any(0).tolist() == [not episode.skipped for episode in episodes]


def test_it_leaves_the_global_random_streams_alone():
    agent = stock(batch_size=16)
    before = torch.get_rng_state(), np.random.get_state()[2]
    agent.learn(1)
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == np.random.get_state()[2]


class OwnMask(gym.vector.VectorWrapper):
    def action_masks(self):
        return np.ones((self.num_envs, len(tiny.WORDS)), dtype=bool)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("SAC", {}, "continuous"),
        ("DQN", {}, "values"),
        ("PP0", {}, "Did you mean"),
        ("MaskablePPO", {}, "action masks"),
        ("PPO", {"envs": OwnMask(tiny.envs())}, "MaskablePPO"),
        ("PPO", {"sampling": {"top_p": 0.9}}, "temperature"),
        ("PPO", {"micro_batch_size": 2}, "no option"),
        ("PPO", {"gamma": 2}, "at most 1"),
        ("TRPO", {"activation_checkpointing": True}, "twice"),
        ("A2C", {"n_epochs": 2}, "no option"),
        ("PPO", {"batch_size": 1}, "batch_size"),
    ],
)
def test_what_cannot_work_is_refused(name, options, message):
    with pytest.raises(InputError, match=message):
        stock(name, **options).learn(1)


def test_a_resumed_run_equals_an_unbroken_one_and_opens_like_any_other(cli, tmp_path):
    replace("job.yaml", "  sampling: {min_new_tokens: 4}\n", "  batch_size: 16\n")
    start = "train job.yaml --algo sb3:PPO --total_rollouts"
    assert "outside textenv, or a command:\n  sb3" not in cli(f"{start} 3 --out whole")
    cli(f"{start} 1 --out broken")
    cli("train broken --resume --total_rollouts 3")
    whole, broken, other = (tmp_path / "moved" / name for name in ("whole", "broken", "start"))
    weights = [
        (each / "model.safetensors").read_bytes() for each in (whole / "model", broken / "model", other)
    ]
    assert weights[0] == weights[1] != weights[2]
    assert json.loads((whole / "eval.json").read_text())["state"]["tokens"] == 3 * 8 * 4
    assert "sb3:PPO" in (whole / "report.html").read_text()
    cli("eval whole/checkpoints/" + max(path.name for path in (whole / "checkpoints").glob("step*")))
    assert "algo" in cli("compare whole runs/train")
