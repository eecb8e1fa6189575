"""How the learning rate changes over a run."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from textenv.errors import require, require_choice

Decay = Literal["none", "linear", "cosine", "inverse_sqrt"]


@dataclass(frozen=True)
class Schedule:
    """Multiplies `learning_rate`. Unlike a function, it can be written in YAML and kept in a checkpoint.

    :param warmup_steps: optimiser steps over which the rate rises evenly to its full value
    :param decay: "linear" and "cosine" fall to 0 at the end of training. After the warm-up, "inverse_sqrt" is
        the root of warmup_steps / step.
    :param warmup_floor: the least share of the rate during the warm-up
    """

    warmup_steps: int = 0
    decay: Decay = "none"
    warmup_floor: float = 0.0

    def __post_init__(self) -> None:
        require(self.warmup_steps >= 0, f"warmup_steps must be at least 0, not {self.warmup_steps}.")
        require_choice("decay", self.decay, get_args(Decay))
        require(0 <= self.warmup_floor <= 1, f"warmup_floor must be from 0 to 1, not {self.warmup_floor}.")
        require(self.warmup_steps or not self.warmup_floor, "warmup_floor needs warmup_steps.")

    def factor(self, steps_taken: int, progress_remaining: float) -> float:
        warmth = (steps_taken + 1) / max(1, self.warmup_steps)
        decays = {
            "none": 1.0,
            "linear": progress_remaining,
            "cosine": (1 - math.cos(math.pi * progress_remaining)) / 2,
            "inverse_sqrt": max(1.0, warmth) ** -0.5,
        }
        return min(1.0, max(self.warmup_floor, warmth)) * decays[self.decay]
