"""Trains with the tools of mcp_server.py, which it starts and stops. Needs mcp."""

import contextlib
import sys
from pathlib import Path

import gymnasium as gym

from textenv import turns
from textenv.agents import GRPO

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PROMPTS = [{"prompt": f"What is {a} times {a + 17}?", "answer": str(a * (a + 17))} for a in range(100, 300)]


def correct(completions: list[list[dict]], answer: list[str]) -> list[float]:
    """Reads the model's last message, so that what the tool wrote earns nothing."""
    said = [[each for each in messages if each["role"] == "assistant"][-1] for messages in completions]
    return [float(right in (last.get("content") or "")) for last, right in zip(said, answer, strict=True)]


def train(model: str = MODEL, total_timesteps: int = 2000) -> GRPO:
    tools = turns.mcp_tools([sys.executable, Path(__file__).with_name("mcp_server.py")])
    envs = gym.make_vec(
        "TextGen-Turns-v0",
        16,
        tokenizer=model,
        prompts=PROMPTS,
        tools=tools,
        scorer=correct,
        max_turns=3,
        max_new_tokens=48,
    )
    with contextlib.closing(envs):
        return GRPO(model, envs, group_size=8, verbose=1).learn(total_timesteps)


if __name__ == "__main__":
    train()
