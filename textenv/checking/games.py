"""The check's tasks. Each is a rule, which an env plays and from which `Tree` lists every episode without an env."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
from transformers import PreTrainedModel

from textenv.envs.stack import AnyVectorEnv
from textenv.tasks import exact

WORDS = ("<eos>", "a", "b")
# The prompt, and then each answer and reply.
History = Sequence[str]
# What may follow an answer, each as likely as the others: a reward, and a reply or None for the end.
Outcomes = list[tuple[float, str | None]]
# A reply that begins with this word hides all before it, and so begins a segment.
FORGET = "b"
TEMPLATE = (
    "{% set shown = namespace(text='') %}{% for message in messages %}"
    "{% if message.role == 'assistant' %}{% set shown.text = shown.text ~ message.content ~ ' <eos> ' %}"
    "{% elif message.content.startswith('b') %}{% set shown.text = message.content ~ ' ' %}"
    "{% else %}{% set shown.text = shown.text ~ message.content ~ ' ' %}{% endif %}"
    "{% endfor %}{{ shown.text }}"
)


@dataclass(frozen=True)
class Game:
    """A task over the words "a" and "b".

    :param advice: where to look after a miss
    :param skip_chances: for each prompt, how often the scorer gives no score, whatever the answer
    """

    rule: Callable[[History], Outcomes]
    advice: str
    max_new_tokens: int
    max_turns: int = 1
    words: Sequence[str] = WORDS
    skip_chances: Mapping[str, float] = field(default_factory=lambda: {"a": 0.0})

    def make_envs(self, rows: int, seed: int) -> AnyVectorEnv:
        dice = _Dice(seed)
        tokenizer = exact.make_tokenizer(self.words)
        options: dict[str, Any] = {"tokenizer": tokenizer, "max_new_tokens": self.max_new_tokens}
        if self.max_turns > 1:
            tokenizer.chat_template = TEMPLATE
            options |= {"max_turns": self.max_turns, "max_total_tokens": 12, "environment_timeout": None}
            return gym.make_vec("TextGen-Turns-v0", rows, environment=lambda: _Play(self, dice), **options)

        def reward(prompts: list[str], completions: list[str]) -> list[float | None]:
            return [
                None if dice.roll(history) < self.skip_chances[history[0]] else self.rule(history)[0][0]
                for history in zip(prompts, completions, strict=True)
            ]

        options |= {"prompts": list(self.skip_chances), "max_prompt_tokens": 1}
        return gym.make_vec("TextGen-v0", rows, scorer=reward, **options)


def make_model() -> PreTrainedModel:
    """Returns the starting model. Its weights are large and random, so each context learns almost by itself."""
    sizes = {"vocab_size": len(WORDS), "n_layer": 1, "n_head": 8, "n_embd": 128, "n_inner": 128}
    model = exact.make_model(**sizes, initializer_range=1.0)
    model.lm_head.weight.data *= 0.05
    return model


class _Dice:
    """Deals numbers from 0 to 1 from a shuffled deck for each history. Luck then evens out in few episodes."""

    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        self._decks: dict[History, list[float]] = {}

    def roll(self, history: History) -> float:
        if not self._decks.get(history):
            self._decks[history] = ((self._random.permutation(10) + 0.5) / 10).tolist()
        return self._decks[history].pop()


@dataclass
class _Play:
    """A game as a text environment. It ignores the seed, so that the episodes of a group have their own luck."""

    game: Game
    dice: _Dice
    history: History = ()

    def reset(self, *, seed: int, options: object) -> tuple[str, dict[str, Any]]:
        self.history = ("a",)
        return "a", {}

    def step(self, text: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        history = (*self.history, text)
        outcomes = self.game.rule(history)
        reward, reply = outcomes[int(self.dice.roll(history) * len(outcomes))]
        self.history = (*history, reply or "")
        return reply or "", reward, reply is None, False, {}


def _echo(history: History) -> Outcomes:
    """Pays for repeating the prompt."""
    prompt, answer = history
    return [(0.5 * answer.split().count(prompt) - 0.5, None)]


def _long_answer(history: History) -> Outcomes:
    """The best answer runs into the budget, and the next best just finishes."""
    words = history[1].split()
    return [(0.3 * words.count("b") + 0.2 * (len(words) < 3), None)]


def _gamble(history: History) -> Outcomes:
    """Pays for each word. An empty answer is a bet, which is won at once or lost after a second turn."""
    if len(history) > 2:
        return [(0.0, None)]
    return [(0.2 + 0.15 * len(history[1].split()), None)] if history[1] else [(0.9, None), (0.0, "a")]


def _loan(history: History) -> Outcomes:
    """A first "a" is paid at once, and most of that is taken back after the next turn."""
    borrowed = history[1] == "a"
    if len(history) == 2:
        return [(1.5 * borrowed, "a")]
    return [(0.5 * (history[3] == "b") - 1.2 * borrowed, None)]


def _relay(history: History) -> Outcomes:
    """Has one to three segments. "a" wins in episodes of one, and anything else in the longer ones."""
    heard, answer = history[-2:]
    if heard == "a":
        return [(0.4, None), (0.0, "b")] if answer == "a" else [(-0.4, None), (0.0, "b a")]
    if heard == "b":
        return [(0.5 * (answer == "a") - 0.7, None)]
    if heard == "b a":
        return [(0.0, "b a b")]
    return [(0.5 * (answer == "b") + 0.3, None)]


GAMES = {
    "kl": Game(
        _echo,
        "Look at the sign and scale of the advantages, and at how the KL term enters them.",
        max_new_tokens=2,
        skip_chances={"a": 0.0, "b": 0.0},
    ),
    "budget": Game(
        _long_answer,
        "An episode that the token budget ends has been scored. Train on all of it, and do not bootstrap.",
        max_new_tokens=3,
    ),
    "skipped": Game(
        _echo,
        "An episode with no score must not be trained on. Its row of `rollout.mask` is all False.",
        max_new_tokens=1,
        skip_chances={"a": 0.0, "b": 0.6},
    ),
    "credit": Game(
        _loan,
        "A token must get credit for each reward from its own step to the end of the episode.",
        max_new_tokens=1,
        max_turns=2,
    ),
    "length": Game(
        _gamble,
        "Look for a division by an episode's own length, a discount, or padding that is counted.",
        max_new_tokens=4,
        max_turns=2,
        words=WORDS[:2],
    ),
    "segments": Game(
        _relay,
        "Read each of an episode's `transcripts` apart, let returns run across them, and count the episode once.",
        max_new_tokens=1,
        max_turns=3,
    ),
}
