"""SB3 callbacks for a long run. Like every callback here, they step once a rollout."""

import copy
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import KVWriter

from textenv import distributed
from textenv.agents.agent import Agent
from textenv.agents.self_play import SelfPlay
from textenv.envs.stack import AnyEnv, find, not_learning, scorers_in, tasks_of
from textenv.errors import InputError, require, require_count
from textenv.rollouts.envs import check_playable
from textenv.rollouts.runner import EpisodeRunner
from textenv.scorers.elo import EloTournament
from textenv.training.checkpoint import CheckpointFolder
from textenv.training.files import PathLike
from textenv.wrappers.kl_penalty import KLPenaltyBase
from textenv.wrappers.sb3_vec_env import as_vector_env

__all__ = ["Checkpoints", "Validation", "WeightsAndBiases"]


class Checkpoints(CheckpointFolder, BaseCallback):
    """Saves the agent as `step_TIMESTEPS.zip`. List it last, so that it saves what other callbacks noted.

    :param every: rollouts between checkpoints; with None, only `save()` writes one
    :param keep: remove all but this many of the newest; None keeps all
    """

    model: Agent

    def __init__(self, folder: PathLike, every: int | None = 10, keep: int | None = 1) -> None:
        BaseCallback.__init__(self)
        super().__init__(folder, every, keep)

    def save(self) -> None:
        self.add(self.model.num_timesteps, self.model.save)

    def _on_step(self) -> bool:
        if self.is_due(self.model.n_rollouts):
            self.save()
        return True


class Validation(BaseCallback):
    """Plays every prompt of `env` once, and logs the mean score, without KL or scaling, as `eval/score`.

    It draws the same random numbers each time, and does not change the run. Its notes are saved with the agent.

    :param env: not the test prompts: choosing a checkpoint by them would flatter the test result
    :param every: rollouts between validations
    :param best_path: save the agent there whenever its score is the best so far
    :param stop_at: end training at this score
    :param patience: end training after this many validations in a row with no new best
    """

    model: Agent

    def __init__(
        self,
        env: AnyEnv,
        every: int = 10,
        best_path: PathLike | None = None,
        stop_at: float | None = None,
        patience: int | None = None,
    ) -> None:
        super().__init__()
        require_count(**{"validation.every": every, "validation.patience": patience})
        self.envs = as_vector_env(env)
        tasks = tasks_of(self.envs)
        require(tasks, "Validation needs an env in this process, to read its prompts.")
        has_penalty = find(self.envs, KLPenaltyBase)
        require(not has_penalty, "Validation measures the score alone. Remove its env's KLPenalty.")
        has_tournament = any(isinstance(scorer, EloTournament) for scorer in scorers_in(self.envs))
        require(
            not has_tournament and not find(self.envs, SelfPlay),
            "A tournament's ratings, and wins against a snapshot, do not rise as the policy improves, so they "
            "cannot choose a checkpoint. Validate with a fixed opponent or another scorer.",
        )
        self.prompts = tasks[0].prompts
        self.every = every
        self.best_path = best_path
        self.stop_at = stop_at
        self.patience = patience

    def has_stopped(self, agent: Agent) -> bool:
        """Whether the agent's validations so far are a reason to end its training."""
        if not (notes := agent.notes.get("validation")):
            return False
        reached = self.stop_at is not None and notes["best"] >= self.stop_at
        return reached or (self.patience is not None and notes["since_best"] >= self.patience)

    def score(self) -> float:
        policy = self.model.policy
        sampler = policy.sampler(generator=torch.Generator(policy.lm.device).manual_seed(distributed.rank()))
        own = distributed.own_share(self.prompts)
        with distributed.single_process(), not_learning(self.envs):
            policy.bind(self.envs)
            episodes = EpisodeRunner(self.envs).play_prompts(sampler, own)
        scores = distributed.all_gather([episode.info.get("score", np.nan) for episode in episodes])
        require(not np.isnan(scores).all(), "No validation episode was scored.")
        return float(np.nanmean(scores))

    def _init_callback(self) -> None:
        check_playable(self.envs, self.model.policy.lm)

    def _on_step(self) -> bool:
        if self.model.n_rollouts % self.every:
            return True
        score = self.score()
        notes = self.model.notes.setdefault("validation", {})
        self.logger.record("eval/score", score)
        self.model.dump_logs()
        is_best = not notes or score > notes["best"]
        notes |= {"best": score, "since_best": 0} if is_best else {"since_best": notes["since_best"] + 1}
        if is_best and self.best_path is not None:
            self.model.save(self.best_path)
        return not self.has_stopped(self.model)


class WeightsAndBiases(BaseCallback):
    """Sends the metrics to Weights & Biases too. `options` go to `wandb.init`, which reads its key by itself."""

    def __init__(self, project: str, **options: Any) -> None:
        super().__init__()
        try:
            import wandb
        except ImportError as error:
            raise InputError("Weights & Biases needs its client. Run: pip install wandb") from error
        self._start = lambda: wandb.init(project=project, **copy.deepcopy(options))
        self._output: _WandbOutput | None = None

    def _on_training_start(self) -> None:
        if distributed.rank() == 0:
            self._output = _WandbOutput(self._start())
            self.logger.output_formats.append(self._output)

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        if self._output is not None:
            self.logger.output_formats.remove(self._output)
            self._output.close()


class _WandbOutput(KVWriter):
    def __init__(self, run: Any) -> None:
        self.run = run

    def write(self, key_values: dict[str, Any], key_excluded: object, step: int = 0) -> None:
        numbers = {name: value for name, value in key_values.items() if not isinstance(value, str)}
        self.run.log(numbers, step=step)

    def close(self) -> None:
        self.run.finish()
