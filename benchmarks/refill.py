"""Shows that refill and `asynchronous=True` favour no short episodes, on a game whose long ones are the better.

python benchmarks/refill.py
"""

import asyncio
import collections
import contextlib
import random
from typing import Any

import gymnasium as gym

from textenv.agents import PPO, RLOO
from textenv.checking import SETTINGS, with_settings
from textenv.checking.games import TEMPLATE, WORDS, Game, History, Outcomes, make_model
from textenv.checking.tree import Tree
from textenv.tasks import exact

ROWS = 32
MODES: dict[str, dict[str, Any]] = {
    "refill": {"n_episodes": 4 * ROWS},
    "asynchronous": {"n_episodes": ROWS, "batch_size": ROWS, "asynchronous": True},
    "both": {"n_episodes": 4 * ROWS, "asynchronous": True},
    "both, in groups": {"n_episodes": 4 * ROWS, "asynchronous": True, "group_size": 4},
}
EPISODES = 2560


def wordy(history: History) -> Outcomes:
    """Pays for each word. An empty first answer ends the episode."""
    return [(0.2 * len(history[-1].split()), "a" if len(history) == 2 and history[1] else None)]


GAME = Game(wordy, "", max_new_tokens=3, max_turns=2, words=WORDS[:2])


class Play:
    """Plays the game, and counts in `seen` how often rows were out of step."""

    def __init__(self, seen: collections.Counter[str]) -> None:
        self.seen = seen
        self.history: History = ()

    def reset(self, *, seed: int, options: object) -> tuple[str, dict[str, Any]]:
        self.seen["refilled"] += self.seen["between turns"] > 0
        self.history = ("a",)
        return "a", {}

    def answer(self, text: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        [(reward, reply)] = wordy((*self.history, text))
        self.seen["between turns"] += (reply is not None) - (len(self.history) > 1)
        self.history = (*self.history, text, reply or "")
        return reply or "", reward, reply is None, False, {}

    def step(self, text: str) -> Any:
        return self.answer(text)


class SlowPlay(Play):
    """A reply takes a random time, of up to 50 ms for each word, so long episodes are also the late ones."""

    async def step(self, text: str) -> Any:
        self.seen["overtaking turns"] += len(self.history) > 1 and self.seen["first replies due"] > 0
        self.seen["first replies due"] += len(self.history) == 1
        await asyncio.sleep(random.uniform(0, 0.05) * len(text.split()))
        self.seen["first replies due"] -= len(self.history) == 1
        return self.answer(text)


def run(mode: str) -> str:
    options = MODES[mode]
    seen: collections.Counter[str] = collections.Counter()
    play = SlowPlay if "asynchronous" in options else Play
    algorithm = RLOO if "group_size" in options else PPO
    tokenizer = exact.make_tokenizer(GAME.words)
    tokenizer.chat_template = TEMPLATE
    task: dict[str, Any] = {
        "tokenizer": tokenizer,
        "max_new_tokens": 3,
        "max_turns": 2,
        "max_total_tokens": 12,
    }
    with contextlib.closing(
        gym.make_vec("TextGen-Turns-v0", ROWS, environment=lambda: play(seen), **task)
    ) as envs:
        agent = algorithm(make_model(), envs, seed=0, **with_settings(algorithm, options | {"n_envs": ROWS}))
        tree = Tree(GAME, agent.policy.log_probs, SETTINGS["kl_coef"])
        agent.learn(total_rollouts=EPISODES // options["n_episodes"])
    best = tree.fixed_point(lambda episodes: episodes.returns, tree.reference)
    learned = tree.read(agent.policy.log_probs)
    listed = [tree.episodes(policy) for policy in (tree.reference, learned, best)]
    lengths = ", ".join(f"{each.chances @ each.mask.sum(1).float():.2f}" for each in listed)
    return (
        f"{tree.distance(tree.reference, best):.3f} to {tree.distance(learned, best):.4f} nats; tokens at the start, "
        f"the end and the optimum: {lengths}; of {EPISODES} episodes, {seen['refilled']} began while another was "
        f"between its turns, and {seen['overtaking turns']} ended a second turn before another's first reply"
    )


if __name__ == "__main__":
    for mode in MODES:
        print(f"{mode}: {run(mode)}", flush=True)
