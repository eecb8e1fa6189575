"""Times a GRPO iteration of the `guess` recipe as an agent program, in turns with the same game as `environment=`."""

import argparse
import functools
import json
import statistics
from collections.abc import Callable
from typing import Any
from urllib.request import Request, urlopen

import gymnasium as gym
import openai
from turns import MODEL, timed

from textenv.agents import GRPO
from textenv.tasks.guess import Guess
from textenv.wrappers.vector import ActionMask

Ask = Callable[[list[Any]], str]

LIMITS: dict[str, Any] = {"max_new_tokens": 1, "max_turns": 4, "system_prompt": "Answer with one digit."}


def with_openai(make_client: Callable[..., openai.OpenAI], base_url: str, api_key: str) -> Ask:
    chat = make_client(base_url=base_url, api_key=api_key).chat.completions
    return lambda messages: chat.create(model="policy", messages=messages).choices[0].message.content or ""


def with_urllib(base_url: str, api_key: str) -> Ask:
    """Costs little, so what is left is the server's own time."""

    def ask(messages: list[Any]) -> str:
        body = json.dumps({"messages": messages}).encode()
        request = Request(f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {api_key}"})
        with urlopen(request) as response:
            return json.load(response)["choices"][0]["message"]["content"]

    return ask


def program_with(connect: Callable[[str, str], Ask]) -> Callable[..., float]:
    def play(base_url: str, api_key: str, seed: int) -> float:
        ask = connect(base_url, api_key)
        game = Guess()
        messages = [{"role": "user", "content": game.reset(seed=seed)[0]}]
        for _ in range(4):
            said = ask(messages)
            heard, reward, is_over, *_ = game.step(said)
            if is_over:
                return reward
            messages += [{"role": "assistant", "content": said}, {"role": "user", "content": heard}]
        return 0.0

    return play


def agent_on(env_id: str, **task: Any) -> GRPO:
    envs = gym.make_vec(env_id, 64, tokenizer=MODEL, **(LIMITS | task))
    masked = ActionMask(envs, allowed_tokens=list("123456789"), min_new_tokens=1)
    options: dict[str, Any] = {
        "batch_size": 32,
        "trainable_blocks": 4,
        "learning_rate": 3e-4,
        "ent_coef": 0.03,
    }
    return GRPO(MODEL, masked, group_size=8, kl_coef=0, seed=0, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=10, help="timed ones, after one to warm up")
    iterations = parser.parse_args().iterations
    shared = openai.OpenAI(api_key="unused")
    clients: dict[str, Callable[[str, str], Ask]] = {
        "urllib": with_urllib,
        "one openai client": functools.partial(with_openai, shared.with_options),
        "an openai client each": functools.partial(with_openai, openai.OpenAI),
    }
    agents = {"environment=": agent_on("TextGen-Turns-v0", environment=Guess)}
    for name, connect in clients.items():
        agents[name] = agent_on("TextGen-Program-v0", program=program_with(connect))
    jobs = [functools.partial(agent.learn, 1, reset_num_timesteps=False) for agent in agents.values()]
    rounds = [[timed(job) for job in jobs] for _ in range(iterations + 1)][1:]
    # Means, since Python's full garbage collections fall in only some iterations.
    means = [statistics.mean(column) for column in zip(*rounds, strict=True)]
    for column, (name, agent) in enumerate(agents.items()):
        ratios = sorted(times[column] / times[0] for times in rounds)
        print(
            f"{name}: {means[column]:.2f} s, {means[column] / means[0]:.2f}x "
            f"({ratios[0]:.2f} to {ratios[-1]:.2f}), for {agent.num_timesteps} turns in all"
        )


if __name__ == "__main__":
    main()
