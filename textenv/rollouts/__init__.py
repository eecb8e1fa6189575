"""Plays episodes on an env, and hands them to an algorithm."""

from textenv.rollouts.demonstrations import write_demonstrations
from textenv.rollouts.rollout import Rollout
from textenv.rollouts.source import RolloutSource
from textenv.rollouts.trajectory import Trajectory

__all__ = ["Rollout", "RolloutSource", "Trajectory", "write_demonstrations"]
