"""What every algorithm shares: the model, the env, the loop and the optimiser step."""

import dataclasses
import math
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import CallbackList
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import configure_logger

from textenv.agents import checkpoint, generation, saving, state
from textenv.agents.actor import Actor
from textenv.agents.health import HealthCheck
from textenv.agents.logs import ProgressBar, record_episodes
from textenv.agents.playing import Episode, Player
from textenv.agents.policy import TextPolicy
from textenv.agents.rollout import Rollout
from textenv.agents.schedule import Schedule
from textenv.data import PromptSource
from textenv.episodes import PlaysEpisodes
from textenv.errors import InputError, require, unknown
from textenv.lm.loading import ModelSource, check_same_vocabulary, has_tokenizer, pick_device, stop_ids_of
from textenv.lm.model import LanguageModel
from textenv.lm.sampling import Sampling
from textenv.options import as_group, check_options
from textenv.registry import env_ids
from textenv.rules import Rules
from textenv.wrappers.action_mask import Masking
from textenv.wrappers.layers import find, rules_of
from textenv.wrappers.sb3_vec_env import SB3VecEnv, as_vector_env

DEFAULT_ENVS = 32


class Agent(BaseAlgorithm):
    """Trains a language model on whole episodes. A timestep is a generated token.

    :param model: a hub name, a folder or a loaded model, which is then trained in place
    :param env: an id, or an env: single or vector, wrapped or not
    :param tokenizer: by default the model's own
    :param learning_rate: a number, or a function of the share of training that remains
    :param schedule: warm-up and decay of the learning rate
    :param n_envs: rows of the env that is built for an id; 32 by default
    :param n_episodes: episodes in a rollout; by default one for each row of the env
    :param batch_size: episodes in an optimiser step
    :param micro_batch_size: episodes in a forward pass. It changes the memory needed, never the gradient.
    :param trainable_blocks: train only this many top blocks, instead of all weights
    :param max_grad_norm: the gradient is scaled down to this norm
    :param sampling: how tokens are drawn
    :param seed: the same seed gives the same run
    :param device: "auto" takes a GPU if there is one
    :param tensorboard_log: a folder for TensorBoard's curves and sample text
    :param verbose: 1 prints the metrics after each rollout
    """

    policy: TextPolicy  # type: ignore[assignment]

    def __init__(
        self,
        model: ModelSource,
        env: Any,
        *,
        tokenizer: ModelSource | None = None,
        learning_rate: float | Callable[[float], float] = 2e-5,
        schedule: Schedule = Schedule(),
        n_envs: int | None = None,
        n_episodes: int | None = None,
        batch_size: int = 16,
        micro_batch_size: int | None = None,
        trainable_blocks: int | None = None,
        max_grad_norm: float = 1.0,
        sampling: Sampling = Sampling(),
        seed: int | None = None,
        device: str = "auto",
        tensorboard_log: str | None = None,
        verbose: int = 0,
        **unknown_options: Any,
    ) -> None:
        check_options(type(self), unknown_options)
        counts = {"n_episodes": n_episodes, "batch_size": batch_size, "micro_batch_size": micro_batch_size}
        for name, count in counts.items():
            require(count is None or count >= 1, f"{name} must be at least 1, not {count}.")
        require(callable(learning_rate) or 0 <= learning_rate < math.inf, "learning_rate must be at least 0.")
        require(max_grad_norm > 0, f"max_grad_norm must be above 0, not {max_grad_norm}.")
        require(seed is None or seed >= 0, f"seed must be at least 0, not {seed}.")
        super().__init__(
            TextPolicy,  # type: ignore[arg-type]
            None,
            learning_rate,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            device=pick_device(device),
            seed=seed,
        )
        self.n_episodes, self.batch_size, self.micro_batch_size = n_episodes, batch_size, micro_batch_size
        self.trainable_blocks, self.max_grad_norm = trainable_blocks, max_grad_norm
        self.sampling, self.schedule = as_group(Sampling, sampling), as_group(Schedule, schedule)
        self.env_id = env if isinstance(env, str) else None
        self.player: Player | None = None
        self.saved_env_state: dict[str, Any] = {}
        self._token_means: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
        self._logger = Logger(None, [])

        if tokenizer is None and not has_tokenizer(model):
            tokenizer = self._rules_of(_make_envs(self.env_id, 1) if self.env_id else env).tokenizer
        lm = LanguageModel(model, tokenizer, self.device)
        if self.env_id:
            env = _make_envs(self.env_id, DEFAULT_ENVS if n_envs is None else n_envs, lm)
        self.policy = TextPolicy(lm, self.sampling, self._rules_of(env))
        self._generator = torch.Generator(self.device)
        self.set_random_seed(seed)
        self._setup_model()
        self.optimizer = torch.optim.AdamW(self._parameter_groups(), weight_decay=0.0, fused=True)
        if not isinstance(env, Rules):
            self._attach(env)
            require(n_envs in (None, self.n_envs), f"n_envs={n_envs}, but the env has {self.n_envs} rows.")

    @abstractmethod
    def train(self, rollout: Rollout) -> None:
        """Learns from one rollout."""

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Runs whole rollouts until `total_timesteps` tokens are generated. Callbacks step once a rollout."""
        require(total_timesteps >= 1, f"total_timesteps must be at least 1, not {total_timesteps}.")
        player = self._player()
        if reset_num_timesteps:
            self.num_timesteps = self._episode_num = 0
        self._num_timesteps_at_start, self.start_time = self.num_timesteps, time.time_ns()
        self._total_timesteps = total_timesteps = self.num_timesteps + total_timesteps
        if not self._custom_logger:
            self.logger.close()
            name = tb_log_name or type(self).__name__
            self._logger = configure_logger(self.verbose, self.tensorboard_log, name, reset_num_timesteps)
        callback = self._init_callback(callback)
        if progress_bar:
            callback = self._init_callback(CallbackList([callback, ProgressBar(total_timesteps)]))
        health = HealthCheck(any(env.task.open_ended for env in find(player.envs, PlaysEpisodes)))

        callback.on_training_start(locals(), globals())
        iteration = 0
        while self.num_timesteps < total_timesteps:
            iteration += 1
            self._update_current_progress_remaining(self.num_timesteps, total_timesteps)
            callback.on_rollout_start()
            episodes = self._play_rollout()
            rollout = self._as_rollout(episodes)
            health.observe(episodes)
            callback.update_locals(locals())
            callback.on_rollout_end()
            self.train(rollout)
            if log_interval and iteration % log_interval == 0:
                self.logger.record("time/iterations", iteration, exclude="tensorboard")
                self.dump_logs()
            if not callback.on_step():
                break
        health.finish()
        callback.on_training_end()
        return self

    def collect_rollout(self) -> Rollout:
        """Plays one rollout with the current policy, without learning from it."""
        return self._as_rollout(self._play_rollout())

    def optimize(self, episodes: int, loss: Callable[[list[int]], torch.Tensor]) -> None:
        """One optimiser step on a minibatch. `loss(rows)` is the share of its loss that those episodes add."""
        self.optimizer.zero_grad()
        size = self.micro_batch_size or episodes
        total = 0.0
        for start in range(0, episodes, size):
            part = loss(list(range(start, min(start + size, episodes))))
            part.backward()
            total += part.item()
        trained = state.trained_weights(self.policy).values()
        norm = torch.nn.utils.clip_grad_norm_(trained, self.max_grad_norm).item()
        if not math.isfinite(total + norm):
            raise FloatingPointError(
                f"The loss is {total} and its gradient's norm {norm}, so the step was not taken. "
                "Lower learning_rate, or scale the reward down."
            )
        self._set_learning_rates()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.policy.updates += 1
        self.logger.record_mean("train/loss", total)
        self.logger.record_mean("train/grad_norm", norm)

    def record_tokens(self, name: str, values: torch.Tensor, mask: torch.Tensor) -> None:
        """Logs the mean of `values` over all the masked tokens since the last dump."""
        self._token_means[name] += values.detach()[mask].sum().item(), mask.sum().item()

    def dump_logs(self) -> None:
        for name, (total, count) in self._token_means.items():
            self.logger.record(name, total / max(count, 1))
        self._token_means.clear()
        seconds = max((time.time_ns() - self.start_time) / 1e9, 1e-9)
        self.logger.record("train/n_updates", self.policy.updates, exclude="tensorboard")
        self.logger.record("time/fps", int((self.num_timesteps - self._num_timesteps_at_start) / seconds))
        self.logger.record("time/time_elapsed", seconds, exclude="tensorboard")
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(self.num_timesteps)

    def predict(  # type: ignore[override]
        self,
        observation: dict[str, np.ndarray],
        state: Any = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, Any]:
        """The next token. It obeys the `ActionMask` of the training env, and `action_masks` besides."""
        return self.policy.predict(observation, state, episode_start, deterministic, action_masks)

    def generate(
        self,
        prompts: PromptSource,
        *,
        deterministic: bool = False,
        max_new_tokens: int | None = None,
        seed: int | None = None,
        batch_size: int = 64,
        **sampling: Any,
    ) -> list[str]:
        """One completion for each prompt. `sampling` overrides fields of the agent's `Sampling`."""
        check_options(Sampling, sampling)
        actor = self.policy.actor(
            sampling=dataclasses.replace(self.sampling, **sampling), deterministic=deterministic
        )
        if seed is not None:
            actor.generator = torch.Generator(self.device).manual_seed(seed)
        rules = self.policy.rules
        if max_new_tokens is not None:
            rules = dataclasses.replace(rules, max_new_tokens=max_new_tokens)
        return generation.generate(actor, rules, prompts, batch_size)

    def export(self, path: checkpoint.PathLike) -> None:
        """Writes the trained model and its tokenizer to a new folder that plain transformers loads."""
        with checkpoint.new_folder(path) as folder:
            self._write_export(folder)

    def save(self, path: checkpoint.PathLike) -> None:  # type: ignore[override]
        """Writes all that training needs to go on, as `path` with the ending `.zip`."""
        saving.save(self, path)

    @classmethod
    def load(  # type: ignore[override]
        cls, path: checkpoint.PathLike, env: Any = None, device: str = "auto", **changed_options: Any
    ) -> Self:
        """The saved agent. An env that it built from an id is built again; any other must be given to learn."""
        return saving.load(cls, path, env, device, changed_options)

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        """Every rollout begins with a reset, so `force_reset` is always in effect."""
        self.env_id = env if isinstance(env, str) else None
        rows = self.n_envs if self.player else DEFAULT_ENVS
        self._attach(_make_envs(self.env_id, rows, self.policy.lm) if self.env_id else env)

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seeds the agent's own streams and its env, and leaves the global ones alone."""
        rollouts, predictions, batches, env = np.random.SeedSequence(seed).generate_state(4).tolist()
        self._generator.manual_seed(rollouts)
        self.policy.generator.manual_seed(predictions)
        self.random = np.random.default_rng(batches)
        self._env_seed = None if seed is None else env

    def training_state(self) -> tuple[dict[str, Any], state.Tensors]:
        """JSON values and tensors that training has changed. An algorithm with more of them adds its own."""
        values = {
            "num_timesteps": self.num_timesteps,
            "episodes": self._episode_num,
            "updates": self.policy.updates,
            "random": self.random.bit_generator.state,
            "env_seed": self._env_seed,
            "env": state.env_state(self.player.envs) if self.player else self.saved_env_state,
        }
        streams = {"rollouts": self._generator.get_state(), "predictions": self.policy.generator.get_state()}
        return values, {
            **state.under("weights", state.trained_weights(self.policy)),
            **state.under("optimizer", state.optimizer_tensors(self.optimizer, self.policy)),
            **state.under(f"random/{self.device.type}", streams),
        }

    def load_training_state(self, values: dict[str, Any], tensors: state.Tensors) -> None:
        state.copy_into(state.trained_weights(self.policy), state.from_under("weights", tensors))
        state.load_optimizer(self.optimizer, self.policy, state.from_under("optimizer", tensors))
        self.num_timesteps, self._episode_num = values["num_timesteps"], values["episodes"]
        self.policy.updates, self._env_seed = values["updates"], values["env_seed"]
        self.random.bit_generator.state = values["random"]
        # Another kind of device has another kind of generator, and starts from the seed.
        if streams := state.from_under(f"random/{self.device.type}", tensors):
            self._generator.set_state(streams["rollouts"])
            self.policy.generator.set_state(streams["predictions"])
        if self.player:
            state.load_env_state(self.player.envs, values["env"])
        else:
            self.saved_env_state = values["env"]

    def _setup_model(self) -> None:
        self.policy.lm.train_only(self.trainable_blocks)

    def _parameter_groups(self) -> list[dict[str, Any]]:
        """A group with a `fixed_rate` does not follow `learning_rate`."""
        return [{"params": list(state.trained_weights(self.policy.lm).values())}]

    def _set_learning_rates(self) -> None:
        rate = self.learning_rate
        rate = rate(self._current_progress_remaining) if callable(rate) else rate
        rate *= self.schedule.factor(self.policy.updates, self._current_progress_remaining)
        for group in self.optimizer.param_groups:
            group["lr"] = group.get("fixed_rate", rate)
        self.logger.record("train/learning_rate", rate)

    def _write_export(self, folder: Path) -> None:
        self.policy.lm.save_pretrained(folder)

    def _wrap_envs(self, envs: gym.vector.VectorEnv[Any, Any, Any]) -> gym.vector.VectorEnv[Any, Any, Any]:
        return envs

    def _attach(self, env: Any) -> None:
        envs, lm = as_vector_env(env), self.policy.lm
        rules = rules_of(envs)
        check_same_vocabulary(rules.tokenizer, lm.tokenizer, "The model")
        for inner in find(envs, PlaysEpisodes):
            inner.task.check_fits(lm.room_for_prompt(rules.max_new_tokens))
        require(
            (self.n_episodes or 0) % envs.num_envs == 0,
            f"n_episodes={self.n_episodes} must be a multiple of the env's {envs.num_envs} rows.",
        )
        envs = self._wrap_envs(envs)
        state.load_env_state(envs, self.saved_env_state)
        self.saved_env_state = {}
        self.player, self.env, self.n_envs = Player(envs, rules), SB3VecEnv(envs), envs.num_envs
        self.observation_space, self.action_space = self.env.observation_space, self.env.action_space
        self.policy.rules = rules
        masks = {str(wrapper.token_mask.settings): wrapper.token_mask for wrapper in find(envs, Masking)}
        self.policy.masks = list(masks.values())
        self.policy.observation_width = envs.single_observation_space["input_ids"].shape[0]  # type: ignore[index]
        self.policy.bind(envs)

    def _player(self) -> Player:
        if self.player is None:
            raise InputError("This agent has no env to learn from. Pass one to load(), or call set_env().")
        return self.player

    def _play_rollout(self) -> list[Episode]:
        player, policy = self._player(), self.policy
        if policy.lm.trunk:
            policy.lm.trunk.recordings.clear()
        # The masks come from the env, step by step.
        actor = policy.actor(generator=self._generator, training=True, value_head=policy.value_head, masks=())
        policy.bind(player.envs, player.recorded_log_probs)
        try:
            episodes = self._play(player, actor)
        finally:
            policy.bind(player.envs)
        self.num_timesteps += sum(len(episode.choices) for episode in episodes)
        self._episode_num += len(episodes)
        record_episodes(self.logger, episodes)
        return episodes

    def _play(self, player: Player, actor: Actor) -> list[Episode]:
        return self._play_rows(player, actor, self.n_episodes or self.n_envs)

    def _play_rows(self, player: Player, actor: Actor, count: int, **reset_options: Any) -> list[Episode]:
        episodes: list[Episode] = []
        while len(episodes) < count:
            seed, self._env_seed = self._env_seed, None
            episodes += player.play(actor, seed, **reset_options)
        return episodes

    @torch.no_grad()
    def _as_rollout(self, episodes: Sequence[Episode]) -> Rollout:
        final_values = torch.zeros(len(episodes), device=self.device)
        cut = [row for row, episode in enumerate(episodes) if episode.cut_short]
        if cut and self.policy.value_head:
            hidden = self.policy.lm.next_hidden([episodes[row].tokens for row in cut])
            final_values[cut] = self.policy.value_head(hidden)
        return Rollout.of(episodes, final_values)

    @staticmethod
    def _rules_of(env: Any) -> Rules:
        return env if isinstance(env, Rules) else rules_of(as_vector_env(env))


def _make_envs(
    env_id: str, rows: int, lm: LanguageModel | None = None
) -> gym.vector.VectorEnv[Any, Any, Any]:
    if ":" not in env_id and env_id not in gym.registry:
        raise unknown("env id", env_id, env_ids())
    if lm is None:
        return gym.make_vec(env_id, rows)
    stop_ids = stop_ids_of(lm.model, lm.vocab_size)
    return gym.make_vec(env_id, rows, tokenizer=lm.tokenizer, stop_tokens=stop_ids)
