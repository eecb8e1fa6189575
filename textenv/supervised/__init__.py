"""The two steps before reinforcement learning from preferences: a supervised start, and a reward model."""

from textenv.supervised.reward import RewardTrainer
from textenv.supervised.sft import SFT

__all__ = ["SFT", "RewardTrainer"]
