"""`TextGen-Exact-v0` and its optimum. The algorithms that aim at it are tested in tests/checking."""

import itertools
import math

import gymnasium as gym
import numpy as np
import pytest
import tiny
import torch

from textenv import InputError
from textenv.agents import A2C, NLPO
from textenv.tasks import exact
from textenv.wrappers.vector import KLPenalty

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::textenv.TrainingWarning")]
BETA = 0.3
A, B, C = 1, 2, 3


@pytest.fixture(scope="module")
def best():
    return exact.optimum(exact.make_model(), BETA)


@pytest.fixture(scope="module")
def start():
    return exact.distribution(exact.make_model())


def score(episode):
    return (
        sum(
            second == first % 3 + 1
            for first, second in itertools.pairwise(episode.prompt + episode.completion)
        )
        / 3
    )


def normalised(weights):
    totals = {
        prompt: sum(w for episode, w in weights.items() if episode.prompt == prompt)
        for prompt in [(A,), (B,)]
    }
    return {episode: weight / totals[episode.prompt] for episode, weight in weights.items()}


def test_the_reward_depends_on_the_order_of_the_tokens():
    env = gym.make("TextGen-Exact-v0")
    rewards = [
        tiny.play(env, tokens, options={"prompt": "a"})[1] for tokens in ([B, C, A], [A, B, C], [C, B, A])
    ]
    assert rewards == pytest.approx([1, 2 / 3, 0])


def test_the_optimum_is_the_tilted_reference_and_distance_is_the_gap_in_the_objective(best, start):
    assert len(start) == 2 * 40
    assert sum(start.values()) == pytest.approx(2)
    for episode, chance in start.items():
        assert chance == pytest.approx(
            tiny.plain_log_probs(exact.make_model(), episode).sum().exp().item(), rel=1e-4
        )
    assert best == pytest.approx(
        normalised({e: chance * math.exp(score(e) / BETA) for e, chance in start.items()})
    )

    def objective(policy):
        return (
            sum(chance * (score(e) - BETA * math.log(chance / start[e])) for e, chance in policy.items()) / 2
        )

    gap = (objective(best) - objective(start)) / BETA
    assert exact.distance(exact.make_model(), best) == pytest.approx(gap, rel=1e-4)
    assert gap > 0.3
    with pytest.raises(InputError, match="too many to list"):
        exact.optimum(exact.make_model(), BETA, gym.make("TextGen-Exact-v0", max_new_tokens=12))


def test_nlpo_reaches_the_optimum_among_the_texts_that_its_mask_allows(best):
    mask = {"top_p": 0.5, "min_tokens_to_keep": 2, "target_update_interval": 10**6}
    options = {"learning_rate": 2e-3, "schedule": {"decay": "linear"}, "n_envs": 128, "batch_size": 64}
    agent = NLPO(
        exact.make_model(), "TextGen-Exact-v0", kl_coef=BETA, seed=0, device="cpu", **mask, **options
    )
    agent.learn(10_000)
    allowed = exact.distribution(agent)
    assert 0 < sum(chance > 0 for chance in allowed.values()) < 60
    target = normalised({e: chance * (allowed[e] > 0) for e, chance in best.items()})
    assert exact.distance(agent, target) < 0.02
    assert exact.distance(agent, best) > 0.1


def test_kl_in_the_reward_follows_the_gradient_of_the_reverse_kl():
    # https://github.com/huggingface/trl/issues/4967
    def model(chances):
        return tiny.fixed_model(torch.tensor([*[-1e4] * 7, *np.log(chances), *[-1e4] * 7]).float())

    prompts = list("abcde")
    envs = KLPenalty(
        tiny.envs(5, prompts=prompts, scorer=None, max_new_tokens=1), model([0.5, 0.5]), coef=1.0
    )
    agent = tiny.agent(envs, model([0.8, 0.2]), A2C, vf_coef=0, max_grad_norm=1e9)
    # Four episodes to one is the policy's own expectation.
    scripts = {(tiny.A + row,): [tiny.B if row == 0 else tiny.A] for row in range(5)}
    rollout, seen = tiny.scripted(agent, scripts).collect_rollout(), []
    agent.optimizer.step = lambda: seen.append(agent.policy.lm.head.weight.grad[[tiny.A, tiny.B], 0].tolist())
    agent.train(rollout)
    assert np.mean([info["kl"] for info in rollout.infos]) == pytest.approx(0.19274, abs=1e-5)
    assert seen == [pytest.approx([0.22181, -0.22181], abs=1e-5)]
