"""Runs an unmodified Stable-Baselines3 algorithm as a textenv agent, so that it gets a run folder and a report.

SB3's own `learn` collects and trains. The agent owns the weights and the optimiser, and records the episodes.
"""

import functools
import importlib
import inspect
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn
from torch import nn

from textenv import distributed
from textenv.agents.policy import Policy
from textenv.agents.policy_gradient import Outputs, PolicyGradient
from textenv.agents.ppo import PPO
from textenv.agents.sb3 import NO_IMAGES, LMActorCriticPolicy, LMFeatures, zero_value_net
from textenv.config.options import option, options_of
from textenv.core.episode import Episode, Segment, follow
from textenv.core.extras import import_extra
from textenv.core.observation import read_segments
from textenv.core.stopwatch import timed
from textenv.envs.stack import scorers_in
from textenv.errors import InputError, require, require_choice
from textenv.lm.decode.decoder import Decoder
from textenv.lm.devices import upload
from textenv.rollouts.env_handle import EnvHandle
from textenv.rollouts.rollout import Rollout
from textenv.sampling.distribution import Sampling
from textenv.scorers.elo import EloTournament
from textenv.training import state
from textenv.wrappers.action_mask import ActionMaskBase
from textenv.wrappers.sb3_vec_env import SB3VecEnv

__all__ = ["stock_agent"]

PREFIX = "sb3:"
NAMES = {name.lower(): name for name in ("PPO", "A2C", "TRPO", "MaskablePPO")}
REFUSED = {
    **dict.fromkeys(
        ["sac", "td3", "ddpg", "tqc", "crossq"], "it needs continuous actions, and tokens are not"
    ),
    **dict.fromkeys(
        ["dqn", "qrdqn"], "it learns values, and no distribution over tokens to measure or export"
    ),
    **dict.fromkeys(["ars", "recurrentppo"], "it needs a network of its own, and not a language model"),
}
# SB3's defaults that do not suit a pretrained model, whose reward comes at the end of a text.
DEFAULTS = {"gamma": 1.0, "n_epochs": 2}
MOST_DEFAULT_STEPS = 128
# The agent sets these arguments itself, or they have no meaning for tokens.
_NOT_OPTIONS = (
    *("policy", "env", "policy_kwargs", "learning_rate", "n_steps", "seed", "device", "_init_setup_model"),
    *("verbose", "tensorboard_log", "stats_window_size", "rollout_buffer_class", "rollout_buffer_kwargs"),
    *("use_sde", "sde_sample_freq", "use_rms_prop", "rms_prop_eps"),
)
# Options of our own agents, which SB3's have only where their signature says so.
_OURS = (
    *("n_episodes", "asynchronous", "micro_batch_size", "sharding", "engine", "max_lag", "pretrain"),
    *("ent_target", "ent_coef", "n_epochs", "batch_size", "max_grad_norm"),
)


