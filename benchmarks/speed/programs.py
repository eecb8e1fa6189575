"""Times a GRPO iteration of the `guess` recipe as an agent program, in turns with the same game as `environment=`."""

import argparse
import functools
import statistics
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import openai
from turns import MODEL, timed

from textenv.agents import GRPO
from textenv.tasks.guess import Guess
from textenv.wrappers.vector import ActionMask

LIMITS: dict[str, Any] = {"max_new_tokens": 1, "max_turns": 4, "system_prompt": "Answer with one digit."}


def program_with(make_client: Callable[..., openai.OpenAI]) -> Callable[..., float]:
    def play(base_url: str, api_key: str, seed: int) -> float:
        client = make_client(base_url=base_url, api_key=api_key)
        game = Guess()
        messages: list[Any] = [{"role": "user", "content": game.reset(seed=seed)[0]}]
        for _ in range(4):
            said = (
                client.chat.completions.create(model="policy", messages=messages).choices[0].message.content
            )
            heard, reward, is_over, *_ = game.step(said or "")
            if is_over:
                return reward
            messages += [{"role": "assistant", "content": said}, {"role": "user", "content": heard}]
        return 0.0

    return play


def agent_on(env_id: str, **task: Any) -> GRPO:
    envs = gym.make_vec(env_id, 64, tokenizer=MODEL, **(LIMITS | task))
    masked = ActionMask(envs, list("123456789"), min_new_tokens=1)
    options: dict[str, Any] = {
        "batch_size": 32,
        "trainable_blocks": 4,
        "learning_rate": 3e-4,
        "ent_coef": 0.03,
    }
    return GRPO(MODEL, masked, group_size=8, kl_coef=0, seed=0, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=5, help="timed ones, after one to warm up")
    iterations = parser.parse_args().iterations
    shared = openai.OpenAI(api_key="unused")
    agents = {
        "environment=": agent_on("TextGen-Turns-v0", environment=Guess),
        "a shared client": agent_on("TextGen-Program-v0", program=program_with(shared.with_options)),
        "a client each": agent_on("TextGen-Program-v0", program=program_with(openai.OpenAI)),
    }
    jobs = [functools.partial(agent.learn, 1, reset_num_timesteps=False) for agent in agents.values()]
    rounds = [[timed(job) for job in jobs] for _ in range(iterations + 1)][1:]
    for column, name in enumerate(agents):
        seconds = statistics.median(times[column] for times in rounds)
        ratios = sorted(times[column] / times[0] for times in rounds)
        print(
            f"{name}: {seconds:.2f} s, {statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )


if __name__ == "__main__":
    main()
