"""Text generation as a Gymnasium env: one step is one token."""

from typing import Any

import gymnasium as gym

from textenv.envs.batch import EpisodeBatch, PromptOrder, TextEnvBase, check_render_mode
from textenv.envs.info import Observation, is_skipped
from textenv.envs.task import Task
from textenv.errors import require
from textenv.scorers.elo import EloTournament


class TextGenEnv(TextEnvBase, gym.Env[Observation, Any]):
    """Holds no model, and never re-tokenises what was sampled.

    - Action: a token id.
    - Observation: `input_ids` and `attention_mask` of the left-padded prompt and the completion so far.
    - Reward: 0 until the last step, then the score.
    - Endings: a stop token, a stop string and the token budget are all `terminated`. The text was scored,
      so nothing is left to bootstrap. Only an episode that a scorer skipped is `truncated`.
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
        self._episodes = EpisodeBatch(task, rows=1)
        self.action_space = self._episodes.action_space
        self.observation_space = self._episodes.observation_space  # type: ignore[assignment]
        self._running = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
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
        reason = self._episodes.finish_reason(0, token)
        self._episodes.append(0, token)
        if reason is None:
            return self._episodes.observe(0), 0.0, False, False, {}
        self._running = False
        [info] = self._episodes.score({0: reason})
        skipped = is_skipped(info)
        return self._episodes.observe(0), 0.0 if skipped else info["score"], not skipped, skipped, dict(info)

    def render(self) -> Any:
        """The text so far."""
        return self._episodes.render(0)
