"""The batched env: many texts a step, and one scorer call for all that end together."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from textenv.envs.batch import PromptOrder, TextEnvBase, check_render_mode, check_reset_options
from textenv.envs.info import Observation
from textenv.envs.task import Task
from textenv.envs.turn_batch import batch_for
from textenv.errors import require, require_count


class TextGenVectorEnv(TextEnvBase, VectorEnv[Observation, Any, np.ndarray]):
    """`TextGenEnv` in `num_envs` rows.

    After `reset(options={"lockstep": True})`, each row's last transition is held back until every row has
    reached its own, so the batch is scored in one call. A held row ignores its actions. `info["active"]`
    marks the real transitions: it is False while a row is held, and on a step spent on an autoreset.

    A row that ends a turn is held likewise, until every row has ended its own. Its reply is made meanwhile, and
    `info["waiting"]` marks it.
    """

    state_key = "TextGenVectorEnv"

    def __init__(
        self,
        task: Task,
        num_envs: int = 1,
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        render_mode: str | None = None,
    ) -> None:
        require_count(num_envs=num_envs)
        check_render_mode(render_mode)
        self.num_envs = num_envs
        self.render_mode = render_mode and "ansi"
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self.metadata = {"render_modes": ["ansi"], "autoreset_mode": self.autoreset_mode}
        self._episodes = batch_for(task, num_envs)
        self.single_action_space = self._episodes.action_space
        self.single_observation_space = self._episodes.observation_space
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self._begun = np.zeros(num_envs, dtype=bool)
        self._ended = np.zeros(num_envs, dtype=bool)
        self._lockstep = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self.closed = False  # Or Gymnasium would skip the `close` of the environments that this makes.
        if seed is not None:
            self._episodes.order = PromptOrder()
        options = options or {}
        check_reset_options(options)
        chosen = np.asarray(options.get("reset_mask", np.ones(self.num_envs, dtype=bool)))
        is_mask = chosen.shape == (self.num_envs,) and chosen.dtype == bool
        require(is_mask, f"reset_mask must be {self.num_envs} booleans.")
        self._lockstep = options.get("lockstep", self._lockstep and "reset_mask" in options)
        info = self._start(np.flatnonzero(chosen).tolist(), options, {})
        return self._episodes.observe(), info

    def step(self, actions: Any) -> tuple[Observation, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        if not self._begun.all() or (self._ended.any() and self.autoreset_mode != AutoresetMode.NEXT_STEP):
            rows = np.flatnonzero(~self._begun | self._ended).tolist()
            raise gym.error.ResetNeeded(
                f"Rows {rows} have ended or have not begun. Call reset() before step()."
            )
        tokens = self._episodes.read_actions(actions)
        restarting = np.flatnonzero(self._ended).tolist()
        active = np.zeros(self.num_envs, dtype=bool)
        held = set(self._episodes.held)
        for row, token in enumerate(tokens):
            if not self._ended[row] and row not in held:
                active[row] = self._episodes.act(row, token)

        rewards = np.zeros(self.num_envs)
        terminated, truncated = np.zeros((2, self.num_envs), dtype=bool)
        info = self._start(restarting, {}, {})
        if not (self._lockstep and active.any()):
            for row, reward in self._episodes.take_replies().items():
                rewards[row], active[row] = reward, True
        if self._episodes.held and not (self._lockstep and active.any()):
            self._ended[self._episodes.held] = True
            for row, ending in self._episodes.finish().items():
                rewards[row], active[row] = ending.reward, True
                terminated[row], truncated[row] = ending.terminated, not ending.terminated
                added: dict[str, Any] = dict(ending.info)
                if self.autoreset_mode == AutoresetMode.SAME_STEP:
                    added = {"final_obs": self._episodes.observe(row), "final_info": added}
                info = self._add_info(info, added, row)
            if self.autoreset_mode == AutoresetMode.SAME_STEP:
                info = self._start(np.flatnonzero(terminated | truncated).tolist(), {}, info)
        info |= {"active": active, "_active": np.ones_like(active)}
        if waiting := self._episodes.waiting:
            info |= {"waiting": np.isin(range(self.num_envs), waiting), "_waiting": np.ones_like(active)}
        return self._episodes.observe(), rewards, terminated, truncated, info

    def close_extras(self, **kwargs: Any) -> None:
        self._episodes.close()

    def render(self) -> Any:
        """Each row's text so far."""
        return tuple(self._episodes.render(row) for row in range(self.num_envs))

    def _start(self, rows: Sequence[int], options: dict[str, Any], info: dict[str, Any]) -> dict[str, Any]:
        if not rows:
            return info
        for row, first_info in zip(rows, self._episodes.start(rows, self.np_random, options), strict=True):
            self._begun[row], self._ended[row] = True, False
            info = self._add_info(info, dict(first_info), row)
        return info
