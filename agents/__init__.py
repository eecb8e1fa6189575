"""Reinforcement-learning algorithms for language models, with Stable-Baselines3's interface."""

from textenv.agents.actor_critic import Critic
from textenv.agents.ppo import PPO
from textenv.agents.schedule import Schedule
from textenv.lm.sampling import Sampling

__all__ = ["PPO", "Critic", "Sampling", "Schedule"]
