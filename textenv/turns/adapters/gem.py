"""GEM's games and question sets (https://github.com/axon-rl/gem)."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from textenv.errors import require, require_choice
from textenv.turns.adapters.generators import PrivateGenerators
from textenv.turns.adapters.libraries import library


def from_gem(env_id: str, **kwargs: Any) -> Callable[[], "GemEnvironment"]:
    """Turns one of GEM's envs into an `environment`.

    :param env_id: An id in GEM's registry, such as `game:GuessTheNumber-v0-easy`.
    :param kwargs: Passed to `gem.make`.
    """
    require_choice("GEM env", env_id, _gem().envs.registration.ENV_REGISTRY)
    return functools.partial(GemEnvironment, env_id, kwargs)


class GemEnvironment:
    def __init__(self, env_id: str, kwargs: dict[str, Any]) -> None:
        gem = _gem()
        self.env_id = env_id
        self.end_marker = gem.utils.constants.TERMINAL_STATE
        # Every row is built from the same draws, so that the episode's seed alone tells them apart.
        self.generators = PrivateGenerators(0)
        with self.generators.as_global():
            self.game = gem.make(env_id, **kwargs)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[str, dict]:
        require(not options, f"GEM's {self.env_id} sets its own problems, so leave out prompts.")
        if hasattr(self.game, "idx"):
            # The `rg:` envs count their resets, and change their questions when the count reaches `size`.
            self.game.idx = 0
        self.generators = PrivateGenerators(seed)
        with self.generators.as_global():
            text, info = self.game.reset(seed=self.generators.seed)
        require(isinstance(text, str), f"GEM's {self.env_id} shows more than text, which is not supported.")
        return _framed(text, info), info

    def step(self, text: str) -> tuple[str, float, bool, bool, dict]:
        with self.generators.as_global():
            reply, reward, terminated, truncated, info = self.game.step(text)
        reply = reply.replace(self.end_marker, "") if terminated or truncated else _framed(reply, info)
        return reply, float(reward), bool(terminated), bool(truncated), info

    def close(self) -> None:
        if hasattr(self.game, "close"):
            self.game.close()


def _framed(text: str, info: dict) -> str:
    """Many games show their board only in the suffix."""
    parts = [info.get("prefix"), text, info.get("suffix")]
    return "\n".join(part.strip("\n") for part in parts if part)


def _gem() -> ModuleType:
    library("gem.utils.constants", "gem-llm", "from_gem")
    return library("gem", "gem-llm", "from_gem")
