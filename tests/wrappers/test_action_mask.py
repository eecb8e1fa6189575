import itertools

import gymnasium as gym
import numpy as np
import pytest
import tiny
import torch
from sb3_contrib import MaskablePPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv
from tiny import EOS, A, B, C

from textenv import InputError, wrappers
from textenv.agents import A2C, GRPO, NLPO, PPO, Quark
from textenv.agents.sb3_contrib import LMMaskablePolicy

RULES = {"banned_words": ["B", "c c"], "allowed_tokens": ["a", "b", C], "min_new_tokens": 2}


def obeys(ids):
    return set(ids) <= {A, C, EOS} and EOS not in ids[:2] and (C, C) not in itertools.pairwise(ids)


def masked_env(**options):
    return wrappers.ActionMask(tiny.env(**options), **RULES)


def masked_envs(**options):
    return wrappers.vector.ActionMask(tiny.envs(**options), **RULES)


def test_the_mask_follows_the_completion_and_a_barred_token_is_refused():
    env = masked_env()
    env.reset()
    found = []
    for token in (A, C, A):
        found.append(np.flatnonzero(env.action_masks()).tolist())
        env.step(token)
    assert found == [[A, C], [A, C], [EOS, A]]
    with pytest.raises(InputError, match=f"bars the token {B}"):
        env.step(B)


def test_masks_stack():
    env = wrappers.ActionMask(masked_env(), banned_words=["a"])
    env.reset()
    assert np.flatnonzero(env.action_masks()).tolist() == [C]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "make"),
    [
        *((algorithm, masked_envs) for algorithm in (PPO, A2C, GRPO, NLPO, Quark)),
        (PPO, masked_env),
        (PPO, lambda: masked_envs(autoreset_mode="SameStep")),
        (PPO, lambda: gym.vector.SyncVectorEnv([masked_env] * 4)),
        (PPO, lambda: DummyVecEnv([masked_env] * 4)),
    ],
)
def test_our_agents_obey_in_rollouts_generate_and_predict(algorithm, make, tmp_path):
    agent = tiny.agent(make(), algorithm=algorithm, n_episodes=32)
    rollout = agent.collect_rollout()
    assert all(obeys(episode.completion) for episode in rollout.episodes)
    if algorithm is not Quark:
        assert (agent.evaluate(rollout).ratio - 1).abs().max() < 1e-4
    agent.train(rollout)
    agent.save(tmp_path / "agent")
    loaded = algorithm.load(tmp_path / "agent")
    assert all(obeys(tiny.tokenizer().encode(text)) for text in loaded.generate(tiny.PROMPTS))
    assert min(evaluate_policy(loaded, Monitor(masked_env()), 5, False, return_episode_rewards=True)[1]) >= 3


def test_predict_takes_a_mask_of_the_callers():
    assert tiny.agent().predict(tiny.env().reset()[0], action_masks=np.arange(16) == 11)[0] == 11


def test_maskable_ppo_obeys_on_the_batched_env():
    seen = []
    envs = masked_envs(
        scorer=lambda completion_ids: seen.extend(completion_ids) or tiny.count_a(completion_ids)
    )
    source = {"model": tiny.model(), "tokenizer": tiny.tokenizer()}
    MaskablePPO(
        LMMaskablePolicy, wrappers.SB3VecEnv(envs), n_steps=8, n_epochs=1, policy_kwargs=source
    ).learn(128)
    assert len(seen) >= 32 and all(map(obeys, seen))


SIZE = 50_257


class ShrinkingMask(gym.vector.VectorWrapper):
    """Another mask at every step, and once only a single token."""

    calls = 0

    def action_masks(self):
        self.calls += 1
        allowed = np.random.default_rng(self.calls).random((self.num_envs, SIZE)) < 1 / self.calls
        allowed[:, EOS] = False
        return np.tile(np.arange(SIZE) == A, (self.num_envs, 1)) if self.calls == 50 else allowed


def large():
    tokenizer = tiny.tokenizer(tiny.words(SIZE))
    envs = ShrinkingMask(tiny.envs(1, tokenizer=tokenizer, max_new_tokens=100, scorer=tiny.id_sum))
    return envs, {"model": tiny.model(vocab_size=SIZE, n_embd=8), "tokenizer": tokenizer}


@pytest.mark.slow
def test_a_large_action_space_is_masked_a_hundred_times_and_the_update_uses_those_masks():
    # Rounding can fail a masked distribution's sum-to-one check:
    # https://github.com/Stable-Baselines-Team/stable-baselines3-contrib/issues/247
    envs, source = large()
    agent = tiny.agent(envs, source["model"], ent_coef=0.1)
    rollout = agent.collect_rollout()
    now = agent.evaluate(rollout)
    assert envs.calls == 100
    assert (rollout.episodes[0].completion[49], now.log_probs[0, 49], now.entropy[0, 49]) == (A, 0, 0)
    assert (now.ratio - 1).abs().max() < 1e-4 and now.entropy.isfinite().all()
    assert tiny.gradient(agent, rollout).isfinite().all()


@pytest.mark.slow
def test_maskable_ppo_takes_a_large_action_space():
    # Rounding can fail a masked distribution's sum-to-one check:
    # https://github.com/Stable-Baselines-Team/stable-baselines3-contrib/issues/247
    envs, source = large()
    settings = {"n_steps": 100, "batch_size": 100, "n_epochs": 1, "ent_coef": 0.1, "device": "cpu"}
    agent = MaskablePPO(LMMaskablePolicy, wrappers.SB3VecEnv(envs), policy_kwargs=source, **settings).learn(
        100
    )
    assert agent.rollout_buffer.actions.flatten()[49] == A
    assert agent.logger.name_to_value["train/approx_kl"] < 1e-6
    assert torch.cat([weight.grad.flatten() for weight in agent.policy.parameters()]).isfinite().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"banned_words": "a"}, "lists"),
        ({"banned_words": [" "]}, "empty word"),
        ({"allowed_tokens": ["a b"]}, "'a b' is not one of"),
        ({"allowed_tokens": ["z"]}, "'z' is not one of"),
        ({"allowed_tokens": []}, "only the stop tokens"),
        ({"min_new_tokens": 5}, "max_new_tokens=4"),
    ],
)
def test_impossible_masks_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        wrappers.ActionMask(tiny.env(), **options)


def test_the_wrong_kind_names_the_right_one():
    with pytest.raises(InputError, match=r"use textenv\.wrappers\.vector\.ActionMask"):
        wrappers.ActionMask(tiny.envs())
    with pytest.raises(InputError, match=r"use textenv\.wrappers\.ActionMask"):
        wrappers.vector.ActionMask(tiny.env())
