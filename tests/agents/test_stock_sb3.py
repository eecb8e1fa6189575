"""Other people's algorithms, unmodified, on our env."""

import pytest
import sb3_contrib
import stable_baselines3 as sb3
import tiny
import torch
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecMonitor

from textenv import InputError, wrappers
from textenv.agents.sb3 import LMActorCriticPolicy, LMDQNPolicy
from textenv.agents.sb3_contrib import LMMaskablePolicy
from textenv.core.transcript import Transcript

pytestmark = pytest.mark.slow

PPO_SETTINGS = {"n_steps": 8, "batch_size": 64, "n_epochs": 2, "learning_rate": 3e-3}
STOCK = {
    sb3.PPO: (LMActorCriticPolicy, PPO_SETTINGS),
    sb3.A2C: (LMActorCriticPolicy, {"n_steps": 4, "learning_rate": 3e-3, "normalize_advantage": True}),
    sb3.DQN: (
        LMDQNPolicy,
        {
            "learning_rate": 3e-3,
            "train_freq": 1,
            "target_update_interval": 160,
            "buffer_size": 4000,
            "exploration_fraction": 0.8,
        },
    ),
    sb3_contrib.MaskablePPO: (LMMaskablePolicy, PPO_SETTINGS),
    sb3_contrib.TRPO: (
        LMActorCriticPolicy,
        {"n_steps": 16, "batch_size": 256, "target_kl": 0.1, "cg_max_steps": 5, "n_critic_updates": 3},
    ),
}


def environment(algorithm, with_kl=True):
    envs = tiny.envs(16)
    if algorithm is sb3_contrib.MaskablePPO:
        envs = wrappers.vector.ActionMask(envs, banned_words=["b"])
    if with_kl and algorithm is not sb3.DQN:
        envs = wrappers.vector.KLPenalty(envs, coef=0.01)
    return VecMonitor(wrappers.SB3VecEnv(envs))


def stock(algorithm, model, **source):
    (policy, settings), envs = STOCK[algorithm], environment(algorithm)
    source = {"model": model, "tokenizer": tiny.tokenizer()} | source
    agent = algorithm(policy, envs, gamma=1.0, seed=0, device="cpu", policy_kwargs=source, **settings)
    if algorithm is not sb3.DQN:
        agent.policy.bind(envs)
    return agent


def inner_model(agent):
    return getattr(agent.policy, "q_net", agent.policy).features_extractor.lm.model


def mean_score(agent):
    envs = environment(None, with_kl=False)
    envs.seed(0)
    return evaluate_policy(agent, envs, 64, deterministic=isinstance(agent, sb3.DQN))[0]


def same_weights(first, second):
    return all(
        torch.equal(*pair)
        for pair in zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    )


@pytest.mark.parametrize("algorithm", STOCK)
def test_it_keeps_the_pretrained_weights_then_learns_and_its_own_save_and_load_work(algorithm, tmp_path):
    pretrained = tiny.model("llama", attention_dropout=0.5)
    agent = stock(algorithm, pretrained)
    assert same_weights(inner_model(agent), pretrained)
    before = mean_score(agent)
    after = mean_score(agent.learn(2500))
    assert after > max(before + 0.3, 0.5)
    assert same_weights(pretrained, tiny.model("llama"))

    agent.save(tmp_path / "agent")
    agent.policy.save(tmp_path / "policy")
    envs = environment(algorithm)
    loaded = algorithm.load(tmp_path / "agent", envs, device="cpu")
    assert same_weights(loaded.policy, agent.policy)
    assert same_weights(type(agent.policy).load(tmp_path / "policy", "cpu"), agent.policy)
    if algorithm is not sb3.DQN:
        loaded.policy.bind(envs)
        assert same_weights(envs.venv.envs._bound[1].model, pretrained)
    assert mean_score(loaded.learn(128)) > before + 0.2


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_the_policys_distribution_is_the_models_own_with_no_dropout(family):
    dropout = {"gpt2": {"resid_pdrop": 0.5}, "t5": {"dropout_rate": 0.5}}[family]
    agent, env = stock(sb3.PPO, tiny.model(family, **dropout), max_new_tokens=4), tiny.env(prompts=["b c"])
    agent.policy.set_training_mode(True)
    observation = agent.policy.obs_to_tensor(tiny.play(env, [tiny.A])[0])[0]
    expected = tiny.plain_log_probs(tiny.model(family), Transcript.of((tiny.B, tiny.C), (tiny.A, tiny.D)))[1:]
    torch.testing.assert_close(
        agent.policy.evaluate_actions(observation, torch.tensor([tiny.D]))[1], expected
    )


def test_trpo_moves_exactly_the_trainable_blocks_even_one_with_value_in_its_name():
    agent = stock(sb3_contrib.TRPO, tiny.model("gpt_neox"), trainable_blocks=1)
    agent.n_critic_updates = 1
    agent.policy.optimizer.step = lambda: None
    start = tiny.model("gpt_neox").state_dict()
    moved = {
        name
        for name, weight in inner_model(agent.learn(256)).state_dict().items()
        if not torch.equal(weight, start[name])
    }
    assert "gpt_neox.layers.1.attention.query_key_value.weight" in moved
    assert all(name.startswith("gpt_neox.layers.1.") for name in moved)


def test_a_policy_that_cannot_work_is_refused():
    with pytest.raises(InputError, match="policy_kwargs"):
        sb3.PPO(LMActorCriticPolicy, tiny.env())
    with pytest.raises(InputError, match="max_new_tokens"):
        stock(sb3.PPO, tiny.model("t5"))
    with pytest.raises(InputError, match="another vocabulary"):
        stock(sb3.DQN, tiny.model(vocab_size=20), tokenizer=tiny.tokenizer(tiny.words(20)))
