"""The wrappers for a vector env. Each makes one batched call for all the rows that end in a step."""

from typing import Any

import gymnasium as gym

from textenv.wrappers.action_mask import Masking
from textenv.wrappers.final_reward import VectorEndingWrapper
from textenv.wrappers.kl_penalty import KLCharge
from textenv.wrappers.normalizing import Normalizing
from textenv.wrappers.scoring import Scoring

__all__ = ["ActionMask", "KLPenalty", "NormalizeScore", "Score"]


class Score(Scoring, VectorEndingWrapper):
    __doc__ = Scoring.__doc__


class NormalizeScore(Normalizing, VectorEndingWrapper):
    __doc__ = Normalizing.__doc__


class KLPenalty(KLCharge, VectorEndingWrapper):
    __doc__ = KLCharge.__doc__


class ActionMask(Masking, gym.vector.VectorWrapper[Any, Any, Any, Any, Any]):
    __doc__ = Masking.__doc__
