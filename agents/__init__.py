"""Reinforcement-learning algorithms for language models, with Stable-Baselines3's interface."""

from textenv.agents.a2c import A2C
from textenv.agents.agent import Agent
from textenv.agents.aim import AllEpisodes
from textenv.agents.critic import Critic
from textenv.agents.distill import Distill
from textenv.agents.grpo import GRPO
from textenv.agents.nlpo import NLPO
from textenv.agents.policy_gradient import Outputs, PolicyGradient
from textenv.agents.ppo import PPO
from textenv.agents.pretraining import PretrainMix
from textenv.agents.quark import Quark
from textenv.agents.rloo import RLOO
from textenv.agents.self_play import SelfPlay
from textenv.lm.adapters import LoRA
from textenv.rollouts.rollout import Rollout
from textenv.sampling.distribution import Sampling
from textenv.training.options import Adam, Schedule

__all__ = [
    "A2C",
    "GRPO",
    "NLPO",
    "PPO",
    "RLOO",
    "Adam",
    "Agent",
    "AllEpisodes",
    "Critic",
    "Distill",
    "LoRA",
    "Outputs",
    "PolicyGradient",
    "PretrainMix",
    "Quark",
    "Rollout",
    "Sampling",
    "Schedule",
    "SelfPlay",
]
