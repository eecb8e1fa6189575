"""An OpenEnv server with a number game, for with_openenv.py. Needs openenv-core."""

import random
from typing import Any

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_app


class Guess(Action):
    number: int


class Hint(Observation):
    hint: str


class NumberGame(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed: int | None = None, episode_id: str | None = None, **_: Any) -> Hint:
        self.secret = random.Random(seed).randint(1, 9)
        return Hint(hint="Guess my number, from 1 to 9.")

    def step(self, action: Guess, timeout_s: float | None = None, **_: Any) -> Hint:
        if action.number == self.secret:
            return Hint(hint="Right.", reward=1.0, done=True)
        return Hint(hint="Higher." if action.number < self.secret else "Lower.")

    @property
    def state(self) -> State:
        return State()


# Every row of the env holds one session.
app = create_app(NumberGame, Guess, Hint, max_concurrent_envs=64)

if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=8000, log_level="warning")
