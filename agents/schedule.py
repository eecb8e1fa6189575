"""How the learning rate changes over a run."""

from dataclasses import dataclass
from typing import Literal

from textenv.errors import require


@dataclass(frozen=True)
class Schedule:
    """Multiplies `learning_rate`. Unlike a function, it can be written in YAML and kept in a checkpoint.

    :param warmup_steps: optimiser steps over which the rate rises evenly to its full value
    :param decay: "linear" falls to 0 at `total_timesteps`
    """

    warmup_steps: int = 0
    decay: Literal["none", "linear"] = "none"

    def __post_init__(self) -> None:
        require(self.warmup_steps >= 0, f"warmup_steps must be at least 0, not {self.warmup_steps}.")
        require(self.decay in ("none", "linear"), f"decay must be 'none' or 'linear', not {self.decay!r}.")

    def factor(self, steps_taken: int, progress_remaining: float) -> float:
        warmth = min(1.0, (steps_taken + 1) / max(1, self.warmup_steps))
        return warmth * (progress_remaining if self.decay == "linear" else 1.0)
