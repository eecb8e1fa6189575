"""A scorer, judge or reference with `device="auto"` goes where the agent is that is being scored.

It may lie anywhere, even inside a user's function, so it asks each time that it is used.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

# No context variable: rollouts and scorers may run in other threads.
_agents: list[torch.device] = []


@contextmanager
def agent_on(device: torch.device) -> Iterator[None]:
    _agents.append(device)
    try:
        yield
    finally:
        _agents.remove(device)


def chosen(device: str | torch.device) -> str | torch.device:
    """In place of "auto", the agent's device, if one is at work."""
    return _agents[-1] if device == "auto" and _agents else device


def is_free(model: nn.Module, device: str | torch.device) -> bool:
    """Whether nobody chose a device: neither by an option, nor by putting the model on a GPU."""
    return device == "auto" and all(weight.is_cpu for weight in model.parameters())


def follow(model: nn.Module) -> None:
    """It stays there afterwards."""
    if _agents and next(model.parameters()).device != _agents[-1]:
        model.to(_agents[-1])
