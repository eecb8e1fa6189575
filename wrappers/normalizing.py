"""Brings scores to a steady scale, from the whole history of a run."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from textenv import distributed
from textenv.envs.batch import is_skipped
from textenv.envs.stack import find
from textenv.errors import require
from textenv.wrappers.final_reward import Ending, Settlement, Settles
from textenv.wrappers.kl_penalty import KLCharge

# A spread below this is rounding, and dividing by it would blow the reward up.
MIN_SPREAD = 1e-6


class Normalizing(Settles):
    """Changes the last reward of each scored episode, as PPO-max does. `info["score"]` stays as it was.

    The mean and the sample standard deviation are over every such reward so far, this step's included.
    Gymnasium's `NormalizeReward` differs: it tracks discounted returns, token by token.

    :param center: subtract the mean
    :param scale: divide by the standard deviation, once there is one
    :param clip: then limit the reward to this, either way
    """

    def __init__(self, env: Any, center: bool = True, scale: bool = True, clip: float | None = 10.0) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        require(not find(env, KLCharge), "Put NormalizeScore inside KLPenalty: the KL term is never scaled.")
        require(
            clip is None or clip > 0, f"clip must be above 0, or None, not {clip}: 0 would erase every score."
        )
        self.center, self.scale, self.clip = center, scale, clip
        self.count, self.mean, self.squares = 0, 0.0, 0.0

    def settle(self, endings: Sequence[Ending]) -> list[Settlement]:
        for reward in distributed.gathered(
            [float(ending.reward) for ending in endings if _is_scored(ending)]
        ):
            self.count += 1
            distance = reward - self.mean
            self.mean += distance / self.count
            self.squares += distance * (reward - self.mean)
        return [Settlement(self._changed(e.reward) if _is_scored(e) else e.reward, {}) for e in endings]

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "mean": self.mean, "squares": self.squares}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.count, self.mean, self.squares = state["count"], state["mean"], state["squares"]

    def _changed(self, reward: float) -> float:
        spread = math.sqrt(self.squares / max(1, self.count - 1))
        reward -= self.mean if self.center else 0
        reward /= spread if self.scale and spread > MIN_SPREAD * max(1, abs(self.mean)) else 1
        return float(reward if self.clip is None else np.clip(reward, -self.clip, self.clip))


def _is_scored(ending: Ending) -> bool:
    return "score" in ending.info and not is_skipped(ending.info)
