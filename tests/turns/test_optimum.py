"""A game with random replies and up to three segments, whose optimum is worked out by backward induction.

The tree of the game is written out here, apart from the env, so that it checks the env too.
"""

import contextlib
import functools
import json
import math
import random
import runpy
import urllib.request
from pathlib import Path

import gymnasium as gym
import pytest
import tiny
import torch

from textenv.agents import PPO
from textenv.tasks import exact

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::textenv.TrainingWarning")]
BETA = 0.4
END = 0
TOKENS_PER_TURN = 2
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
SHORT, LONG, LAST = "b", "c c c c", "c a"
# A user's message that begins with "c" hides all before it, so an episode has one to three segments.
FORGETFUL = (
    "{% set shown = namespace(start=0) %}{% for message in messages %}"
    "{% if message.role == 'user' and message.content.startswith('c') %}"
    "{% set shown.start = loop.index0 %}{% endif %}"
    "{% endfor %}{% for message in messages[shown.start:] %}{{ message.content }} <eos> {% endfor %}"
)


def tokenizer():
    built = exact.make_tokenizer()
    built.chat_template = FORGETFUL
    return built


def make_model():
    return tiny.model(
        vocab_size=len(exact.WORDS), bos_token_id=END, tie_word_embeddings=False, initializer_range=0.05
    )


def rule(heard, words):
    """A turn's reward, and the chance of each reply. "a" pays at first, but "b" makes the better reply likelier."""
    if heard == "a":
        long = 0.8 if words[:1] == ["b"] else 0.2
        return 0.2 * words.count("a"), {LONG: long, SHORT: 1 - long}
    if heard == LONG and words[:1] == ["c"]:
        return 0.6, {LAST: 1.0}
    return {SHORT: 0.3, LONG: 0.0, LAST: 0.6}[heard] * (words[:1] == heard.split()[-1:]), {}


class Game:
    def reset(self, *, seed=None, options=None):
        self.random, self.heard = random.Random(seed), "a"
        return self.heard, {}

    def step(self, text):
        reward, chances = rule(self.heard, text.split())
        if not chances:
            return "", reward, True, False, {}
        [self.heard] = self.random.choices(list(chances), list(chances.values()))
        return self.heard, reward, False, False, {}


def ids(text):
    return (*map(exact.WORDS.index, text.split()), END)


START = ids("a"), (), "a"


def outcomes(state, token):
    """The chance, the reward and the next state of each thing that can follow `token`."""
    seen, turn, heard = state
    if token != END and len(turn) + 1 < TOKENS_PER_TURN:
        return [(1.0, 0.0, ((*seen, token), (*turn, token), heard))]
    reward, chances = rule(heard, [exact.WORDS[each] for each in (*turn, token) if each != END])
    closed = (*seen, token) if token == END else (*seen, token, END)
    following = {text: ids(text) if text.startswith("c") else closed + ids(text) for text in chances}
    later = [(chance, reward, (following[text], (), text)) for text, chance in chances.items()]
    return later or [(1.0, reward, None)]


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


def distance(model):
    """KL(policy || best policy) over whole episodes, in nats."""

    @functools.cache
    def after(state):
        if state is None:
            return 0.0
        total = 0.0
        for token, log_prob in enumerate(log_probs(model, state).tolist()):
            later = sum(chance * after(following) for chance, _, following in outcomes(state, token))
            total += math.exp(log_prob) * (log_prob - best(state)[1][token].item() + later)
        return total

    return after(START)


def program(base_url, api_key, seed):
    """Plays the game through the server, and keeps only the messages that the model is to see."""
    game, total, is_over, messages = Game(), 0.0, False, []
    heard, _ = game.reset(seed=seed)
    while not is_over:
        messages = [*([] if heard.startswith("c") else messages), {"role": "user", "content": heard}]
        body = json.dumps({"messages": messages}).encode()
        request = urllib.request.Request(
            f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {api_key}"}
        )
        with OPENER.open(request) as response:
            messages.append(json.load(response)["choices"][0]["message"])
        heard, reward, is_over, *_ = game.step(messages[-1]["content"])
        total += reward
    return total


def envs(rows, as_program=False):
    options = {"max_turns": 3, "max_new_tokens": TOKENS_PER_TURN, "max_total_tokens": 16}
    if as_program:
        return gym.make_vec("TextGen-Program-v0", rows, tokenizer=tokenizer(), program=program, **options)
    return gym.make_vec("TextGen-Turns-v0", rows, tokenizer=tokenizer(), environment=Game, **options)


def test_episodes_have_one_to_three_segments_and_each_action_is_in_one():
    rollout = PPO(make_model(), envs(128), seed=0, device="cpu").collect_rollout()
    assert {len(episode.transcripts) for episode in rollout.episodes} == {1, 2, 3}
    for episode, info in zip(rollout.episodes, rollout.infos, strict=True):
        assert episode.completion == info["sample"].completion_ids
        assert [each.prompt for each in episode.transcripts[1:]] == [ids(LONG), ids(LAST)][
            : len(episode.segments) - 1
        ]


def test_a_program_plays_the_same_episodes_as_the_environment():
    played = []
    for as_program in (False, True):
        with contextlib.closing(envs(32, as_program)) as made:
            episodes = PPO(make_model(), made, seed=0, device="cpu").collect_rollout().episodes
        played.append([(episode.transcripts, round(sum(episode.rewards), 6)) for episode in episodes])
    assert played[0] == played[1]


def test_the_plain_loop_learns_over_turns():
    train = runpy.run_path(str(Path(__file__).parents[2] / "examples/plain_loop.py"))["train"]
    model = make_model()
    torch.manual_seed(0)
    train(model, envs(64), iterations=25, rate=2e-3, kl_coef=BETA)
    assert distance(model) < distance(make_model()) / 3
