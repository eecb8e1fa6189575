"""A workload in textenv, with env and wrappers in the loop. It keeps to the API that every release has."""

from typing import Any

import gymnasium as gym
import numpy as np
from transformers import AutoTokenizer
from workload import MINIBATCH, SENTIMENT_MODEL, Turns, Workload, own_scorer

from textenv.agents import GRPO, PPO, LoRA
from textenv.scorers import Classifier


class GivenPrompts(gym.vector.VectorWrapper):
    """Plays the prompts that the peer gets."""

    prompts: list[str]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        repeated = [prompt for prompt in self.prompts for _ in range(self.num_envs // len(self.prompts))]
        return super().reset(seed=seed, options={**(options or {}), "prompt": repeated})


class GivenLengths(gym.vector.VectorWrapper):
    """Allows a row to stop only at its own length, and then nothing else."""

    def __init__(self, envs: Any, lengths: list[int], stop_id: int) -> None:
        super().__init__(envs)
        self._lengths = np.array(lengths)
        self._is_stop = np.arange(envs.single_action_space.n) == stop_id
        self._steps = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._steps = 0
        return super().reset(seed=seed, options=options)

    def step(self, actions: Any) -> Any:
        self._steps += 1
        return super().step(actions)

    def action_masks(self) -> np.ndarray:
        return (self._lengths[:, None] == self._steps + 1) == self._is_stop


def make_envs(work: Workload, prompts: list[str] | None = None, max_prompt_tokens: int = 256) -> Any:
    scorer = own_scorer(work) or Classifier(SENTIMENT_MODEL, "POSITIVE", with_prompt=True, device="cpu")
    return gym.make_vec(
        "TextGen-v0",
        work.episodes,
        tokenizer=work.model,
        prompts=prompts or ["Each reset brings its own."],
        split="all",
        max_prompt_tokens=max_prompt_tokens,
        max_new_tokens=work.new_tokens,
        scorer=scorer,
    )


def make_agent(work: Workload, envs: Any) -> PPO | GRPO:
    shared: dict[str, Any] = {
        "kl_coef": work.kl_coef,
        "learning_rate": work.learning_rate,
        "trainable_blocks": work.trainable_blocks,
        "lora": LoRA(work.lora_rank) if work.lora_rank else None,
        "seed": work.seed,
        "device": "cpu",
    }
    if work.group_size == 1:
        return PPO(
            work.model, envs, n_epochs=work.epochs, batch_size=MINIBATCH, gae_lambda=work.gae_lambda, **shared
        )
    return GRPO(
        work.model,
        envs,
        group_size=work.group_size,
        batch_size=work.episodes,
        micro_batch_size=None if work.lengths else MINIBATCH,
        **shared,
    )


def main() -> None:
    turns = Turns()
    work = turns.work
    if work.lengths:
        stop_id = AutoTokenizer.from_pretrained(work.model).eos_token_id
        envs = GivenPrompts(GivenLengths(make_envs(work, max_prompt_tokens=1600), work.lengths, stop_id))
    else:
        envs = GivenPrompts(make_envs(work))
    agent, infos = make_agent(turns.work, envs), list[dict[str, Any]]()

    def keep_infos(variables: dict[str, Any], _: Any) -> bool:
        infos[:] = variables["rollout"].infos
        return True

    for envs.prompts in turns:
        agent.learn(1, keep_infos)
        turns.end(agent.num_timesteps, kl=sum(info.get("kl", 0.0) for info in infos) / len(infos))


if __name__ == "__main__":
    main()
