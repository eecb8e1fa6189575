"""The wrappers for a single env."""

from typing import Any

import gymnasium as gym

from textenv.wrappers.action_mask import Masking
from textenv.wrappers.final_reward import EndingWrapper
from textenv.wrappers.kl_penalty import KLCharge
from textenv.wrappers.normalizing import Normalizing
from textenv.wrappers.scoring import Scoring


class Score(Scoring, EndingWrapper):
    __doc__ = Scoring.__doc__


class NormalizeScore(Normalizing, EndingWrapper):
    __doc__ = Normalizing.__doc__


class KLPenalty(KLCharge, EndingWrapper):
    __doc__ = KLCharge.__doc__


class ActionMask(Masking, gym.Wrapper[Any, Any, Any, Any]):
    __doc__ = Masking.__doc__
