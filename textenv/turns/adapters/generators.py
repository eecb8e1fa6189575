"""Gives a game that draws from the global random generators a pair of its own."""

import contextlib
import random
import threading
from collections.abc import Iterator

from numpy.random import MT19937, mtrand

_IN_USE = threading.RLock()


class PrivateGenerators:
    """The states of `random` and `numpy.random` for one episode."""

    def __init__(self, seed: int | None) -> None:
        # Games pass the seed on to `numpy.random.seed`, which takes 32 bits.
        self.seed = random.SystemRandom().getrandbits(32) if seed is None else int(seed) % 2**32
        self._python = random.Random(self.seed).getstate()
        self._numpy = MT19937(self.seed)

    @contextlib.contextmanager
    def as_global(self) -> Iterator[None]:
        """Stands in for the global generators, while every other game waits."""
        with _IN_USE:
            python = random.getstate()
            numpy = mtrand.get_bit_generator()
            # The state also holds a spare normal draw, which changing the generator drops.
            numpy_state = mtrand.get_state(legacy=False)
            random.setstate(self._python)
            mtrand.set_bit_generator(self._numpy)
            try:
                yield
            finally:
                self._python = random.getstate()
                random.setstate(python)
                mtrand.set_bit_generator(numpy)
                mtrand.set_state(numpy_state)
