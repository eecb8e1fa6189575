"""The standard workload in Stable-Baselines3's own PPO, on our env. Its minibatches count tokens."""

from ours import make_envs
from stable_baselines3 import PPO
from transformers import AutoTokenizer
from workload import MINIBATCH, Turns

from textenv.agents.sb3 import LMActorCriticPolicy
from textenv.wrappers import SB3VecEnv
from textenv.wrappers.vector import KLPenalty

if __name__ == "__main__":
    turns = Turns()
    work = turns.work
    prompts = [prompt for batch in work.batches for prompt in batch]
    longest = max(map(len, AutoTokenizer.from_pretrained(work.model)(prompts)["input_ids"]))
    envs = KLPenalty(make_envs(work, prompts, longest), coef=work.kl_coef)
    agent = PPO(
        LMActorCriticPolicy,
        SB3VecEnv(envs),
        work.learning_rate,
        n_steps=work.new_tokens,
        batch_size=MINIBATCH * work.new_tokens,
        n_epochs=work.epochs,
        gamma=1.0,
        policy_kwargs={"model": work.model},
        seed=work.seed,
        device="cpu",
    )
    agent.policy.bind(envs)  # type: ignore[operator]
    for _ in turns:
        turns.end(agent.learn(1).num_timesteps)
