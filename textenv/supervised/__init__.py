"""Trainers that learn from a fixed data set: a supervised start, a reward model, and DPO."""

from textenv.supervised.dpo import DPO
from textenv.supervised.reward import RewardTrainer
from textenv.supervised.sft import SFT

__all__ = ["DPO", "SFT", "RewardTrainer"]