class StockAgent(PolicyGradient):
    """A rollout resets the env, and calls SB3's `learn` until each row's first episode has ended.

    SB3 also learns from the episodes that follow those. Only the first are logged, since a later one is
    likelier to end in time if it is short.

    :param n_steps: tokens of each row between SB3's updates; by default the longest episode, up to 128
    """

    n_steps: int | None = option(None, ge=1)

    algorithm: ClassVar[Any]
    stock_policy: ClassVar[type[Any]]
    stock_options: ClassVar[tuple[str, ...]]

    def train(self, rollout: Rollout) -> None:
        """Only logs, since SB3 has learned while it played."""
        self._record_update(rollout)

    def advantages(self, rollout: Rollout) -> torch.Tensor:
        raise NotImplementedError("SB3 computes its own advantages.")

    def loss(self, batch: Rollout, now: Outputs) -> torch.Tensor:
        raise NotImplementedError("SB3 computes its own loss.")

    def collect_rollout(self) -> Rollout:
        self.policy.bind(self.source.env)
        return Rollout.of(self.source.collect(), self.device)

    def _check_options(self) -> None:
        super()._check_options()
        name = type(self).__name__
        require(distributed.size() == 1, f"{name} runs in one process. Start it without torchrun.")
        require(self.precision != "fp16", f"{name} does not scale its loss, as fp16 needs. Use bf16.")
        can_recompute = self.algorithm.__name__ != "TRPO" or not self.activation_checkpointing
        require(can_recompute, f"{name} differentiates twice, so it takes no activation_checkpointing.")
        is_plain = self.sampling == Sampling(self.sampling.temperature)
        require(is_plain, f"{name} samples the whole distribution. Of `sampling`, set only the temperature.")

    def _setup_model(self) -> None:
        super()._setup_model()
        with torch.random.fork_rng(devices=[]):
            head: Any = nn.Sequential(zero_value_net(self.policy.lm.head.weight.shape[1]), nn.Flatten(0))
        self.policy.value_head = head.to(self.device)

    def _parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": list(state.trained_weights(self.policy).values())}]

    def _prepare_env(self, env: EnvHandle) -> EnvHandle:
        name = type(self).__name__
        require(not env.image_prompt, NO_IMAGES)
        has_tournament = any(isinstance(scorer, EloTournament) for scorer in scorers_in(env.envs))
        scores_singly = env.task_group_size == 1 and not has_tournament
        require(scores_singly, f"{name} ends episodes one by one, and this env scores groups.")
        if self.algorithm.__name__ == "MaskablePPO":
            require(env.read_masks, f"{name} needs an env with action masks. Use sb3:PPO.")
        else:
            masking = [layer for layer in env.layers if hasattr(type(layer), "action_masks")]
            obeys = all(isinstance(layer, ActionMaskBase) for layer in masking)
            require(obeys, f"{name} obeys no mask but ActionMask's. Use sb3:MaskablePPO.")
        return super()._prepare_env(env)

    @property
    def _row_steps(self) -> int:
        return self.n_steps or min(self.policy.rules.max_actions, MOST_DEFAULT_STEPS)

    def _steps_per_rollout(self, episodes: int) -> int:
        if "batch_size" not in self.stock_options:
            return 1
        return self.n_epochs * math.ceil(episodes * self._row_steps / self.batch_size)

    def _play(self) -> list[Episode]:
        env = _RecordedEnv(self.source.env)
        if self.source.seed is not None:
            env.seed(self.source.seed)
            self.source.seed = None
        with _seeded_globally(int(self.random.integers(2**32)), self.device), ExitStack() as hooks:
            stock = self._build(env)
            hooks.callback(self.source.env.pass_log_probs, None)
            hooks.enter_context(stock.policy.register_forward_hook(env.record_choice))
            hooks.enter_context(self.optimizer.register_step_pre_hook(self._before_step))
            callback = _UpdateCallback(env, hooks.enter_context(ExitStack()))
            while not all(episode.info for episode in env.first):
                stock.learn(1, callback, log_interval=None, reset_num_timesteps=False)
        self.optimizer.zero_grad()
        # `_collect` counts the tokens of the episodes that it is given.
        self.num_timesteps += stock.num_timesteps - sum(map(len, env.first))
        self.logger.record("train/episodes", env.finished)
        if self.kl_target is not None:
            self.kl_coef = self.source.env.kl_coef
        return env.first

    def _build(self, env: SB3VecEnv) -> Any:
        """Builds SB3's algorithm around the agent's weights. It keeps nothing else between two updates."""
        options = {name: getattr(self, name) for name in self.stock_options}
        try:
            stock = self.algorithm(
                self.stock_policy,
                env,
                self._learning_rate,
                self._row_steps,
                policy_kwargs={"model": self.policy},
                device=self.device,
                **options,
            )
        except AssertionError as error:  # How SB3 refuses its options.
            raise InputError(f"{type(self).__name__}: {error}") from error
        stock.policy.features_extractor.differentiates_twice = self.algorithm.__name__ == "TRPO"
        stock.policy.value_net = self.policy.value_head
        stock.policy.optimizer = self.optimizer
        stock.set_logger(self.logger)
        return stock

    def _learning_rate(self, _: float) -> float:
        remaining = self._current_progress_remaining
        rate = self.learning_rate(remaining) if callable(self.learning_rate) else self.learning_rate
        return rate * self.schedule.factor(self.policy.updates, remaining)

    def _before_step(self, *_: object) -> None:
        gradients = [weight.grad for weight in self.policy.parameters() if weight.grad is not None]
        if not torch.nn.utils.get_total_norm(gradients).isfinite():
            raise FloatingPointError(
                "The gradient is not finite. Lower learning_rate, or scale the reward down."
            )
        self.learner.updates += 1
        self.policy.updates = self._n_updates = self.learner.updates


