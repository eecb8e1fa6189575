"""Policy classes that put a pretrained language model inside unmodified Stable-Baselines3 algorithms.

Every step and every training sample is a forward pass over the whole text, so they are several times slower
than textenv's own agents.
"""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from textenv.core.episode import Segment
from textenv.core.observation import read_segments
from textenv.core.transcript import Transcript
from textenv.envs.stack import AnyEnv
from textenv.errors import require
from textenv.lm.loading import ModelSource, TokenizerSource, is_name
from textenv.lm.log_probs import episode_log_probs
from textenv.lm.model import LanguageModel
from textenv.rollouts.env_handle import EnvHandle

__all__ = ["LMActorCriticPolicy", "LMDQNPolicy"]

NO_IMAGES = "SB3's algorithms see only observations, which hold no images. Use one of textenv's own."


class LMFeatures(BaseFeaturesExtractor):
    """The hidden state that predicts the next token. A `LanguageModel` is trained in place."""

    # Finite, since TRPO's KL has no gradient at minus infinity.
    BARRED_LOGIT = -1e4
    # TRPO does, and the fused attention kernels cannot.
    differentiates_twice = True

    def __init__(
        self,
        observation_space: spaces.Space[Any],
        model: ModelSource | LanguageModel,
        tokenizer: TokenizerSource | None,
        trainable_blocks: int | None,
        max_new_tokens: int | None,
    ) -> None:
        if not isinstance(lm := model, LanguageModel):
            lm = load_copy(lm, tokenizer)
            lm.train_only(trainable_blocks)
        require(
            max_new_tokens or not lm.is_encoder_decoder,
            "An encoder-decoder must tell prompt from completion: add the env's max_new_tokens to policy_kwargs.",
        )
        tokens = int(observation_space["input_ids"].high.max()) + 1  # type: ignore[index]
        size = min([len(lm.tokenizer), *lm.prefix])
        require(tokens == size, f"The model has another vocabulary ({size}) than the env ({tokens}).")
        super().__init__(observation_space, lm.head.weight.shape[1])
        self.lm = lm
        self._max_new_tokens = max_new_tokens or 1
        self._lacking = size - lm.vocab_size

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """One for each action. Tokens that the model lacks are never chosen."""
        logits = self.lm.logits(hidden)
        return (
            nn.functional.pad(logits, (0, self._lacking), value=self.BARRED_LOGIT)
            if self._lacking
            else logits
        )

    def forward(self, observations: dict[str, torch.Tensor]) -> torch.Tensor:
        # SB3 has cast the ids to float32, which holds them exactly.
        arrays = {key: values.cpu().numpy() for key, values in observations.items()}
        return self.hidden(read_segments(arrays, self._max_new_tokens))

    def hidden(self, contexts: list[Segment]) -> torch.Tensor:
        with sdpa_kernel(SDPBackend.MATH) if self.differentiates_twice else nullcontext():
            return self.lm.next_hidden([each.transcript for each in contexts])


class LMPolicy:
    """The `policy_kwargs` that every one of these policies takes.

    :param model: a hub name, a folder or a loaded model. A loaded one is copied, and stays as it is.
    :param tokenizer: by default the model's own
    :param trainable_blocks: train only this many top blocks, instead of all weights
    :param max_new_tokens: the env's; needed only for an encoder-decoder
    """

    features_class = LMFeatures
    features_extractor_kwargs: dict[str, Any]
    optimizer_class: Any
    optimizer_kwargs: dict[str, Any]

    def __init__(
        self,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        lr_schedule: Schedule,
        *,
        model: ModelSource | None = None,
        tokenizer: TokenizerSource | None = None,
        trainable_blocks: int | None = None,
        max_new_tokens: int | None = None,
        optimizer_class: type[torch.optim.Optimizer] = torch.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        use_sde: bool = False,
    ) -> None:
        require(model is not None, "Name the language model: policy_kwargs={'model': ...}.")
        require(not use_sde, "use_sde is for continuous actions.")
        features = {"model": model, "tokenizer": tokenizer}
        extractor_kwargs = features | {"trainable_blocks": trainable_blocks, "max_new_tokens": max_new_tokens}
        super().__init__(  # type: ignore[call-arg]
            observation_space,
            action_space,
            lr_schedule,
            net_arch=[],
            features_extractor_class=self.features_class,
            features_extractor_kwargs=extractor_kwargs,
            optimizer_class=optimizer_class,
            optimizer_kwargs=optimizer_kwargs,
        )

    def _get_constructor_parameters(self: Any) -> dict[str, Any]:
        names = ("observation_space", "action_space", "optimizer_class", "optimizer_kwargs")
        given = {name: getattr(self, name) for name in names} | self.features_extractor_kwargs
        return given | {"lr_schedule": self._dummy_schedule}


