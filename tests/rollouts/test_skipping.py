"""A scorer may leave an episode out. That is never a reward of 0."""

import numpy as np
import pytest
import tiny
import torch
from tiny import EOS

from textenv import TrainingWarning, wrappers
from textenv.agents import GRPO, PPO, RLOO, Quark
from textenv.scorers import SKIPPED


def middle_fails(completions):
    return [1, SKIPPED, 3]


@pytest.mark.parametrize(
    ("algorithm", "options", "expected"),
    [(GRPO, {"scale_rewards": False}, 1), (GRPO, {}, 0.5**0.5), (RLOO, {}, 2)],
)
def test_a_skipped_episode_is_no_part_of_its_groups_baseline(algorithm, options, expected, logged):
    # A failure counted as 0 would be trained on: https://github.com/huggingface/trl/pull/5902
    agent = tiny.agent(tiny.envs(3, scorer=middle_fails), None, algorithm, group_size=3, kl_coef=0, **options)
    rollout = agent.collect_rollout()
    assert agent.advantages(rollout)[:, 0].tolist() == pytest.approx([-expected, 0, expected])
    assert rollout.mask.any(1).tolist() == [True, False, True]
    rows = logged(agent)
    agent.learn(1)
    assert (rows[0]["rollout/skipped"], rows[0]["rollout/score"]) == (1, 2)


def test_ppo_and_quark_learn_from_the_other_episodes_alone():
    envs = wrappers.vector.NormalizeScore(wrappers.vector.Score(tiny.envs(3), middle_fails))
    rollout = tiny.agent(envs).collect_rollout()
    assert envs.count == 2
    torch.testing.assert_close(
        tiny.gradient(tiny.agent(), rollout), tiny.gradient(tiny.agent(), rollout[[0, 2]])
    )
    quark = tiny.agent(tiny.envs(3, scorer=middle_fails), None, Quark, n_quantiles=2, gradient_steps=1)
    assert quark.learn(1).pool.rewards == [1, 3]


@pytest.mark.parametrize("algorithm", [PPO, GRPO, Quark])
def test_a_rollout_with_no_score_warns_and_changes_no_weight(algorithm):
    agent = tiny.agent(tiny.envs(scorer=lambda completions: [SKIPPED] * len(completions)), None, algorithm)
    before = tiny.weights(agent)
    with pytest.warns(TrainingWarning, match="Nothing scored"):
        assert torch.equal(tiny.weights(agent.learn(1)), before)


def test_other_algorithms_see_a_skipped_episode_as_truncated():
    for env in (
        tiny.env(scorer=lambda: [SKIPPED]),
        wrappers.Score(tiny.env(scorer=tiny.one), lambda: [SKIPPED]),
    ):
        assert tiny.play(env, [EOS])[1:4] == (0, False, True)
    for envs in (tiny.envs(3, scorer=middle_fails), wrappers.vector.Score(tiny.envs(3), middle_fails)):
        envs.reset()
        found = [part.tolist() for part in envs.step(np.full(3, EOS))[1:4]]
        assert found == [[1, 0, 3], [True, False, True], [False, True, False]]
