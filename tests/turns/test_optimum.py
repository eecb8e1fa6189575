"""Algorithms against the optimum of a game with random replies, worked out by backward induction.

The tree of the game is written out here, apart from the env, so that it checks the env too.
"""

import functools
import math
import random
import runpy
from pathlib import Path

import gymnasium as gym
import pytest
import stable_baselines3 as sb3
import tiny
import torch

from textenv.agents import A2C, GRPO, PPO, RLOO
from textenv.agents.sb3 import LMActorCriticPolicy
from textenv.tasks import exact
from textenv.wrappers import SB3VecEnv
from textenv.wrappers.vector import KLPenalty

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::textenv.TrainingWarning")]
BETA = 0.4
END = 0
TOKENS_PER_TURN = 2
SHORT, LONG = "b", "c c c c"


def tokenizer():
    built = exact.make_tokenizer()
    built.chat_template = "{% for message in messages %}{{ message.content }} <eos> {% endfor %}"
    return built


def make_model():
    return tiny.model(
        vocab_size=len(exact.WORDS), bos_token_id=END, tie_word_embeddings=False, initializer_range=0.05
    )


def first_turn(words):
    """Its reward, and the chance of each reply. "a" pays now, but "b" makes the better reply likelier."""
    long = 0.8 if words[:1] == ["b"] else 0.2
    return 0.2 * words.count("a"), {LONG: long, SHORT: 1 - long}


def second_turn(reply, words):
    return (words[:1] == reply.split()[:1]) * (1.0 if reply == LONG else 0.3)


class Game:
    def reset(self, *, seed=None, options=None):
        self.random, self.reply = random.Random(seed), None
        return "a", {}

    def step(self, text):
        if self.reply:
            return "", second_turn(self.reply, text.split()), True, False, {}
        reward, chances = first_turn(text.split())
        [self.reply] = self.random.choices(list(chances), list(chances.values()))
        return self.reply, reward, False, False, {}


def ids(text):
    return (*map(exact.WORDS.index, text.split()), END)


START = ids("a"), (), None


def outcomes(state, token):
    """The chance, the reward and the next state of each thing that can follow `token`."""
    seen, turn, reply = state
    if token != END and len(turn) + 1 < TOKENS_PER_TURN:
        return [(1.0, 0.0, ((*seen, token), (*turn, token), reply))]
    words = [exact.WORDS[each] for each in (*turn, token) if each != END]
    if reply:
        return [(1.0, second_turn(reply, words), None)]
    closed = (*seen, token) if token == END else (*seen, token, END)
    reward, chances = first_turn(words)
    return [(chance, reward, (closed + ids(text), (), text)) for text, chance in chances.items()]


@torch.no_grad()
def log_probs(model, state):
    seen = torch.tensor([state[0]])
    return model(seen, attention_mask=torch.ones_like(seen)).logits[0, -1].double().log_softmax(0)


reference = functools.cache(make_model)


@functools.cache
def best(state):
    """The value of a state under the best policy, and that policy's log-probs there."""
    if state is None:
        return 0.0, None
    returns = [
        sum(chance * (reward + best(after)[0]) for chance, reward, after in outcomes(state, token))
        for token in range(len(exact.WORDS))
    ]
    tilted = log_probs(reference(), state) + torch.tensor(returns) / BETA
    return BETA * tilted.logsumexp(0).item(), tilted.log_softmax(0)


def distance(model, state=START):
    """KL(policy || best policy) over whole episodes, in nats."""
    if state is None:
        return 0.0
    total = 0.0
    for token, log_prob in enumerate(log_probs(model, state).tolist()):
        later = sum(chance * distance(model, after) for chance, _, after in outcomes(state, token))
        total += math.exp(log_prob) * (log_prob - best(state)[1][token].item() + later)
    return total


def envs(rows):
    options = {"max_turns": 2, "max_new_tokens": TOKENS_PER_TURN, "max_total_tokens": 16}
    return gym.make_vec("TextGen-Turns-v0", rows, tokenizer=tokenizer(), environment=Game, **options)


def shown(name, model):
    found = distance(model)
    print(f"{name}: {found:.4f}")
    return found


def test_the_start_is_far_from_the_optimum():
    assert shown("before training", make_model()) > 0.3


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [(PPO, {}), (A2C, {}), (RLOO, {}), (GRPO, {"scale_rewards": False, "loss_type": "dr_grpo"})],
)
def test_unbiased_algorithms_reach_the_optimum(algorithm, options):
    settings = {"kl_coef": BETA, "learning_rate": 2e-3, "schedule": {"decay": "linear"}, "seed": 0}
    settings |= {} if algorithm is A2C else {"batch_size": 64}
    agent = algorithm(make_model(), envs(64), device="cpu", **settings, **options)
    agent.learn(40_000 if algorithm is A2C else 28_000)
    assert shown(algorithm.__name__, agent.policy.lm.model) < 0.02


def test_stock_sb3_ppo_reaches_the_optimum():
    penalized = KLPenalty(envs(64), coef=BETA)
    source = {"model": make_model(), "tokenizer": tokenizer()}
    settings = {"n_steps": 8, "batch_size": 256, "n_epochs": 1, "gamma": 1.0, "seed": 0, "device": "cpu"}
    agent = sb3.PPO(
        LMActorCriticPolicy, SB3VecEnv(penalized), lambda left: 2e-3 * left, policy_kwargs=source, **settings
    )
    agent.policy.bind(penalized)
    assert shown("stock PPO", agent.learn(30_000).policy.lm.model) < 0.02


def test_the_plain_loop_learns_over_turns():
    train = runpy.run_path(str(Path(__file__).parents[2] / "examples/plain_loop.py"))["train"]
    model = make_model()
    torch.manual_seed(0)
    train(model, envs(64), iterations=25, rate=2e-3, kl_coef=BETA)
    assert distance(model) < distance(make_model()) / 3
