"""The wrappers for a single env."""

from typing import Any

import gymnasium as gym

from textenv.wrappers.action_mask import ActionMaskBase
from textenv.wrappers.final_reward import FinalRewardWrapper
from textenv.wrappers.kl_penalty import KLPenaltyBase
from textenv.wrappers.normalizing import NormalizeScoreBase
from textenv.wrappers.scoring import ScoreBase


class Score(ScoreBase, FinalRewardWrapper):
    __doc__ = ScoreBase.__doc__


class NormalizeScore(NormalizeScoreBase, FinalRewardWrapper):
    __doc__ = NormalizeScoreBase.__doc__
    state_key = "NormalizeScore"

    def step(self, action: Any) -> Any:
        return self._counted(super().step(action))


class KLPenalty(KLPenaltyBase, FinalRewardWrapper):
    __doc__ = KLPenaltyBase.__doc__
    state_key = "KLPenalty"


class ActionMask(ActionMaskBase, gym.Wrapper[Any, Any, Any, Any]):
    __doc__ = ActionMaskBase.__doc__
