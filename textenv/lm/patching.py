"""Changes what some modules compute for the length of one call, leaving the model as it was."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

Forwards = dict[nn.Module, Callable[..., Any]]
# A module, and the name of one of its own weights.
Place = tuple[nn.Module, str]


@contextmanager
def forwards_replaced(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    own = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, previous in own.items():
            if previous is None:
                del vars(module)["forward"]
            else:
                vars(module)["forward"] = previous


@contextmanager
def weights_replaced(weights: Mapping[Place, nn.Parameter | None]) -> Iterator[None]:
    own = {(module, name): module._parameters[name] for module, name in weights}
    for (module, name), weight in weights.items():
        module._parameters[name] = weight
    try:
        yield
    finally:
        for (module, name), weight in own.items():
            module._parameters[name] = weight
