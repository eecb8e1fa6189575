"""Detoxifies distilgpt2 with Stable-Baselines3's own PPO, unmodified."""

import gymnasium as gym
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecMonitor

from textenv.agents.sb3 import LMActorCriticPolicy
from textenv.wrappers import SB3VecEnv
from textenv.wrappers.vector import KLPenalty

MODEL = "distilbert/distilgpt2"
# Stock SB3 reads the whole text again for every token, so the completions are kept short.
TASK = {"id": "TextGen-Toxicity-v0", "num_envs": 32, "tokenizer": MODEL, "max_new_tokens": 3}


def show_held_out_reward(when: str, agent: PPO) -> None:
    envs = VecMonitor(SB3VecEnv(gym.make_vec(**TASK, split="test")))  # type: ignore[arg-type]
    envs.seed(0)
    rewards = np.array(evaluate_policy(agent, envs, 256, deterministic=False, return_episode_rewards=True)[0])
    print(
        f"Held-out reward {when}: {rewards.mean():.3f} \u00b1 {1.96 * rewards.std() / len(rewards) ** 0.5:.3f}"
    )


if __name__ == "__main__":
    envs = KLPenalty(gym.make_vec(**TASK), coef=0.02)  # type: ignore[arg-type]
    agent = PPO(
        LMActorCriticPolicy,
        VecMonitor(SB3VecEnv(envs)),
        policy_kwargs={"model": MODEL, "trainable_blocks": 2},
        learning_rate=2e-4,
        n_steps=3,
        batch_size=48,
        n_epochs=1,
        gamma=1.0,
        seed=0,
    )
    agent.policy.bind(envs)  # type: ignore[operator]
    show_held_out_reward("before", agent)
    agent.learn(1500)
    show_held_out_reward("after", agent)