class LMActorCritic(LMPolicy):
    """The model's own head is the actor. SB3's `_build` would make another, and overwrite the weights."""

    features_extractor: Any

    @property
    def lm(self) -> LanguageModel:
        return self.features_extractor.lm

    def log_probs(self, transcripts: Sequence[Transcript]) -> list[np.ndarray]:
        """Returns the log-prob of each action of each transcript, with no action mask."""
        return episode_log_probs(self.lm, transcripts)

    def bind(self, env: AnyEnv) -> None:
        """Makes the KL wrappers of `env` measure this policy, by default against its `model`."""
        handle = EnvHandle(env)
        require(not handle.image_prompt, NO_IMAGES)
        handle.attach_model(self.lm)
        require(handle.penalties, "This env has no KL wrapper to bind to.")
        start = self.features_extractor_kwargs["model"]
        handle.bind_kl(self.log_probs, 1.0, lambda: load_copy(start, self.lm.tokenizer).to(self.lm.device))

    def named_parameters(self, *args: Any, **kwargs: Any) -> Any:
        """TRPO fails on a frozen weight, and takes any with "value" in its name for the critic's."""
        for name, weight in super().named_parameters(*args, **kwargs):  # type: ignore[misc]
            if weight.requires_grad:
                yield (name if name.startswith("value_net") else name.replace("value", "v")), weight

    def _build(self: Any, lr_schedule: Schedule) -> None:
        self._build_mlp_extractor()
        self.action_net = self.features_extractor.logits
        self.value_net = zero_value_net(self.features_dim)
        self.optimizer = self.optimizer_class(self.parameters(), lr=lr_schedule(1), **self.optimizer_kwargs)


class LMActorCriticPolicy(LMActorCritic, ActorCriticPolicy):  # type: ignore[misc]
    """For `PPO`, `A2C` and sb3-contrib's `TRPO`."""


class DuelingQ(QNetwork):
    """Q is a value, less how far a token's logit is below the best, so at first greedy play is the model's."""

    # Logits differ by tens, and rewards by about one.
    LOGIT_SCALE = 0.1

    def __init__(
        self, observation_space: spaces.Space[Any], action_space: spaces.Discrete, features: LMFeatures
    ) -> None:
        super(QNetwork, self).__init__(observation_space, action_space, features_extractor=features)
        self.value_net = zero_value_net(features.features_dim)

    def forward(self, obs: Any) -> torch.Tensor:
        features: Any = self.features_extractor
        hidden = self.extract_features(obs, features)
        logits = features.logits(hidden)
        return self.value_net(hidden) + self.LOGIT_SCALE * (logits - logits.amax(1, keepdim=True))


class LMDQNPolicy(LMPolicy, DQNPolicy):
    """For `DQN`. Its policy is greedy, so a KL penalty has no meaning."""

    def make_q_net(self) -> QNetwork:
        features: Any = self.make_features_extractor()
        return DuelingQ(self.observation_space, self.action_space, features).to(self.device)  # type: ignore[arg-type]


def load_copy(model: ModelSource, tokenizer: TokenizerSource | None) -> LanguageModel:
    """SB3 saves `policy_kwargs`, so the model in them must stay the one that training began with."""
    return LanguageModel(model if is_name(model) else copy.deepcopy(model), tokenizer, "cpu")


def zero_value_net(width: int) -> nn.Module:
    linear = nn.Linear(width, 1)
    for weight in linear.parameters():
        nn.init.zeros_(weight)
    return nn.Sequential(nn.RMSNorm(width, elementwise_affine=False), linear)
