"""Text generation as a Gymnasium env, single and batched. One step is one token."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from textenv.config.options import check_options
from textenv.core.episode import Observation
from textenv.core.prompt_format import PromptFormat
from textenv.core.stop_rules import Sample, StopRules
from textenv.envs.batch import Batch
from textenv.envs.task import Task
from textenv.errors import InputError, require, require_count, unknown
from textenv.lm.loading import Tokenizer
from textenv.registry import env_ids
from textenv.scorers.elo import EloTournament

RESET_OPTIONS = (
    "asynchronous",
    "prompt",
    "group_size",
    "lockstep",
    "refill",
    "reset_mask",
    "rollout",
    "share",
)


class SharedArguments(dict[str, Any]):
    """Gymnasium deep-copies specs, and their arguments may hold loaded models."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "SharedArguments":
        return SharedArguments(self)


class Visitable:
    def visit(self, function: Callable[[Any], Any]) -> Any:
        """Returns `function(self)`. Through `call` or `env_method`, that reaches a row in another process."""
        return function(self)


class TextEnvBase(Visitable):
    np_random: np.random.Generator
    _spec: EnvSpec | None = None

    def __init__(self, task: Task, rows: int, render_mode: str | None) -> None:
        # SB3 asks every env that it makes for "rgb_array".
        if render_mode not in (None, "ansi", "rgb_array"):
            raise unknown("render_mode", str(render_mode), ["ansi"])
        self.render_mode = render_mode and "ansi"
        self._batch = Batch(task, rows)

    @property
    def spec(self) -> EnvSpec | None:
        return self._spec

    @spec.setter
    def spec(self, spec: EnvSpec | None) -> None:
        self._spec = spec and dataclasses.replace(spec, kwargs=SharedArguments(spec.kwargs))

    @property
    def task(self) -> Task:
        return self._batch.task

    @property
    def rules(self) -> StopRules:
        return self.task.rules

    @property
    def prompt_format(self) -> PromptFormat:
        return self.task.prompt_format

    @property
    def tokenizer(self) -> Tokenizer:
        return self.task.rules.tokenizer

    @property
    def row(self) -> tuple[int, int]:
        """For a single env in an agent's vector env: its row, and the number of rows."""
        return self._batch.dealer.row

    @row.setter
    def row(self, row: tuple[int, int]) -> None:
        self._batch.dealer.row = row

    def samples_so_far(self) -> list[Sample]:
        """Returns what the scorers would get for each row, if its token budget ended here."""
        return [episode.sample() for _, episode in sorted(self._batch.episodes.items())]

    def state_dict(self) -> dict[str, Any]:
        """Returns the place in the prompts, as JSON values."""
        random = self.np_random.bit_generator.state
        return self._batch.dealer.state_dict() | {
            "random": random,
            "reward_versions": self.task.reward_versions(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.np_random.bit_generator.state = state["random"]
        self.task.resume_rewards(state["reward_versions"])
        self._batch.dealer.load_state_dict(state)

    def _prepare_reset(self, seed: int | None, options: Mapping[str, Any]) -> None:
        for name in options.keys() - RESET_OPTIONS:
            raise unknown("reset option", name, RESET_OPTIONS)
        if seed is not None:
            self._batch.dealer.restart(seed)


class TextGenEnv(TextEnvBase, gym.Env[Observation, Any]):
    """Holds no model, and never re-tokenises what was sampled.

    - Action: a token id.
    - Observation: `input_ids` and `attention_mask` of the left-padded prompt and the completion so far.
    - Reward: 0 until the last step, then the score.
    - Endings: a stop token, a stop string and the token budget are all `terminated`. The text was scored,
      so nothing is left to bootstrap. Only an episode that a scorer skipped is `truncated`.

    With turns, the step that ends one pays that turn's reward, and its observation is the next context.
    """

    metadata = {"render_modes": ["ansi"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, task: Task, render_mode: str | None = None) -> None:
        require(
            not any(isinstance(scorer, EloTournament) for scorer in task.scorers.scorers.values()),
            "A single env cannot form a tournament: it scores one text at a time. Make the env with "
            "gym.make_vec(id, num_envs=32, ...), or score against a fixed text with FixedOpponent.",
        )
        super().__init__(task, 1, render_mode)
        self.action_space = self._batch.action_space
        self.observation_space = self._batch.observation_space  # type: ignore[assignment]
        self._running = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        self._prepare_reset(seed, options or {})
        super().reset(seed=seed)
        [info] = self._batch.start([0], self.np_random, options or {})
        self._running = True
        return self._batch.observe_row(0), dict(info)

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        if not self._running:
            raise gym.error.ResetNeeded("The episode has ended or has not begun. Call reset() before step().")
        [token] = self._batch.read_actions(action)
        if self._batch.act(0, token):
            return self._batch.observe_row(0), 0.0, False, False, dict(self._batch.row_info(0))
        if rewards := self._batch.take_replies(self._batch.waiting):
            return self._batch.observe_row(0), rewards[0], False, False, dict(self._batch.row_info(0))
        self._running = False
        reward, terminated, info = self._batch.finish([0])[0]
        return self._batch.observe_row(0), reward, terminated, not terminated, dict(info)

    def close(self) -> None:
        self._batch.close()

    def render(self) -> Any:
        """The text so far."""
        return self._batch.render(0)


# Under "refill", ended groups wait until they are this share of the rows, so that scorers still get batches.
MIN_SCORED_SHARE = 1 / 8


class TextGenVectorEnv(TextEnvBase, VectorEnv[Observation, Any, np.ndarray]):
    """`TextGenEnv` in `num_envs` rows.

    After `reset(options={"lockstep": True})`, each row's last transition is held back until every row has
    reached its own, so the batch is scored in one call. A held row ignores its actions. `info["active"]`
    marks the real transitions: it is False while a row is held, and on a step spent on an autoreset.

    A row that ends a turn is held likewise, until every row has ended its own. Its reply is made meanwhile, and
    `info["waiting"]` marks it.

    With the option "refill" besides, a group is scored once its own rows have ended, and they then stand idle
    until they are reset with `reset_mask`. With "asynchronous", a row goes on as soon as its own reply has come.
    """

    def __init__(
        self,
        task: Task,
        num_envs: int = 1,
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        render_mode: str | None = None,
    ) -> None:
        require_count(num_envs=num_envs)
        super().__init__(task, num_envs, render_mode)
        self.num_envs = num_envs
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self.metadata = {"render_modes": ["ansi"], "autoreset_mode": self.autoreset_mode}
        self.single_action_space = self._batch.action_space
        self.single_observation_space = self._batch.observation_space
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self._begun = np.zeros(num_envs, dtype=bool)
        self._ended = np.zeros(num_envs, dtype=bool)
        self._lockstep = False
        self._is_asynchronous = False
        # Under "refill", the rows of a group.
        self._refilled_together: int | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        options = options or {}
        self._prepare_reset(seed, options)
        super().reset(seed=seed)
        self.closed = False  # Or Gymnasium would skip the `close` of the environments that this makes.
        chosen = np.asarray(options.get("reset_mask", np.ones(self.num_envs, dtype=bool)))
        is_mask = chosen.shape == (self.num_envs,) and chosen.dtype == bool
        require(is_mask, f"reset_mask must be {self.num_envs} booleans.")
        if "lockstep" in options or "reset_mask" not in options:
            self._lockstep = options.get("lockstep", False)
            self._is_asynchronous = self._lockstep and options.get("asynchronous", False)
            size = options.get("group_size", self.task.group_size)
            self._refilled_together = size if self._lockstep and options.get("refill") else None
        info = self._start(np.flatnonzero(chosen).tolist(), options, {})
        return self._batch.observe(self._lockstep), info | self._batch.rows_info()

    def step(self, actions: Any) -> tuple[Observation, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        batch = self._batch
        mode = None if self._refilled_together else self.autoreset_mode
        needs_reset = self._ended.any() and mode != AutoresetMode.NEXT_STEP if mode else self._ended.all()
        if needs_reset or not self._begun.all():
            rows = np.flatnonzero(~self._begun | self._ended).tolist()
            raise gym.error.ResetNeeded(
                f"Rows {rows} have ended or have not begun. Call reset() before step()."
            )
        active = np.zeros(self.num_envs, dtype=bool)
        tokens = batch.read_actions(actions)
        for row in np.flatnonzero(~self._ended).tolist():
            if row not in batch.held:
                active[row] = batch.act(row, tokens[row])

        rewards = np.zeros(self.num_envs)
        terminated, truncated = np.zeros((2, self.num_envs), dtype=bool)
        info = self._start(np.flatnonzero(self._ended).tolist() if mode else [], {}, {})
        for row, reward in batch.take_replies(self._rows_to_answer(active)).items():
            rewards[row], active[row] = reward, True
        if ending_rows := self._rows_to_end(active):
            self._ended[ending_rows] = True
            for row, ending in batch.finish(ending_rows).items():
                rewards[row], active[row] = ending.reward, True
                terminated[row], truncated[row] = ending.terminated, not ending.terminated
                added: dict[str, Any] = dict(ending.info)
                if mode == AutoresetMode.SAME_STEP:
                    added = {"final_obs": batch.observe_row(row), "final_info": added}
                info = self._add_info(info, added, row)
            if mode == AutoresetMode.SAME_STEP:
                info = self._start(ending_rows, {}, info)
        info |= {"active": active, "_active": np.ones_like(active)}
        if waiting := batch.waiting:
            info |= {"waiting": np.isin(range(self.num_envs), waiting), "_waiting": np.ones_like(active)}
        return batch.observe(self._lockstep), rewards, terminated, truncated, info | batch.rows_info()

    def close_extras(self, **kwargs: Any) -> None:
        self._batch.close()

    def render(self) -> Any:
        """Each row's text so far."""
        return tuple(self._batch.render(row) for row in range(self.num_envs))

    def _rows_to_answer(self, active: np.ndarray) -> list[int]:
        """Returns the waiting rows whose replies are read in this step."""
        if self._is_asynchronous:
            return self._batch.answered_rows(at_least_one=not active.any())
        return [] if self._lockstep and active.any() else self._batch.waiting

    def _rows_to_end(self, active: np.ndarray) -> list[int]:
        """Returns the held rows that have no turn left, and need not wait for others."""
        if not (over := sorted(self._batch.held.keys() - self._batch.waiting)):
            return []
        if not (self._lockstep and (active.any() or self._batch.waiting)):
            return over
        if (size := self._refilled_together) is None:
            return []
        counts = Counter(row // size for row in over)
        whole = [row for row in over if counts[row // size] == size]
        return whole if len(whole) >= MIN_SCORED_SHARE * self.num_envs else []

    def _start(self, rows: Sequence[int], options: dict[str, Any], info: dict[str, Any]) -> dict[str, Any]:
        if not rows:
            return info
        for row, first_info in zip(rows, self._batch.start(rows, self.np_random, options), strict=True):
            self._begun[row], self._ended[row] = True, False
            info = self._add_info(info, dict(first_info), row)
        return info


@dataclass(frozen=True)
class EntryPoint:
    """`gym.make` calls it without `num_envs`, and `gym.make_vec` with."""

    task_class: type[Task]

    def __call__(
        self, num_envs: int | None = None, render_mode: str | None = None, **options: Any
    ) -> TextGenEnv | TextGenVectorEnv:
        mode = AutoresetMode.NEXT_STEP
        if num_envs is not None:
            mode = options.pop("autoreset_mode", mode)
        check_options(self.task_class, options)
        task = self.task_class(**options)
        if num_envs is None:
            return TextGenEnv(task, render_mode)
        return TextGenVectorEnv(task, num_envs, mode, render_mode)


def task_class(env_id: str) -> type[Task]:
    """Returns the class behind one of our ids, or behind one that was registered with an `EntryPoint`."""
    spec = gym.registry.get(env_id.removeprefix("textenv:"))
    if spec is None:
        raise unknown("env id", env_id, env_ids())
    make = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
    if not isinstance(make, EntryPoint):
        raise InputError(f"{env_id} is not a textenv task.")
    return make.task_class
