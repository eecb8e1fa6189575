"""Algorithms against the policy that they should reach, worked out by enumeration."""

import itertools
import math

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import tiny
import torch

from textenv import InputError
from textenv.agents import A2C, GRPO, NLPO, PPO, RLOO, Quark
from textenv.agents.sb3 import LMActorCriticPolicy
from textenv.tasks import exact
from textenv.wrappers import SB3VecEnv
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


def trained(algorithm, timesteps=20_000, **options):
    defaults = {
        "kl_coef": BETA,
        "learning_rate": 2e-3,
        "schedule": {"decay": "linear"},
        "n_envs": 128,
        "seed": 0,
    }
    defaults |= {} if algorithm is A2C else {"batch_size": 64}
    return algorithm(exact.make_model(), "TextGen-Exact-v0", device="cpu", **defaults | options).learn(
        timesteps
    )


def shown(name, distance):
    print(f"{name}: {distance:.4f}")
    return distance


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
    assert shown("before training", gap) > 0.3
    with pytest.raises(InputError, match="too many to list"):
        exact.optimum(exact.make_model(), BETA, gym.make("TextGen-Exact-v0", max_new_tokens=12))


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize(
    ("algorithm", "options"),
    [(PPO, {}), (A2C, {}), (RLOO, {}), (GRPO, {"scale_rewards": False, "loss_type": "dr_grpo"})],
)
def test_unbiased_algorithms_reach_the_optimum(algorithm, options, seed, best):
    assert shown(algorithm.__name__, exact.distance(trained(algorithm, seed=seed, **options), best)) < 0.02


def test_stock_sb3_ppo_reaches_the_optimum(best):
    envs = KLPenalty(gym.make_vec("TextGen-Exact-v0", 128), coef=BETA)
    source = {"model": exact.make_model(), "tokenizer": exact.make_tokenizer()}
    settings = {"n_steps": 6, "batch_size": 192, "n_epochs": 1, "gamma": 1.0, "seed": 0, "device": "cpu"}
    agent = sb3.PPO(
        LMActorCriticPolicy, SB3VecEnv(envs), lambda left: 2e-3 * left, policy_kwargs=source, **settings
    )
    agent.policy.bind(envs)
    assert shown("stock PPO", exact.distance(agent.learn(25_000), best)) < 0.02


def test_grpo_reaches_the_optimum_for_beta_times_the_spread_of_the_reward(best, start):
    beta, target = 1.0, start
    for _ in range(50):
        spread = {}
        for prompt in [(A,), (B,)]:
            chances, scores = np.array([(p, score(e)) for e, p in target.items() if e.prompt == prompt]).T
            spread[prompt] = np.sqrt(np.cov(scores, aweights=chances, ddof=0))
        target = normalised({e: p * math.exp(score(e) / (beta * spread[e.prompt])) for e, p in start.items()})
    agent = trained(GRPO, kl_coef=beta, group_size=32, loss_type="dr_grpo")
    assert shown("GRPO, scaled", exact.distance(agent, target)) < 0.02
    assert exact.distance(agent, exact.optimum(exact.make_model(), beta)) > 0.1


def test_nlpo_reaches_the_optimum_among_the_texts_that_its_mask_allows(best):
    agent = trained(NLPO, top_p=0.5, min_tokens_to_keep=2, target_update_interval=10**6)
    allowed = exact.distribution(agent)
    assert 0 < sum(chance > 0 for chance in allowed.values()) < 60
    target = normalised({e: chance * (allowed[e] > 0) for e, chance in best.items()})
    assert shown("NLPO", exact.distance(agent, target)) < 0.02
    assert exact.distance(agent, best) > 0.1


def test_one_round_of_quark_reaches_the_reference_restricted_to_the_best_quantile(start):
    options = {"kl_coef": 0, "ent_coef": 0, "n_quantiles": 2, "gradient_steps": 300, "learning_rate": 3e-3}
    agent = trained(Quark, timesteps=1, n_episodes=8192, n_envs=1024, batch_size=256, **options)
    # The best half is every score above the median, and as much of the median as fills it.
    levels = sorted({score(episode) for episode in start}, reverse=True)
    mass = [sum(chance for e, chance in start.items() if score(e) == level) / 2 for level in levels]
    kept = dict(zip(levels, np.clip((0.5 - np.cumsum([0, *mass[:-1]])) / mass, 0, 1), strict=True))
    target = normalised({episode: chance * kept[score(episode)] for episode, chance in start.items()})
    learned = exact.distribution(agent)

    def divergence(policy):
        return sum(chance * math.log(chance / policy[e]) for e, chance in target.items() if chance) / 2

    assert shown("Quark", divergence(learned)) < 0.03
    assert divergence(start) > 0.3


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
