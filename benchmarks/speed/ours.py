"""The standard workload in textenv, through the public API, with env and wrappers in the loop."""

from typing import Any

import gymnasium as gym
import torch
import workload

from textenv.agents import PPO
from textenv.scorers import Classifier


class GivenPrompts(gym.vector.VectorWrapper):
    """Plays the prompts that the peer gets."""

    prompts: list[str]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return super().reset(seed=seed, options={**(options or {}), "prompt": self.prompts})


def main() -> None:
    torch.set_num_threads(workload.THREADS)
    envs = GivenPrompts(
        gym.make_vec(
            "TextGen-v0",
            workload.EPISODES,
            tokenizer=workload.MODEL,
            prompts=["Each reset brings its own."],
            max_prompt_tokens=256,
            max_new_tokens=workload.NEW_TOKENS,
            scorer=Classifier(workload.REWARD_MODEL, "POSITIVE", with_prompt=True, device="cpu"),
        )
    )
    agent = PPO(
        workload.MODEL,
        envs,
        n_epochs=workload.EPOCHS,
        batch_size=workload.MINIBATCH,
        kl_coef=workload.KL_COEF,
        learning_rate=workload.LEARNING_RATE,
        seed=0,
        device="cpu",
    )

    def iteration(prompts: list[str]) -> int:
        envs.prompts = prompts
        return agent.learn(1).num_timesteps

    workload.serve(iteration)


if __name__ == "__main__":
    main()
