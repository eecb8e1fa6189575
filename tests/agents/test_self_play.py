import pytest
import tiny
import torch
from judges import most_a
from tiny import EOS, A, B, C

from textenv import InputError
from textenv.agents import PPO
from textenv.agents.self_play import SelfPlay


def playing(rows=4, **options):
    judge, writer = most_a()
    return SelfPlay(tiny.envs(rows, scorer=None, max_new_tokens=2), judge, **options), writer


def become(agent, token, updates):
    """Makes the policy one that always writes `token`, as if after so many optimiser steps."""
    with torch.no_grad():
        agent.policy.lm.head.weight[:, 0] = torch.eye(len(tiny.WORDS))[token] * 50
    agent.policy.updates = updates


def rivals_met(tokens, **options):
    """What the opponent wrote, while the policy wrote each of `tokens` for one optimiser step."""
    envs, _ = playing(**options)
    agent, met = tiny.agent(envs, tiny.fixed_model(torch.zeros(len(tiny.WORDS))), kl_coef=0), []
    envs.judge.compare = lambda texts, rivals, prompts: met.append(rivals[0][:1]) or [0.5] * len(texts)
    for updates, token in enumerate(tokens):
        become(agent, token, updates)
        agent.collect_rollout()
    return "".join(met)


def test_the_opponent_is_an_earlier_snapshot():
    tokens = range(A, A + 7)
    assert rivals_met(tokens, snapshot_every=1) == "aabcdef"
    assert rivals_met(tokens, snapshot_every=3) == "aaaaddd"
    assert rivals_met(tokens, snapshot_every=1, opponent="first") == "aaaaaaa"


def test_a_random_opponent_comes_from_the_newest_snapshots():
    met = rivals_met([*range(A, A + 9)] * 3, snapshot_every=1, opponent="random", pool_size=3)
    assert {(step - "abcdefghi".index(letter)) % 9 for step, letter in enumerate(met) if step} == {1, 2, 3}


@pytest.mark.parametrize("weight", [2, 0])
def test_the_reward_is_the_weighted_probability_of_winning(weight):
    envs, _ = playing(3, weight=weight)
    tiny.agent(envs, tiny.fixed_model(torch.eye(len(tiny.WORDS))[B] * 50))
    envs.reset(seed=0, options={"lockstep": True})
    envs.step([A, C, EOS])
    _, rewards, _, _, info = envs.step([EOS, C, EOS])
    assert rewards.tolist() == info["score"].tolist() == [weight, weight / 2, weight / 2]
    assert info["scores"]["self_play_win"].tolist() == [1, 0.5, 0.5]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*collapse", "ignore:No completion")
@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_self_play_alone_teaches_what_the_judge_likes(family):
    envs, _ = playing(32, snapshot_every=4)
    agent = tiny.agent(envs, tiny.model(family), learning_rate=5e-3, kl_coef=0)

    def count():
        return " ".join(agent.generate(tiny.PROMPTS * 10, seed=0)).split().count("a")

    before = count()
    agent.learn(600)
    assert count() > max(30, 3 * before)


@pytest.mark.slow
def test_a_resumed_run_meets_the_same_opponents(tmp_path):
    # State that is not saved changes the experiment: https://github.com/NVIDIA-NeMo/RL/issues/2955
    def fresh():
        return playing(8, snapshot_every=1, opponent="random")[0]

    unbroken = tiny.agent(fresh(), learning_rate=3e-2, trainable_blocks=1).learn(50)
    unbroken.save(tmp_path / "agent")
    resumed = PPO.load(tmp_path / "agent", fresh())
    for agent in (unbroken, resumed):
        agent.learn(50, reset_num_timesteps=False)
    assert torch.equal(tiny.weights(unbroken), tiny.weights(resumed))


def test_another_agent_does_not_inherit_the_snapshots():
    envs, _ = playing()
    tiny.agent(envs).learn(1)
    assert envs.state_dict()["snapshots"]
    tiny.agent(envs)
    assert not envs.state_dict()["snapshots"]


def test_misuse_says_what_to_do():
    judge, _ = most_a()
    with pytest.raises(InputError, match="make_vec"):
        SelfPlay(tiny.env(), judge)
    with pytest.raises(InputError, match="no judge"):
        SelfPlay(tiny.envs())
    for name, value in {"opponent": "best", "snapshot_every": 0, "pool_size": 0}.items():
        with pytest.raises(InputError, match=name):
            playing(**{name: value})
    envs, _ = playing(1)
    envs.reset()
    with pytest.raises(InputError, match="bind_policy"):
        envs.step([EOS])
