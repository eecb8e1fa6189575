"""`TextGen-Guess-v0`: find a number from 1 to 9 in four guesses, told higher or lower."""

import random
import re
from typing import Any

from textenv.config.options import option
from textenv.envs.turns_task import TurnsTask
from textenv.turns.session import Factory

__all__ = ["Guess"]


class Guess:
    """Pays 1 for the right number. A guess is the first number in a turn."""

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        self.secret = random.Random(seed).randint(1, 9)
        return "Guess my number, from 1 to 9.", {}

    def step(self, text: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if not (number := re.search(r"\d{1,9}", text)):
            return "Say a number.", 0.0, False, False, {}
        guess = int(number[0])
        if guess == self.secret:
            return "Right.", 1.0, True, False, {}
        return "Higher." if guess < self.secret else "Lower.", 0.0, False, False, {}


class GuessTask(TurnsTask):
    """Find a number from 1 to 9 in four guesses, told higher or lower.

    Four different guesses that ignore the hints win 44% of games, and halving wins them all.
    """

    fixed_options = (*TurnsTask.fixed_options, "environment", "environment_factory")
    environment: Factory | None = option(Guess)
    system_prompt: str | None = option("Answer with one digit.")
    max_new_tokens: int = option(8)
    max_turns: int = option(4)
