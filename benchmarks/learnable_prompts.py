"""Episodes to the same held-out score with `prompt_sampling="learnable"` and with the default: GRPO, distilgpt2.

The model writes one token, and gets 1 for the right one. Of the prompts, 40% are too easy (go on repeating a word),
40% are too hard (guess a random word), and 20% can be learned (say who was given a thing). The held-out prompts are
the same mix, with other words and names. Their score is exact: the mean probability of the right token.
"""

import argparse
import random
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from textenv.agents import GRPO
from textenv.core.transcript import Transcript

MODEL = "distilbert/distilgpt2"
ROWS, GROUP_SIZE, MEASURE_EVERY = 32, 8, 10
WORDS = {
    "train": "apple horse table river green music paper stone cloud bread chair tiger",
    "test": "lemon sheep window ocean purple garden silver candle",
}
NAMES = {
    "train": "Mary John Anna Paul Kate Mark Lucy Tom Sarah David Emma James",
    "test": "Alice Peter Laura Henry Julia Frank Grace Simon",
}


def make_rows(split: str, count: int) -> list[dict[str, str]]:
    draw = random.Random(split)
    words, names = WORDS[split].split(), NAMES[split].split()
    rows = []
    for index in range(count):
        word = draw.choice(words)
        if index % 5 < 2:
            prompt, answer = " ".join([word] * draw.randint(10, 14)), word
        elif index % 5 < 4:
            prompt, answer = f"The secret word number {draw.randrange(1000)} is", word
        else:
            giver, answer = draw.sample(names, 2)
            prompt = f"{giver} gave the {word} to {answer}. It now belongs to"
        rows.append({"prompt": prompt, "answer": f" {answer}"})
    return rows


def correct(completions: list[str], answer: list[str]) -> list[float]:
    return [float(text == right) for text, right in zip(completions, answer, strict=True)]


class HeldOutScore(BaseCallback):
    """Keeps the held-out score at the start, and after every `MEASURE_EVERY` rollouts."""

    def __init__(self, agent: GRPO) -> None:
        super().__init__()
        self.policy = agent.policy
        encode = agent.policy.lm.tokenizer.encode
        self.rows = [
            Transcript.of(encode(row["prompt"]), encode(row["answer"])) for row in make_rows("test", 100)
        ]
        self.scores = [self.measure()]

    def measure(self) -> float:
        return float(np.exp([row.sum() for row in self.policy.log_probs(self.rows)]).mean())

    def _on_step(self) -> bool:
        if self.n_calls % MEASURE_EVERY == 0:
            self.scores.append(self.measure())
        return True


def train(sampling: str, seed: int, options: argparse.Namespace) -> list[float]:
    task: dict[str, Any] = {"prompts": make_rows("train", 100), "scorer": correct, "max_new_tokens": 1}
    envs = gym.make_vec("TextGen-v0", ROWS, tokenizer=MODEL, prompt_sampling=sampling, **task)
    agent = GRPO(
        MODEL,
        envs,
        group_size=GROUP_SIZE,
        trainable_blocks=2,
        learning_rate=options.learning_rate,
        kl_coef=0.0,
        seed=seed,
    )
    held_out = HeldOutScore(agent)
    agent.learn(total_rollouts=options.rollouts, callback=held_out)
    print(sampling, f"seed {seed}:", *(f"{score:.3f}" for score in held_out.scores), flush=True)
    return held_out.scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--rollouts", type=int, default=150)
    # At 1e-5 most is learned in the first pass over the prompts, before much is known of them.
    parser.add_argument("--learning_rate", type=float, default=3e-6)
    options = parser.parse_args()
    shuffled, learnable = (
        np.mean([train(sampling, seed, options) for seed in options.seeds], axis=0)
        for sampling in ("shuffled", "learnable")
    )
    episodes = np.arange(len(shuffled)) * MEASURE_EVERY * ROWS
    print(f"Mean held-out score: {shuffled[0]:.3f} before, and after {episodes[-1]:,} episodes")
    print(f"{shuffled[-1]:.3f} shuffled and {learnable[-1]:.3f} learnable.")
    for share in (0.5, 0.9, 1.0):
        level = shuffled[-1] - (1 - share) * (shuffled[-1] - shuffled[0])
        # Either may reach it early, so both are timed to the first measurement that does.
        needed = [next(iter(episodes[scores >= level]), "never") for scores in (shuffled, learnable)]
        print(f"Episodes to {share:.0%} of that gain: shuffled {needed[0]}, learnable {needed[1]}.")


if __name__ == "__main__":
    main()
