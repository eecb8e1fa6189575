"""What is measured of an episode of turns, in training, validation and evaluation alike."""

import typing
from collections.abc import Sequence

import numpy as np
from stable_baselines3.common.logger import Logger

from textenv.core.stop_rules import FinishReason
from textenv.envs.info import EpisodeInfo

ENDINGS = tuple(f"endings/{reason}" for reason in typing.get_args(FinishReason))


def turn_measures(info: EpisodeInfo) -> dict[str, float]:
    """Counts, and 1 or 0 for each way to end. An episode that is not of turns has none."""
    if "turns" not in info:
        return {}
    return {
        "turns": info["turns"],
        "capped_turns": info["capped_turns"],
        "tool_calls": info["tool_calls"],
        "failed_tool_calls": info["failed_tool_calls"],
        **{name: name == f"endings/{info['finish_reason']}" for name in ENDINGS},
    }


def mean_turn_measures(infos: Sequence[EpisodeInfo]) -> dict[str, float]:
    """Pass the skipped episodes too, or an environment's failures would be missing from the endings."""
    rows = list(filter(None, map(turn_measures, infos)))
    return {name: float(np.mean([row[name] for row in rows])) for name in rows[0]} if rows else {}


def record_turns(logger: Logger, infos: Sequence[EpisodeInfo]) -> None:
    for name, mean in mean_turn_measures(infos).items():
        # A curve needs its zeros, and a terminal does not.
        logger.record(f"rollout/{name}", mean, exclude=None if mean else ("stdout", "log"))
