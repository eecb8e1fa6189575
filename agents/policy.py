"""A language model as a policy: what `predict`, `generate` and the KL wrapper ask of it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from textenv.agents.critic import ValueHead
from textenv.core.prompt_format import PromptFormat
from textenv.core.stop_rules import StopRules
from textenv.core.token_mask import TokenMask
from textenv.core.transcript import Ids, Transcript, as_transcripts, read_observation
from textenv.envs.stack import AnyEnv, AnyVectorEnv, find, layers, prompt_format_of, rules_of
from textenv.errors import require
from textenv.lm.loading import stop_ids_of
from textenv.lm.model import LanguageModel
from textenv.sampling.distribution import Sampling
from textenv.sampling.local import LocalSampler, LocalStream, MaskModel
from textenv.wrappers.action_mask import ActionMaskBase
from textenv.wrappers.kl_penalty import KLPenaltyBase


class PredictState(NamedTuple):
    stream: LocalStream
    updates: int


class TextPolicy(nn.Module):
    """The model, its critic if it has one, and its starting weights once something asks for them."""

    def __init__(self, lm: LanguageModel, sampling: Sampling) -> None:
        super().__init__()
        self.lm = lm
        self.sampling = sampling
        # An env, or a checkpoint, replaces these two with its own.
        self.prompt_format = PromptFormat(lm.tokenizer, is_encoder_decoder=lm.is_encoder_decoder)
        self.rules = StopRules(lm.tokenizer, 20, frozenset(stop_ids_of(lm.model, lm.tokenizer)))
        self.value_head: ValueHead | None = None
        # The value head reads this network, or with none, the model.
        self.critic: LanguageModel | None = None
        self.masks: list[TokenMask] = []
        self.mask_model: MaskModel | None = None
        self.observation_width: int | None = None
        self.updates = 0
        # Its own stream, so that evaluating during a run does not change the run.
        self.generator = torch.Generator(lm.device)
        # In a list, to stay out of `parameters()` and `state_dict()`.
        self._reference: list[LanguageModel] = []

    @property
    def networks(self) -> list[LanguageModel]:
        return [self.lm] if self.critic is None else [self.lm, self.critic]

    def values(self, episodes: Sequence[Transcript], hidden: torch.Tensor | None = None) -> torch.Tensor:
        """The critic's output before each completion token: [tokens].

        A head on the model reads `hidden`, the model's states. Without those, no gradient reaches the model.
        """
        if self.critic is not None:
            hidden = self.critic.hidden(episodes)
        elif hidden is None:
            with torch.no_grad():
                hidden = self.lm.hidden(episodes)
        return self.value_head(hidden) if self.value_head else hidden.new_zeros(len(hidden))

    @property
    def has_reference(self) -> bool:
        return bool(self._reference)

    def reference(self) -> LanguageModel:
        if not self._reference:
            require(
                not self.updates,
                "This agent was trained with no KL term, so it did not keep its starting weights. "
                "Wrap the env in KLPenalty(env, reference=...).",
            )
            self._reference.append(self.lm.frozen_copy(as_reference=True))
        return self._reference[0]

    def adopt(self, envs: AnyVectorEnv) -> None:
        """Takes on the training env's format, stop rules and masks, for `predict` and `generate`."""
        self.prompt_format = prompt_format_of(envs)
        self.rules = rules_of(envs)
        self.lm.stop_ids = self.rules.stop_ids
        self.lm.stop_strings = self.rules.stop_strings
        masks = [wrapper.token_mask for wrapper in find(envs, ActionMaskBase)]
        self.masks = list({str(mask.settings): mask for mask in masks}.values())
        self.observation_width = envs.single_observation_space["input_ids"].shape[0]  # type: ignore[index]
        self.bind(envs)

    def bind(self, env: AnyEnv) -> None:
        """Makes each `KLPenalty` in `env` measure this policy, and gives it to each wrapper with a `bind_policy`."""
        for layer in layers(env):
            if hasattr(type(layer), "bind_policy"):
                layer.bind_policy(self)
        for wrapper in find(env, KLPenaltyBase):
            default = None if wrapper.reference else self.reference()
            wrapper.bind(self.log_probs, self.sampling.temperature, default)

    def log_probs(self, episodes: Sequence[Transcript]) -> list[np.ndarray]:
        """For each episode, the log-prob of each completion token under the distribution that is sampled."""
        return self.sampler(prepack=False).log_probs(as_transcripts(episodes))

    def sampler(self, **changes: Any) -> LocalSampler:
        sampler = LocalSampler(
            self.lm,
            self.sampling,
            self.rules.stop_ids,
            self.generator,
            masks=self.masks,
            mask_model=self.mask_model,
        )
        return dataclasses.replace(sampler, **changes)

    def predict(
        self,
        observation: Mapping[str, np.ndarray],
        state: PredictState | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, PredictState]:
        """The next token, from the observation alone. `state` only saves work: it is a KV cache."""
        require(isinstance(observation, Mapping), "predict takes an observation, without the info beside it.")
        *batch, width = np.shape(observation["input_ids"])
        require(
            not self.lm.is_encoder_decoder or self.observation_width in (None, width),
            "An encoder-decoder needs the max_prompt_tokens and max_new_tokens that it was trained with "
            "to tell prompt from completion.",
        )
        episodes = read_observation(observation, self.rules.max_new_tokens)
        is_current = state is not None and state.updates == self.updates
        if state and is_current and (new_ids := _new_ids(state.stream.transcripts, episodes)):
            stream = state.stream
            stream.advance(range(len(episodes)), new_ids)
        else:
            stream = self.sampler(prepack=False).start(episodes)
        stream.sampler.deterministic = deterministic
        return stream.choose(action_masks).tokens.reshape(batch), PredictState(stream, self.updates)

    def set_training_mode(self, mode: bool) -> None:
        """Part of SB3's interface. Dropout is always off, so both modes are the same."""


def _new_ids(earlier: Sequence[Transcript], now: Sequence[Transcript]) -> list[Ids] | None:
    """What each row has gained, if every one is exactly one step further on."""
    if len(earlier) != len(now):
        return None
    for old, new in zip(earlier, now, strict=True):
        if new.ids[: len(old.ids)] != old.ids or new.actions != (*old.actions, len(old.ids)):
            return None
    return [new.ids[len(old.ids) :] for old, new in zip(earlier, now, strict=True)]
