"""TextArena's one-player games (https://github.com/LeonGuertler/TextArena)."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from textenv.errors import InputError, require, require_choice
from textenv.turns.adapters.generators import PrivateGenerators
from textenv.turns.adapters.libraries import library


def from_textarena(env_id: str, **kwargs: Any) -> Callable[[], "TextArenaEnvironment"]:
    """Turns one of TextArena's one-player games into an `environment`.

    :param env_id: An id in TextArena's registry, such as `GuessTheNumber-v0`.
    :param kwargs: Passed to `textarena.make`.
    """
    require_choice("TextArena game", env_id, _textarena().envs.registration.ENV_REGISTRY)
    environment = functools.partial(TextArenaEnvironment, env_id, kwargs)
    environment().reset(seed=0)  # A game says how many can play it only once it has started.
    return environment


class TextArenaEnvironment:
    def __init__(self, env_id: str, kwargs: dict[str, Any]) -> None:
        self.env_id = env_id
        self.kwargs = kwargs

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[str, dict]:
        require(not options, f"TextArena's {self.env_id} sets its own problems, so leave out prompts.")
        self.generators = PrivateGenerators(seed)
        with self.generators.as_global():
            # A new game each time, because some draw their puzzle as they are made or keep the last one's state.
            self.game = _start(self.env_id, self.kwargs, self.generators.seed)
            return self._news(), {}

    def step(self, text: str) -> tuple[str, float, bool, bool, dict]:
        with self.generators.as_global():
            done, info = self.game.step(text)
            reply = self._news()
            if not done:
                return reply, 0.0, False, False, info
            rewards, players = self.game.close()
        reply = "\n".join(filter(None, [reply, players[0].get("reason")]))
        return reply, float(rewards[0]), True, False, info | players[0]

    def _news(self) -> str:
        """What the game has said since the last turn. Its wrappers would repeat the whole history."""
        textarena = _textarena()
        game = self.game
        while isinstance(game, textarena.Wrapper):
            game = game.env
        _, messages = game.get_observation()
        echo = textarena.ObservationType.PLAYER_ACTION
        # Countdown and two more put an echo's kind in the sender's place.
        return "\n".join(text.strip("\n") for sender, text, kind in messages if echo not in (sender, kind))


def _start(env_id: str, kwargs: dict[str, Any], seed: int) -> Any:
    textarena = _textarena()
    try:
        game = textarena.make(env_id, **kwargs)
    except SyntaxError as error:
        raise InputError(f"TextArena's {env_id} is written for a later Python than this one.") from error
    refusal = f"from_textarena takes one-player games, and {env_id} is for several players."
    try:
        game.reset(num_players=1, seed=seed)
    except (AssertionError, ValueError) as error:
        if "player" not in str(error).lower():
            raise
        raise InputError(refusal) from error
    # Some games for several players do start with one, and then hang or have it play both sides.
    require(isinstance(game.state, textarena.SinglePlayerState), refusal)
    game.state.set_invalid_move = functools.partial(_in_either_order, game.state.set_invalid_move)
    return game


def _in_either_order(set_invalid_move: Callable[..., None], reason: object, reward: object = -1.0) -> None:
    """Countdown and three more swap these in 0.7.4, so they give no reason and pay a sentence as the reward."""
    if isinstance(reward, str):
        reason, reward = reward, reason
    set_invalid_move(reason=reason, reward=reward)


@functools.cache
def _textarena() -> ModuleType:
    return library("textarena", "textarena", "from_textarena")
