"""Text generation as a Gymnasium env: one step is one token."""

from typing import Any

import gymnasium as gym

from textenv.envs.batch import PromptOrder, TextEnvBase, check_render_mode, check_reset_options
from textenv.envs.info import Observation
from textenv.envs.task import Task
from textenv.envs.turn_batch import batch_for
from textenv.errors import require
from textenv.scorers.elo import EloTournament


class TextGenEnv(TextEnvBase, gym.Env[Observation, Any]):
    """Holds no model, and never re-tokenises what was sampled.

    - Action: a token id.
    - Observation: `input_ids` and `attention_mask` of the left-padded prompt and the completion so far.
    - Reward: 0 until the last step, then the score.
    - Endings: a stop token, a stop string and the token budget are all `terminated`. The text was scored,
      so nothing is left to bootstrap. Only an episode that a scorer skipped is `truncated`.

    With turns, the step that ends one also adds the reply to the observation, and pays that turn's reward.
    """

    metadata = {"render_modes": ["ansi"], "render_fps": 10}  # noqa: RUF012
    state_key = "TextGenEnv"

    def __init__(self, task: Task, render_mode: str | None = None) -> None:
        check_render_mode(render_mode)
        require(
            not any(isinstance(scorer, EloTournament) for scorer in task.scorers.scorers.values()),
            "A single env cannot form a tournament: it scores one text at a time. Make the env with "
            "gym.make_vec(id, num_envs=32, ...), or score against a fixed text with FixedOpponent.",
        )
        self.render_mode = render_mode and "ansi"
        self._episodes = batch_for(task, rows=1)
        self.action_space = self._episodes.action_space
        self.observation_space = self._episodes.observation_space  # type: ignore[assignment]
        self._running = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        check_reset_options(options or {})
        super().reset(seed=seed)
        if seed is not None:
            self._episodes.order = PromptOrder()
        [info] = self._episodes.start([0], self.np_random, options or {})
        self._running = True
        return self._episodes.observe(0), dict(info)

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        if not self._running:
            raise gym.error.ResetNeeded("The episode has ended or has not begun. Call reset() before step().")
        [token] = self._episodes.read_actions(action)
        if self._episodes.act(0, token):
            return self._episodes.observe(0), 0.0, False, False, {}
        if rewards := self._episodes.take_replies():
            return self._episodes.observe(0), rewards[0], False, False, {}
        self._running = False
        reward, terminated, info = self._episodes.finish()[0]
        return self._episodes.observe(0), reward, terminated, not terminated, dict(info)

    def close(self) -> None:
        self._episodes.close()

    def render(self) -> Any:
        """The text so far."""
        return self._episodes.render(0)
