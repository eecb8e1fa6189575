"""Wrappers for single envs. Those for vector envs have the same names in `textenv.wrappers.vector`."""

from textenv.wrappers import vector
from textenv.wrappers.final_reward import FinalReward, FinalRewardWrapper, FinalStep
from textenv.wrappers.sb3_vec_env import SB3VecEnv
from textenv.wrappers.single import ActionMask, DenseScore, KLPenalty, NormalizeScore, Score

__all__ = [
    "ActionMask",
    "DenseScore",
    "FinalReward",
    "FinalRewardWrapper",
    "FinalStep",
    "KLPenalty",
    "NormalizeScore",
    "SB3VecEnv",
    "Score",
    "vector",
]
