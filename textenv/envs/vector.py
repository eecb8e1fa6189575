"""The batched env: many texts a step, and one scorer call for all that end together."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from textenv.core.stop_rules import FinishReason
from textenv.envs.batch import EpisodeBatch, PromptOrder, TextEnvBase, check_render_mode
from textenv.envs.info import EpisodeInfo, Observation, is_skipped
from textenv.envs.task import Task
from textenv.errors import require, require_count


class TextGenVectorEnv(TextEnvBase, VectorEnv[Observation, Any, np.ndarray]):
    """`TextGenEnv` in `num_envs` rows.

    After `reset(options={"lockstep": True})`, each row's last transition is held back until every row has
    reached its own, so the batch is scored in one call. A held row ignores its actions. `info["active"]`
    marks the real transitions: it is False while a row is held, and on a step spent on an autoreset.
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
        self._episodes = EpisodeBatch(task, num_envs)
        self.single_action_space = self._episodes.action_space
        self.single_observation_space = self._episodes.observation_space
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self._begun = np.zeros(num_envs, dtype=bool)
        self._ended = np.zeros(num_envs, dtype=bool)
        self._lockstep = False
        self._held: dict[int, tuple[int, FinishReason]] = {}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None:
            self._episodes.order = PromptOrder()
        options = options or {}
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
        for row, token in enumerate(tokens):
            if self._ended[row] or row in self._held:
                continue
            if reason := self._episodes.finish_reason(row, token):
                self._held[row] = token, reason
            else:
                self._episodes.append(row, token)
                active[row] = True

        rewards = np.zeros(self.num_envs)
        ended, skipped = np.zeros((2, self.num_envs), dtype=bool)
        info = self._start(restarting, {}, {})
        if self._held and not (self._lockstep and active.any()):
            for row, last_info in self._release().items():
                ended[row] = active[row] = True
                skipped[row] = is_skipped(last_info)
                rewards[row] = 0.0 if skipped[row] else last_info["score"]
                added = dict(last_info)
                if self.autoreset_mode == AutoresetMode.SAME_STEP:
                    added = {"final_obs": self._episodes.observe(row), "final_info": added}
                info = self._add_info(info, added, row)
            if self.autoreset_mode == AutoresetMode.SAME_STEP:
                info = self._start(np.flatnonzero(ended).tolist(), {}, info)
        info |= {"active": active, "_active": np.ones_like(active)}
        return self._episodes.observe(), rewards, ended & ~skipped, skipped.copy(), info

    def render(self) -> Any:
        """Each row's text so far."""
        return tuple(self._episodes.render(row) for row in range(self.num_envs))

    def _start(self, rows: Sequence[int], options: dict[str, Any], info: dict[str, Any]) -> dict[str, Any]:
        for row, first_info in zip(rows, self._episodes.start(rows, self.np_random, options), strict=True):
            self._begun[row], self._ended[row] = True, False
            self._held.pop(row, None)
            info = self._add_info(info, dict(first_info), row)
        return info

    def _release(self) -> dict[int, EpisodeInfo]:
        held = dict(sorted(self._held.items()))
        self._held = {}
        for row, (token, _) in held.items():
            self._episodes.append(row, token)
            self._ended[row] = True
        infos = self._episodes.score({row: reason for row, (_, reason) in held.items()})
        return dict(zip(held, infos, strict=True))
