"""What every algorithm shares: the training loop, the optimiser step and the logs."""

import functools
import math
import sys
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, Self

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.logger import HumanOutputFormat, Logger
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import configure_logger

from textenv import distributed
from textenv.agents import stock_callbacks
from textenv.agents.aim import AllEpisodes
from textenv.agents.saving import SavableAgent
from textenv.core.episode import Episode
from textenv.core.stopwatch import take_seconds, timed
from textenv.envs.stack import EnvSource
from textenv.errors import require_choice
from textenv.lm.loading import ModelSource
from textenv.rollouts.collector import rollout_size
from textenv.rollouts.health import Expectations, HealthCheck
from textenv.rollouts.metrics import record_episodes, record_seconds
from textenv.rollouts.progress_bar import ProgressBar
from textenv.rollouts.rollout import Rollout
from textenv.sampling import LocalSampler
from textenv.scorers.weighted import TrainerState
from textenv.training.budget import BUDGETS, Budget
from textenv.training.learner import LossTerm, Split


class Agent(SavableAgent):
    """Trains a language model on whole episodes. A timestep is a generated token."""

    # False where the reward is only logged, so that a missing or constant one is no fault.
    learns_from_reward = True

    def __init__(self, model: ModelSource, env: EnvSource, **options: Any) -> None:
        self.trainer_state = TrainerState()
        # The advantages that the latest update's loss was given, by the `id` of each episode.
        self.last_advantages: dict[int, torch.Tensor] = {}
        # Each metric's sum and count. They stay on the device until they are logged.
        self._token_sums: dict[str, torch.Tensor] = {}
        self._logger = Logger(None, [])
        super().__init__(model, env, **options)

    @abstractmethod
    def train(self, rollout: Rollout) -> None:
        """Learns from one rollout."""

    def aim(self, episodes: AllEpisodes) -> torch.Tensor:
        """Declares the policy that `textenv check-algorithm` holds this algorithm to. Training never calls it.

        It returns the advantage that each episode or token is meant to get, with unlimited samples. The policy is
        the one that those advantages no longer move: by default, the best for the reward less the KL penalty.
        """
        return episodes.returns

    @distributed.failing_together()
    def learn(
        self,
        total_timesteps: int | None = None,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        total_rollouts: int | None = None,
        total_epochs: float | None = None,
    ) -> Self:
        """Runs whole rollouts until one budget is spent, which schedules follow. Callbacks step once a rollout.

        :param total_timesteps: tokens to generate
        :param total_rollouts: rollouts to learn from
        :param total_epochs: passes over the prompts, in each of which a prompt is dealt to one group
        """
        budget = Budget.of(
            total_timesteps=total_timesteps, total_rollouts=total_rollouts, total_epochs=total_epochs
        )
        health = HealthCheck(Expectations.of(self.source.env, self.learns_from_reward))
        tb_log_name = tb_log_name or type(self).__name__
        tokens = math.ceil(budget.amount) if budget.name == "total_timesteps" else 0
        total_timesteps, callback = self._setup_learn(
            tokens, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        end = self.spent(budget.name) + budget.amount
        self._share_progress(budget.name, end)
        start = self.num_timesteps
        callback.on_training_start(locals(), globals())
        iteration = 0
        take_seconds()  # Discards the time measured before this run.

        with stock_callbacks.handling_errors(callback), self.source.training():
            while (spent := self.spent(budget.name)) < end:
                iteration += 1
                self._current_progress_remaining = 1.0 - float(spent) / float(end)
                callback.on_rollout_start()
                episodes = self._collect()
                # Under a budget of rollouts or epochs, this estimates the run's tokens from its rate so far.
                spent = spent + 1 if budget.name == "total_rollouts" else self.spent(budget.name)
                self._total_timesteps = total_timesteps = math.ceil(self.num_timesteps * end / spent)
                rollout = Rollout.of(episodes, self.device)
                health.observe(self.n_rollouts + 1, self.logger.name_to_value)
                health.warn()
                last_steps = stock_callbacks.last_steps(episodes)
                self._update_info_buffer(last_steps["infos"], last_steps["dones"])
                callback.update_locals(locals() | last_steps)
                self._awaits_update = True
                try:
                    callback.on_rollout_end()
                finally:
                    self._awaits_update = False

                with timed("update"):
                    self.source.during_update(functools.partial(self.train, rollout), is_last=spent >= end)
                self.n_rollouts += 1
                record_seconds(self.logger)
                self._share_progress(budget.name, end)
                if log_interval and iteration % log_interval == 0:
                    self.logger.record("time/iterations", iteration, exclude="tensorboard")
                    self.dump_logs()
                goes_on = stock_callbacks.step(
                    callback, iteration, self.num_timesteps - start, total_timesteps - start
                )
                if not all(distributed.all_gather([goes_on])):
                    break
        health.finish()
        health.warn()
        callback.on_training_end()
        return self

    def spent(self, budget: str) -> Fraction:
        """Returns how much the run has used of "total_timesteps", "total_rollouts" or "total_epochs"."""
        require_choice("budget", budget, BUDGETS)
        if budget != "total_epochs":
            return Fraction(self.n_rollouts if budget == "total_rollouts" else self.num_timesteps)
        return Fraction(self._episode_num, self._episodes_per_epoch)

    def collect_rollout(self) -> Rollout:
        """Plays one rollout with the current policy, without learning from it."""
        return Rollout.of(self._collect(), self.device)

    def optimize(
        self,
        episodes: int,
        loss: Callable[[list[int]], torch.Tensor],
        *more: LossTerm,
        split: Split | None = None,
    ) -> None:
        """Takes one optimiser step on a minibatch. `loss(rows)` is the share of its loss that those episodes add."""
        update = self.learner.step([LossTerm(episodes, loss, split), *more], self._current_progress_remaining)
        self.policy.updates = self._n_updates = self.learner.updates
        self.logger.record("train/learning_rate", self.optimizer.param_groups[0]["lr"])
        if self.precision == "fp16":
            self.logger.record_mean("train/overflow_fraction", update is None)
        if update:
            self.logger.record_mean("train/loss", update.loss)
            self.logger.record_mean("train/grad_norm", update.grad_norm)

    def record_tokens(self, name: str, values: torch.Tensor, mask: torch.Tensor) -> None:
        """Logs the mean of `values` over all the masked tokens since the last dump."""
        if self.learner.is_padding_pass:
            return
        total = values.detach().where(mask, 0).sum(dtype=torch.float32)
        self._token_sums[name] = self._token_sums.get(name, 0) + torch.stack([total, mask.sum()])

    def dump_logs(self) -> None:
        sums = distributed.all_gather([(name, pair.tolist()) for name, pair in self._token_sums.items()])
        for name in dict(sums):
            total, count = np.sum([pair for other, pair in sums if other == name], axis=0)
            self.logger.record(name, total / max(count, 1))
        self._token_sums.clear()
        seconds = max((time.time_ns() - self.start_time) / 1e9, 1e-9)
        self.logger.record("train/n_updates", self.policy.updates, exclude="tensorboard")
        self.logger.record("time/rollouts", self.n_rollouts, exclude="tensorboard")
        self.logger.record("time/fps", int((self.num_timesteps - self._num_timesteps_at_start) / seconds))
        self.logger.record("time/time_elapsed", seconds, exclude="tensorboard")
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(self.num_timesteps)

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        """As SB3's, but it does not reset the env, and only the first process logs."""
        if reset_num_timesteps:
            self.num_timesteps = self._episode_num = self.n_rollouts = 0
        if reset_num_timesteps or self.ep_info_buffer is None:
            self.ep_info_buffer = deque(maxlen=self._stats_window_size)
            self.ep_success_buffer = deque(maxlen=self._stats_window_size)
        self._num_timesteps_at_start = self.num_timesteps
        self._total_timesteps = self.num_timesteps + total_timesteps
        self.start_time = time.time_ns()
        if not self._custom_logger:
            self.logger.close()
            if distributed.rank() == 0 and self.tensorboard_log is None:
                # SB3's own logger would make an empty folder in the temporary directory.
                self._logger = Logger(None, [HumanOutputFormat(sys.stdout)] if self.verbose else [])
            elif distributed.rank() == 0:
                folder = str(self.tensorboard_log)
                self._logger = configure_logger(self.verbose, folder, tb_log_name, reset_num_timesteps)
        callback = self._init_callback(callback)
        if progress_bar and distributed.rank() == 0:
            callback = self._init_callback(CallbackList([callback, ProgressBar()]))
        return self._total_timesteps, callback

    @property
    def _episodes_per_epoch(self) -> int:
        return self.source.env.prompt_count * (self._group_size or self.source.env.task_group_size)

    def _steps_per_rollout(self, episodes: int) -> int:
        return math.ceil(episodes / self.batch_size)

    def _share_progress(self, budget: str, end: Fraction) -> None:
        """Gives the scorers TRL's `trainer_state`, for a run that goes on until `spent(budget)` is `end`."""
        episodes = rollout_size(self.source.env, self.n_episodes, self._group_size)
        spent = self.spent(budget)
        if self.n_rollouts and spent:
            per_rollout = spent / self.n_rollouts
        elif budget == "total_epochs":
            per_rollout = Fraction(episodes, self._episodes_per_epoch)
        else:
            per_rollout = Fraction(
                1 if budget == "total_rollouts" else episodes * self.policy.rules.max_actions
            )
        rollouts_left = max(0, math.ceil((end - spent) / per_rollout))
        steps = self.policy.updates
        max_steps = steps + rollouts_left * self._steps_per_rollout(episodes)
        self.trainer_state = TrainerState(steps, max(1, max_steps), float(self.spent("total_epochs")))
        self.source.env.set_trainer_state(self.trainer_state)

    @timed("sampling")
    def _collect(self) -> list[Episode]:
        # Binds each time: another agent may have played this env, or a callback may have changed a setting.
        self.policy.bind(self.source.env)
        if self.source.sampler is self._own_sampler:
            self.source.sampler = self._own_sampler = self._local_sampler()
        self.source.asynchronous = self.asynchronous
        self.source.publish(self.policy.updates)
        episodes = self._play()
        self._annotate(episodes)
        self.num_timesteps += sum(map(len, episodes))
        self._episode_num += len(episodes)
        record_episodes(self.logger, episodes)
        return episodes

    def _play(self) -> list[Episode]:
        episodes = self.source.collect(self.n_episodes, self._group_size)
        for name, value in self.source.metrics.items():
            self.logger.record(name, value)
        return episodes

    def _local_sampler(self) -> LocalSampler:
        generator = self._generator
        if distributed.size() > 1:
            # Each process draws other tokens, from a stream that all of them keep alike, and that one saves.
            seeds = torch.randint(2**62, [distributed.size()], generator=generator, device=self.device)
            generator = torch.Generator(self.device).manual_seed(int(seeds[distributed.rank()]))
        head = self.policy.value_head if self.policy.critic is None else None
        # The masks come from the env, step by step.
        return self.policy.sampler(generator=generator, record=True, value_head=head, masks=())

    def _annotate(self, episodes: Sequence[Episode]) -> None:
        """Adds what an algorithm measures on new episodes, such as a critic's values."""
