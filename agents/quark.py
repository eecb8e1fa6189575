"""Quark (Lu et al., 2022): rank what was explored, learn each quantile under its own token, ask for the best."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from torch.utils.checkpoint import checkpoint

from textenv import distributed
from textenv.agents import losses
from textenv.agents.agent import Agent
from textenv.agents.aim import AllEpisodes
from textenv.config.options import option
from textenv.core.batching import batched
from textenv.core.episode import Episode
from textenv.core.transcript import Transcript
from textenv.errors import require
from textenv.lm.forward.in_place import RowsFrom
from textenv.lm.load.dtypes import keep_fp32_masters
from textenv.lm.loading import ModelSource
from textenv.lm.log_probs import in_chunks
from textenv.lm.model import LanguageModel
from textenv.lm.reward_tokens import add_reward_tokens, describe_reward_tokens, token_matrices
from textenv.lm.sharding import own_rows
from textenv.rollouts.collector import rollout_size
from textenv.rollouts.env_handle import EnvHandle
from textenv.rollouts.rollout import Rollout
from textenv.sampling.local import LocalSampler
from textenv.training import state
from textenv.wrappers.kl_penalty import adapt, measure_kl

# The KL of explored text is only logged, so a sample of it will do.
EPISODES_FOR_KL = 32
# 1 MiB, so that the loss's temporaries stay in a CPU's cache, and need no new pages.
LOGITS_PER_SLICE = 2**18


class Pool:
    """Explored episodes, oldest first. With a `limit`, it keeps that many of the newest episodes, or of the best."""

    def __init__(self, limit: int | None, keeps: Literal["newest", "best"]) -> None:
        self._limit = limit
        self._keeps = keeps
        self.episodes: list[Transcript] = []
        self.rewards: list[float] = []

    def add(self, episodes: Iterable[Transcript], rewards: Iterable[float]) -> None:
        self.episodes += episodes
        self.rewards += rewards
        if self._limit is not None:
            order = list(range(len(self.rewards)))
            if self._keeps == "best":
                order.sort(key=self.rewards.__getitem__)
            kept = sorted(order[-self._limit :])
            self.episodes = [self.episodes[row] for row in kept]
            self.rewards = [self.rewards[row] for row in kept]

    def quantiles(self, count: int) -> np.ndarray:
        """Returns each episode's quantile, 0 for the best. The remainder joins the worst."""
        ranks = np.argsort(np.argsort(-np.array(self.rewards), kind="stable"))
        return np.minimum(ranks // (len(ranks) // count), count - 1)

    def tensors(self) -> state.Tensors:
        parts = [part for episode in self.episodes for part in episode]
        return {
            "ids": torch.tensor([token for part in parts for token in part], dtype=torch.int32),
            "lengths": torch.tensor([len(part) for part in parts], dtype=torch.int32),
            "rewards": torch.tensor(self.rewards, dtype=torch.float64),
        }

    def load(self, tensors: state.Tensors) -> None:
        self.episodes, self.rewards = [], []
        ids = iter(tensors["ids"].tolist())
        parts = [tuple(itertools.islice(ids, length)) for length in tensors["lengths"].tolist()]
        self.add(map(Transcript.of, parts[::2], parts[1::2]), tensors["rewards"].tolist())


class Quark(Agent):
    """Each rollout explores, and is followed by `gradient_steps` minibatches from the whole pool.

    :param reference: the model that the KL term pulls towards, and that writes the first rollout: a hub name,
        a folder or a loaded model, with the same vocabulary. By default it is the starting model.
    :param n_quantiles: bins of reward, each with its own token
    :param gradient_steps: optimiser steps after each rollout
    :param pool_size: keep only this many episodes
    :param pool_keeps: which ones a full pool keeps. With "best", every quantile improves, so the model gains
        even before it has learned what its tokens mean.
    :param kl_coef: weight of the exact KL to the reference, for each token
    :param ent_coef: weight of the entropy bonus
    :param kl_target: adapt `kl_coef` so that pool episodes average this many nats
    :param entropy_target: adapt `ent_coef` so that pool episodes average this negative log-likelihood
    :param horizon: examples over which an adapted coefficient changes by at most 20%
    :param token_rate_factor: the reward tokens' embeddings learn this many times faster than other weights
    """

    reference: ModelSource | None = option(None, frozen=True)
    n_quantiles: int = option(5, ge=2, frozen=True)
    gradient_steps: int = option(16, ge=1)
    pool_size: int | None = option(None, frozen=True)
    pool_keeps: Literal["newest", "best"] = option("newest", frozen=True)
    kl_coef: float = option(0.05, ge=0)
    ent_coef: float = option(0.06)
    kl_target: float | None = option(None, gt=0)
    entropy_target: float | None = option(None, gt=0)
    horizon: int = option(2500, ge=1)
    token_rate_factor: float = option(1.0, gt=0)

    @property
    def reference_lm(self) -> LanguageModel:
        """The model that the KL is measured from."""
        return self.policy.reference() if self.reference is None else self._other_reference

    def train(self, rollout: Rollout) -> None:
        scored = rollout[rollout.mask.any(1).nonzero()[:, 0].tolist()]
        is_one_turn = len(scored.transcripts) == len(scored) and all(
            each.is_one_turn for each in scored.transcripts
        )
        require(is_one_turn, "Quark takes only episodes of one turn.")
        self.pool.add(scored.transcripts, scored.rewards.sum(1).tolist())
        if len(self.pool.episodes) < self.n_quantiles:  # A scorer has skipped the rest.
            return
        episodes = self.pool.episodes
        tokens = self.policy.lm.vocab_size + self.pool.quantiles(self.n_quantiles)
        start = self._current_progress_remaining
        end = 1 - self.num_timesteps / max(self._total_timesteps, 1)
        progress = np.linspace(start, max(0, end), self.gradient_steps, endpoint=False).tolist()
        for remaining, rows in zip(progress, self._minibatches(), strict=False):
            self._current_progress_remaining = remaining
            self._step([episodes[row].with_prefix((int(tokens[row]),)) for row in rows])
        self.logger.record("train/pool_size", len(episodes))
        self.logger.record("train/kl_coef", self.kl_coef)
        self.logger.record("train/ent_coef", self.ent_coef)

    def aim(self, episodes: AllEpisodes) -> torch.Tensor:
        """The best quantile fills with the best episodes, so the loss is minimised on those, and nowhere else."""
        scores = episodes.rewards.sum(1)
        best = scores == scores.max()
        has_best_prompt = episodes.prompts[:, None] == episodes.prompts[best]
        agrees = (episodes.tokens[:, None] == episodes.tokens[best]).cumprod(2) * has_best_prompt[:, :, None]
        is_best_token = agrees.any(1)
        is_best_context = torch.cat([has_best_prompt.any(1, keepdim=True), is_best_token[:, :-1]], dim=1)
        penalties = episodes.kl_rewards - self.ent_coef * episodes.log_probs
        return is_best_token / episodes.log_probs.exp() + is_best_context * penalties

    def terms(self, episodes: list[Transcript]) -> torch.Tensor:
        """Negative log-likelihood, KL and entropy, [tokens, 3], of episodes that begin with a reward token."""
        lm, reference = self.policy.lm, self.reference_lm
        hidden = lm.hidden(episodes, prefixed=False)
        unprefixed = [Transcript.of(prompt[1:], completion) for prompt, completion in episodes]
        reference_hidden = reference.hidden(unprefixed)
        sampled = [token for episode in episodes for token in episode.completion]
        tokens = torch.tensor(sampled, device=self.device)
        size = lm.vocab_size + self.n_quantiles

        def compute(chunk: slice) -> torch.Tensor:
            theirs = reference.logits(reference_hidden[chunk])
            return _terms_in_slices(lm.logits(hidden[chunk], size), theirs, tokens[chunk])

        return in_chunks(compute, len(tokens), size)

    def _step(self, episodes: list[Transcript]) -> None:
        lengths = np.array([len(episode.completion) for episode in episodes])
        sums = torch.zeros(3, device=self.device)

        def loss(rows: list[int]) -> torch.Tensor:
            terms = self.terms([episodes[row] for row in rows]).sum(0)
            sums.add_(terms.detach() * (not self.learner.is_padding_pass))
            nll, kl, entropy = terms
            return (nll + self.kl_coef * kl - self.ent_coef * entropy) / lengths.sum()

        first = self.policy.lm.vocab_size
        embeddings = own_rows(self._token_matrices[0], first, first + self.n_quantiles)
        before = embeddings.clone()
        self.optimize(len(episodes), loss, split=self.policy.lm.micro_batcher([[each] for each in episodes]))
        # Adam's step is linear in the rate, so stretching it gives these rows a rate of their own.
        embeddings.copy_(before.lerp(embeddings, self.token_rate_factor))

        nll, kl, entropy = np.sum(distributed.all_gather([sums.tolist()]), axis=0).tolist()
        self.logger.record_mean("train/nll", nll / lengths.sum())
        self.logger.record_mean("train/entropy_loss", -entropy / lengths.sum())
        self.logger.record_mean("train/kl", kl / len(episodes))
        share = len(episodes) / self.horizon
        if self.kl_target:
            self.kl_coef = adapt(self.kl_coef, kl / len(episodes) / self.kl_target - 1, share)
        if self.entropy_target:
            self.ent_coef = adapt(self.ent_coef, 1 - nll / len(episodes) / self.entropy_target, share)

    def _steps_per_rollout(self, episodes: int) -> int:
        return self.gradient_steps

    def _minibatches(self) -> Iterator[list[int]]:
        while True:
            order = self.random.permutation(len(self.pool.episodes)).tolist()
            size = min(self.batch_size, len(order))
            yield from (rows for rows in batched(order, size) if len(rows) == size)

    def _check_options(self) -> None:
        super()._check_options()
        size = self.pool_size
        require(size is None or size >= self.n_quantiles, f"pool_size={size} is below n_quantiles.")
        require(size or self.pool_keeps == "newest", "pool_keeps='best' needs a pool_size.")
        require(not self.kl_target or self.kl_coef > 0, "kl_target adapts kl_coef, which must be above 0.")
        adapts = self.entropy_target is not None
        require(not adapts or self.ent_coef > 0, "entropy_target adapts ent_coef, which must be above 0.")

    def _setup_model(self) -> None:
        self.pool = Pool(self.pool_size, self.pool_keeps)
        lm = self.policy.lm
        require(
            self.reference is not lm.model,
            "The reference is the model that is being trained. Leave `reference` out to use its starting weights.",
        )
        require(
            all(type(layer).__module__.partition(".")[0] != "peft" for layer in (lm.embeddings, lm.head)),
            "Quark adds rows to the embedding and the head, so an adapter must leave both alone. Merge it first.",
        )
        super()._setup_model()
        lm.frozen_blocks = None  # The reward tokens learn through the frozen blocks.
        # Trainable before the reference is copied, so that it keeps its own.
        with lm.editing_embeddings():
            for matrix in token_matrices(lm):
                matrix.requires_grad_()
            keep_fp32_masters(lm.model)
        self.policy.reference()
        with lm.editing_embeddings():
            add_reward_tokens(lm, self.n_quantiles, self._generator)
        self._token_matrices = token_matrices(lm)
        if self.trainable_blocks is not None or lm.has_adapter:
            require(not self.adam.weight_decay, "adam.weight_decay would change Quark's frozen embeddings.")
            for matrix in self._token_matrices:
                matrix.requires_grad_().register_post_accumulate_grad_hook(RowsFrom(lm.vocab_size))

    @functools.cached_property
    def _other_reference(self) -> LanguageModel:
        """Loaded when training starts, so that a checkpoint opens without it."""
        reference = self._load_frozen_model("reference")
        is_same_size = reference.vocab_size == self.policy.lm.vocab_size
        require(is_same_size, "The reference has another vocabulary size than the model.")
        return reference

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        self.source.env.check_fits(self.reference_lm)
        return super()._setup_learn(*args, **kwargs)

    def _prepare_env(self, env: EnvHandle) -> EnvHandle:
        require(
            not env.penalties, "KL would be applied twice: Quark has its own. Remove the env's KL wrapper."
        )
        is_one_turn = env.rules.max_turns == 1
        require(is_one_turn, "Quark takes only episodes of one turn. For several, use PPO, NLPO or GRPO.")
        require(not env.image_prompt, "Quark takes no images. Use PPO, NLPO or GRPO.")
        explored = rollout_size(env, self.n_episodes)
        require(
            explored >= self.n_quantiles,
            f"A rollout has {explored} episodes, fewer than n_quantiles={self.n_quantiles}. Raise n_episodes.",
        )
        return env

    def _collect(self) -> list[Episode]:
        # The best token means nothing until it has been trained, so the first round explores without it.
        self.source.lm = self.policy.lm if self.policy.updates else self.reference_lm
        return super()._collect()

    def _local_sampler(self) -> LocalSampler:
        return dataclasses.replace(super()._local_sampler(), record=False)

    def _annotate(self, episodes: Sequence[Episode]) -> None:
        measure_kl(episodes[:EPISODES_FOR_KL], self.reference_lm, self.sampling.temperature)

    def _write_model(self, folder: Path, dtype: torch.dtype) -> None:
        super()._write_model(folder, dtype)
        describe_reward_tokens(self.policy.lm, folder)

    def training_state(self) -> tuple[dict[str, Any], state.Tensors]:
        values, tensors = super().training_state()
        return values, tensors | state.under("pool", self.pool.tensors())

    def load_training_state(self, values: dict[str, Any], tensors: state.Tensors) -> None:
        super().load_training_state(values, tensors)
        self.pool.load(state.from_under("pool", tensors))


def _terms_in_slices(
    logits: torch.Tensor, reference_logits: torch.Tensor, tokens: torch.Tensor
) -> torch.Tensor:
    rows = max(1, LOGITS_PER_SLICE // logits.shape[1])
    if not logits.is_cpu or rows >= len(tokens):
        return losses.quark_terms(logits, reference_logits, tokens)
    slices = zip(logits.split(rows), reference_logits.split(rows), tokens.split(rows), strict=True)
    return torch.cat([checkpoint(losses.quark_terms, *each, use_reentrant=False) for each in slices])
