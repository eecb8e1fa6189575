"""Trains on Gymnasium's FrozenLake, shown as text."""

import contextlib

import gymnasium as gym

from textenv import turns
from textenv.agents import GRPO

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def train(model: str = MODEL, total_timesteps: int = 2000) -> GRPO:
    lake = turns.from_gymnasium(
        "FrozenLake-v1",
        actions=["left", "down", "right", "up"],
        instructions="You stand on the red square. Walk to G, and keep off every H.",
        is_slippery=False,
    )
    envs = gym.make_vec(
        "TextGen-Turns-v0", 16, tokenizer=model, environment=lake, max_turns=8, max_new_tokens=4
    )
    with contextlib.closing(envs):
        return GRPO(model, envs, group_size=8, verbose=1).learn(total_timesteps)


if __name__ == "__main__":
    train()
