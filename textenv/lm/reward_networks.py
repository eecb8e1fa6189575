"""Reward models as they are trained. Each exports a sequence classifier that gives the same scores."""

from collections.abc import Sequence

import torch
from torch import nn
from transformers import PreTrainedModel

from textenv.core.transcript import Transcript
from textenv.errors import require
from textenv.lm import loading, reward_heads, storage
from textenv.lm.classifying import ClassifierPass
from textenv.lm.loading import ModelSource, TokenizerSource, tokenizer_for
from textenv.lm.model import LanguageModel
from textenv.lm.network import Network
from textenv.lm.origin import Origin, stored_dtype
from textenv.lm.storage import Weights


class DecoderReward(LanguageModel):
    """Reads a score at the last token. It keeps its language-model head, and reads a shared prompt once."""

    def __init__(
        self,
        model: ModelSource,
        tokenizer: TokenizerSource | None,
        device: torch.device,
        weights: Weights = "fp32",
    ) -> None:
        tokenizer = tokenizer_for(model, tokenizer)
        source, base_dtype = model, stored_dtype(model)
        trained_head = None
        reward_heads.check_has_classifier(loading.load_config(model))
        if reward_heads.is_classifier(model):
            model, trained_head = reward_heads.as_language_model(loading.load_classifier(model, weights))
        elif loading.is_name(model):
            model = loading.load_to_score_with(model, weights)
        super().__init__(model, tokenizer, device, weights)
        self.base_dtype = base_dtype
        if not self.has_adapter:
            self.origin = Origin.of(self.model, source)
        self.can_write = trained_head is None
        start = torch.zeros(1, self.head.weight.shape[1]) if trained_head is None else trained_head.weight
        self.score_weight = nn.Parameter(start.detach().to(self.device, torch.float32, copy=True))
        self.pad_id = getattr(self.model.config.get_text_config(), "pad_token_id", None)
        if trained_head is None:  # One that is trained goes on reading the token that it has read so far.
            ids = (self.pad_id, tokenizer.pad_token_id, tokenizer.eos_token_id)
            self.pad_id = next((token for token in ids if token is not None and token >= 0), None)

    def read(self, texts: Sequence[Transcript]) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The scores [texts], and for each text the states that predict its completion's tokens."""
        lengths = [len(text.completion) + 1 for text in texts]
        states = self.hidden([text.with_action(0) for text in texts]).split(lengths)
        last = torch.stack([own[self._last_read(text)] for own, text in zip(states, texts, strict=True)])
        return last @ self.score_weight[0], [own[:-1] for own in states]

    def as_classifier(self, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
        return reward_heads.as_classifier(self.plain_model(dtype=dtype), self.score_weight, self.pad_id)

    def _last_read(self, text: Transcript) -> int:
        """A classifier reads the last token that is not its padding, which is often the stop token too."""
        return max((end for end, token in enumerate(text.completion, 1) if token != self.pad_id), default=0)


class ClassifierReward(Network):
    """Any other sequence classifier, such as BERT's, through its own forward pass."""

    can_write = False

    def __init__(
        self,
        model: ModelSource,
        tokenizer: TokenizerSource | None,
        device: torch.device,
        seed: int,
        weights: Weights = "fp32",
    ) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)  # For the new head.
            loaded = loading.load_for_one_score(model, weights)
        require(
            reward_heads.is_classifier(loaded) and loaded.config.num_labels == 1,
            f"Give a name, a folder or a sequence classifier with one output, not this {type(loaded).__name__}.",
        )
        super().__init__(loaded, tokenizer_for(model, tokenizer), device, weights)
        if loading.is_name(model):
            self.base_dtype = stored_dtype(model)
            self.origin = Origin.of(self.model, model)
        self._classify = ClassifierPass(self.model, self.tokenizer)

    def train_only(self, top_blocks: int | None) -> None:
        super().train_only(top_blocks)
        for child in self.model.children():
            if child is not self.model.base_model and not hasattr(child, "modules_to_save"):
                child.requires_grad_(True)
        storage.keep_masters(self.model)

    def read(self, texts: Sequence[Transcript]) -> tuple[torch.Tensor, list[torch.Tensor]]:
        with self.running(self.lean_layers()):
            return self._classify([text.ids for text in texts])[:, 0], []

    def as_classifier(self, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
        return self.plain_model(dtype=dtype)
