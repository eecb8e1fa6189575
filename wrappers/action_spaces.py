"""Action spaces whose `sample()` gives tokens that the wrappers accept, as checkers and random agents expect."""

from typing import Any

import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete, Space


class RandomTokens(Space[Any]):
    """`ActionMask` sets `allowed`, for the next token, and `allowed_first`, for an episode's first."""

    allowed: np.ndarray | None = None
    allowed_first: np.ndarray | None = None
    last_sample: Any = None
    _was_seeded = False

    def seed(self, seed: int | None = None) -> Any:
        self._was_seeded = seed is not None
        return super().seed(seed)

    def sample(self, mask: Any = None, probability: Any = None) -> Any:
        if mask is None and probability is None and self.allowed is not None:
            allowed = self.allowed
            # Gymnasium's checker seeds the space, samples, and resets the env before it steps.
            if self._was_seeded and (both := allowed & self.allowed_first).any(-1).all():
                allowed = both
            mask = allowed.astype(np.int8) if allowed.ndim == 1 else tuple(allowed.astype(np.int8))
        self._was_seeded = False
        self.last_sample = super().sample(mask, probability)
        return self.last_sample

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as in a vector env or a saved model, would keep a mask that nothing moves on."""
        return vars(self) | {"allowed": None, "allowed_first": None}


class RandomToken(RandomTokens, Discrete[Any]):
    pass


class RandomTokenRows(RandomTokens, MultiDiscrete[Any]):
    pass


def random_tokens(space: Any) -> RandomTokens:
    """The wrappers of one env share one such space."""
    if isinstance(space, RandomTokens):
        return space
    return RandomToken(space.n) if isinstance(space, Discrete) else RandomTokenRows(space.nvec)