def stock_agent(name: str) -> type[StockAgent]:
    """Returns the agent class that runs SB3's "PPO" or "A2C", or sb3-contrib's "TRPO" or "MaskablePPO"."""
    key = name.lower().removeprefix(PREFIX)
    require(key not in REFUSED, f"{name} cannot be trained as a run: {REFUSED.get(key)}. Use sb3:PPO.")
    require_choice("SB3 algorithm", key, NAMES)
    return _agent_class(NAMES[key])


@functools.cache
def _agent_class(name: str) -> type[StockAgent]:
    """Makes an option of each argument of the algorithm, with SB3's own type and help."""
    algorithm, policy = getattr(stable_baselines3, name, None), LMActorCriticPolicy
    if algorithm is None:
        algorithm = getattr(import_extra("sb3_contrib", "sb3-contrib", PREFIX + name), name)
    if name == "MaskablePPO":
        policy = importlib.import_module("textenv.agents.sb3_contrib").LMMaskablePolicy
    own = [each for each in inspect.signature(algorithm).parameters.values() if each.name not in _NOT_OPTIONS]
    bounds: dict[str, Any] = {key: declared.bounds for key, declared in options_of(PPO).items()}
    fields = {
        each.name: option(DEFAULTS.get(each.name, each.default), **bounds.get(each.name, {})) for each in own
    }
    helps = [part for part in algorithm.__doc__.split(":param ") if part.partition(":")[0] in fields]
    namespace = {
        "__doc__": "\n\n    ".join([f"SB3's {name}.", *(f":param {part.strip()}" for part in helps)]),
        "__module__": __name__,
        "__annotations__": {each.name: each.annotation for each in own},
        "algorithm": algorithm,
        "stock_policy": type(policy.__name__, (policy,), {"features_class": _AgentFeatures}),
        "stock_options": tuple(fields),
        "fixed_options": tuple(each for each in _OURS if each not in fields),
    }
    return type(PREFIX + name, (StockAgent,), namespace | fields)


class _AgentFeatures(LMFeatures):
    """Reads the agent's own model, with its temperature and masks, and over a KV cache while SB3 collects."""

    def __init__(self, observation_space: Any, model: Policy, **_: object) -> None:
        super().__init__(observation_space, model.lm, None, None, model.rules.max_new_tokens)
        self._masks = model.masks
        self._temperature = model.sampling.temperature
        self._decoder: Decoder | None = None
        # The context of each row that the decoder holds, in the decoder's order.
        self._decoded: dict[int, Segment] = {}

    def train(self, mode: bool = True) -> Any:
        """SB3 calls this before it collects and before it trains, so no cache outlives its weights."""
        self._decoder, self._decoded = None, {}
        return super().train(mode)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        logits = super().logits(hidden) / self._temperature
        for allowed in self._allowed:
            logits = logits.masked_fill(~upload(allowed, logits.device), self.BARRED_LOGIT)
        return logits

    def hidden(self, contexts: list[Segment]) -> torch.Tensor:
        self._allowed = [mask([each.turn for each in contexts]) for mask in self._masks]
        # SB3 asks for the value of a truncated episode by itself.
        if self.training or (self._decoded and len(contexts) != len(self._decoded)):
            return super().hidden(contexts)
        going_on = {}
        for place, (row, old) in enumerate(self._decoded.items()):
            new, end = contexts[row], len(old.ids)
            if new.ids[:end] == old.ids and list(new.actions) == [*old.actions, end]:
                going_on[row] = place, tuple(new.ids[end:])
        others = [row for row in range(len(contexts)) if row not in going_on]
        transcripts = [contexts[row].transcript for row in others]
        if self._decoder is None or not going_on:
            self._decoder = Decoder(self.lm, transcripts)
        else:
            self._decoder.advance(*zip(*going_on.values(), strict=True))
            if others:
                self._decoder.add(transcripts)
        self._decoded = {row: contexts[row] for row in (*going_on, *others)}
        return self._decoder.hidden[upload(np.argsort(list(self._decoded)), self.lm.device)]


