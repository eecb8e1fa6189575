"""The wrappers for a vector env. Each makes one batched call for all the rows that end in a step."""

from typing import Any

import gymnasium as gym

from textenv.wrappers.action_mask import ActionMaskBase
from textenv.wrappers.final_reward import VectorFinalRewardWrapper
from textenv.wrappers.kl_penalty import KLPenaltyBase
from textenv.wrappers.normalizing import NormalizeScoreBase
from textenv.wrappers.scoring import ScoreBase

__all__ = ["ActionMask", "FinalRewardWrapper", "KLPenalty", "NormalizeScore", "Score"]

FinalRewardWrapper = VectorFinalRewardWrapper


class Score(ScoreBase, VectorFinalRewardWrapper):
    __doc__ = ScoreBase.__doc__


class NormalizeScore(NormalizeScoreBase, VectorFinalRewardWrapper):
    __doc__ = NormalizeScoreBase.__doc__
    state_key = "NormalizeScore"

    def step(self, actions: Any) -> Any:
        return self._counted(super().step(actions))


class KLPenalty(KLPenaltyBase, VectorFinalRewardWrapper):
    __doc__ = KLPenaltyBase.__doc__
    state_key = "KLPenalty"


class ActionMask(ActionMaskBase, gym.vector.VectorWrapper[Any, Any, Any, Any, Any]):
    __doc__ = ActionMaskBase.__doc__
