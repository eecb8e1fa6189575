"""Adds scorers to an env."""

from collections.abc import Sequence
from typing import Any

from textenv.envs.batch import PlaysEpisodes, is_skipped
from textenv.envs.stack import find
from textenv.errors import require
from textenv.scorers.weighted import Scorers, WeightedScorers, Weights
from textenv.wrappers.final_reward import Ending, Settlement, Settles


class Scoring(Settles):
    """Adds the weighted scores of the finished text to the last reward and to `info["score"]`.

    Each term is in `info["scores"]`, unweighted. An episode that was cut short from outside is not scored.

    :param scorer: a function, or a list or dict of them
    :param weights: a list or dict; 1 for each by default
    """

    def __init__(self, env: Any, scorer: Scorers, weights: Weights | None = None) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        tasks = [inner.task for inner in find(env, PlaysEpisodes)]
        taken = [name for owner in [*tasks, *find(env, Scoring)] for name in owner.scorers.weights]  # type: ignore[attr-defined]
        self.scorers = WeightedScorers(scorer, weights, taken)
        require(self.scorers.weights, "Score needs at least one scorer.")
        for task in tasks:
            self.scorers.check_columns(task.prompts)

    def settle(self, endings: Sequence[Ending]) -> list[Settlement]:
        samples = [ending.info["sample"] for ending in endings if "sample" in ending.info]
        scored = iter(self.scorers(samples) if samples else [])
        return [
            self._add(ending, next(scored)) if "sample" in ending.info else Settlement(ending.reward, {})
            for ending in endings
        ]

    def _add(self, ending: Ending, terms: dict[str, float]) -> Settlement:
        total = self.scorers.total(terms)
        added = {"score": ending.info["score"] + total, "scores": ending.info.get("scores", {}) | terms}
        return Settlement(0.0 if is_skipped(added) else ending.reward + total, added)
