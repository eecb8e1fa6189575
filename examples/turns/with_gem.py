"""Trains on GEM's number game. Needs gem-llm."""

import contextlib

import gymnasium as gym

from textenv import turns
from textenv.agents import GRPO

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def train(model: str = MODEL, total_timesteps: int = 2000) -> GRPO:
    game = turns.from_gem("game:GuessTheNumber-v0-easy")
    envs = gym.make_vec(
        "TextGen-Turns-v0", 16, tokenizer=model, environment=game, max_turns=4, max_new_tokens=16
    )
    with contextlib.closing(envs):
        return GRPO(model, envs, group_size=8, verbose=1).learn(total_timesteps)


if __name__ == "__main__":
    train()
