"""Trains inside an openai-agents program that has a tool. Needs the programs extra and openai-agents."""

# In a clone, mypy takes our own agents/ folder for this package.
# mypy: disable-error-code="attr-defined, abstract, misc, call-arg"

import contextlib

import agents  # noqa: TID251  This is openai-agents.
import gymnasium as gym
import openai

from textenv.agents import GRPO

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SUMS = [{"question": f"What is {a} + {a + 17}?", "answer": str(2 * a + 17)} for a in range(100, 300)]

# Otherwise every episode is uploaded to OpenAI as a trace.
agents.set_tracing_disabled(True)


@agents.function_tool
def add(a: int, b: int) -> int:
    """Adds two whole numbers."""
    return a + b


async def solve(base_url: str, api_key: str, question: str, answer: str) -> float:
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        agent = agents.Agent("Adder", model=agents.OpenAIResponsesModel("policy", client), tools=[add])
        try:
            result = await agents.Runner.run(agent, question)
        except agents.ModelBehaviorError:  # The model's own mistake, such as a tool that does not exist.
            return -0.1
    return float(str(result.final_output).strip(" .").endswith(answer))


def train(model: str = MODEL, total_rollouts: int = 10) -> GRPO:
    envs = gym.make_vec(
        "TextGen-Program-v0", 8, tokenizer=model, program=solve, prompts=SUMS, max_turns=3, max_new_tokens=48
    )
    with contextlib.closing(envs):
        return GRPO(model, envs, group_size=8, verbose=1).learn(total_rollouts=total_rollouts)


if __name__ == "__main__":
    train()
