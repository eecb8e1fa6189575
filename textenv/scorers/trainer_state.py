"""TRL's `trainer_state`, for a reward that changes as training goes on."""

import functools
import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

NAME = "trainer_state"


class TrainerState(NamedTuple):
    """How far training has come. In an env that no agent trains or validates on, it is the start.

    :param global_step: optimiser steps so far
    :param max_steps: those at the end of the run. Under a budget in tokens, it is an estimate.
    :param epoch: passes over the prompts so far
    """

    global_step: int = 0
    max_steps: int = 1
    epoch: float = 0.0


def is_asked_for(scorer: Callable[..., Any]) -> bool:
    """Whether its code spells that key. Any other scorer's `**kwargs` hold only lists, and it may rely on that."""
    if isinstance(scorer, functools.partial):
        return is_asked_for(scorer.func)
    function = scorer if inspect.isroutine(scorer) else getattr(scorer, "forward", type(scorer).__call__)
    codes = [getattr(each, "__code__", None) for each in (function, inspect.unwrap(function))]
    return any(map(_names_it, codes))


def _names_it(part: object) -> bool:
    if isinstance(part, CodeType):
        return any(map(_names_it, part.co_consts))
    return isinstance(part, str) and part == NAME