class _RecordedEnv(SB3VecEnv):
    """The env as SB3 plays it. It keeps the episodes, and charges the KL penalty on the sampled log-probs."""

    def __init__(self, handle: EnvHandle) -> None:
        super().__init__(handle.played)
        self.handle = handle
        self.first: list[Episode] = [Episode([]) for _ in range(self.num_envs)]
        self.finished = 0
        # For each step since the last update, the episode of each row.
        self.steps: list[list[Episode]] = []
        self._running = list(self.first)

    def reset(self) -> Any:
        self.set_options({"rollout": True})
        observations = super().reset()
        for episode, context in zip(self.first, self._contexts(observations), strict=True):
            episode.segments.append(Segment(context.ids))
        return observations

    def record_choice(self, _: nn.Module, __: object, outputs: tuple[torch.Tensor, ...]) -> None:
        """A hook on the policy, which returns the actions, the values and the log-probs."""
        values, log_probs = (each.tolist() for each in outputs[1:])
        for episode, value, log_prob in zip(self._running, values, log_probs, strict=True):
            episode.values.append(value)
            episode.log_probs.append(log_prob)
            episode.allowed.append(None)

    def step_wait(self) -> VecEnvStepReturn:
        self.steps.append(episodes := list(self._running))
        self.handle.pass_log_probs([episode.log_probs for episode in episodes])
        observations, rewards, dones, infos = super().step_wait()
        require(np.isfinite(rewards).all(), "The env gave a reward that is not finite. Check its wrappers.")
        for row, (episode, context) in enumerate(zip(episodes, self._contexts(observations), strict=True)):
            episode.rewards.append(float(infos[row].get("reward_without_kl", rewards[row])))
            if dones[row]:
                self._running[row] = Episode([Segment(context.ids)])
                info: Any = dict(infos[row])
                episode.info = info
                episode.cut_short = info.pop("TimeLimit.truncated")
                [context] = self._contexts(info.pop("terminal_observation"))
            follow(episode.segments, int(self._actions[row]), context)
        ended = np.flatnonzero(dones).tolist()
        self.handle.add_kl([episodes[row] for row in ended])
        for row in ended:
            rewards[row] = episodes[row].info.get("reward_with_kl", rewards[row])
        self.finished += len(ended)
        return observations, rewards, dones, infos

    def _contexts(self, observations: Any) -> list[Segment]:
        return read_segments(observations, self.handle.rules.max_new_tokens)


class _UpdateCallback(BaseCallback):
    """Times SB3's update, and leaves it nothing to learn from an episode that a scorer skipped."""

    def __init__(self, env: _RecordedEnv, timing: ExitStack) -> None:
        super().__init__()
        self._env = env
        self._timing = timing

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        buffer = self.locals["rollout_buffer"]
        is_skipped = np.array([[episode.skipped for episode in step] for step in self._env.steps])
        buffer.advantages[is_skipped] = 0
        buffer.returns[is_skipped] = buffer.values[is_skipped]
        self._env.steps.clear()
        self._timing.enter_context(timed("update"))

    def _on_training_end(self) -> None:
        self._timing.close()


@contextmanager
def _seeded_globally(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds the global streams, which SB3 draws from, and then puts them back."""
    numpy_state = np.random.get_state()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        np.random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(numpy_state)
