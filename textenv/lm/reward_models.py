"""Reward models as they are trained. Each exports a sequence classifier that gives the same scores."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from textenv.core.transcript import Transcript
from textenv.errors import InputError, require
from textenv.lm import loading
from textenv.lm.adapters import check_trainable, without_adapter, wrapper_of
from textenv.lm.classifier import ClassifierPass
from textenv.lm.export.origin import Origin, stored_dtype
from textenv.lm.load import dtypes
from textenv.lm.load.dtypes import WeightDtype
from textenv.lm.load.settings import two_way_settings
from textenv.lm.loading import ModelSource, TokenizerSource, is_name, tokenizer_for
from textenv.lm.loading import is_classifier as is_classifier
from textenv.lm.model import LanguageModel
from textenv.lm.network import Network


def merged(model: Any) -> PreTrainedModel:
    """Returns a plain model that computes the same as `model` with its adapter."""
    if (adapted := wrapper_of(model)) is None:
        return model
    check_trainable(adapted)
    return without_adapter(adapted, merge=True)


def is_decoder_only(config: PreTrainedConfig) -> bool:
    # BERT and its kin have a causal class too, but their weights were not trained for it.
    reads_both_ways = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    reads_both_ways |= bool(two_way_settings(config).keys() - {"is_decoder"})
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return causal and not (reads_both_ways or config.is_encoder_decoder)


def as_language_model(classifier: PreTrainedModel) -> tuple[PreTrainedModel, nn.Linear]:
    """Puts a classifier's layers under a tied language-model head. Returns that, and its scoring head."""
    classifier = merged(classifier)
    head = _scoring_head(classifier)
    config = copy.deepcopy(classifier.config)
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = True
    model = _around(transformers.AutoModelForCausalLM, config, classifier)
    output = model.get_output_embeddings()
    output.weight = model.get_input_embeddings().weight
    if output.bias is not None:
        output.bias = nn.Parameter(output.weight.new_zeros(len(output.weight)))
    return model, head


def _around(auto: Any, config: PreTrainedConfig, donor: PreTrainedModel) -> PreTrainedModel:
    with torch.device("meta"):
        model = auto.from_config(config, trust_remote_code=False)
    setattr(model, model.base_model_prefix, donor.base_model)
    return model.eval()


def _scoring_head(classifier: PreTrainedModel) -> nn.Linear:
    own = [child for child in classifier.children() if child is not classifier.base_model]
    heads = [child for child in own if list(child.parameters())]
    if is_decoder_only(classifier.config) and len(heads) == 1:
        [head] = heads
        if isinstance(head, nn.Linear) and head.out_features == 1:
            return head
    raise InputError(
        f"{type(classifier).__name__} is not a decoder-only reward model with one output, so it cannot give a "
        "value for each token."
    )


class DecoderReward(LanguageModel):
    """Reads a score at the last token. It keeps its language-model head, and reads a shared prompt once."""

    def __init__(
        self,
        model: ModelSource,
        tokenizer: TokenizerSource | None,
        device: torch.device,
        weights: WeightDtype = "fp32",
    ) -> None:
        tokenizer = tokenizer_for(model, tokenizer)
        source, base_dtype = model, stored_dtype(model)
        trained_head = None
        config = loading.load_config(model)
        require(
            type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
            f"transformers has no sequence classifier for {config.model_type!r}. Start from another model.",
        )
        if is_classifier(model):
            model, trained_head = as_language_model(loading.load_classifier(model, weights))
        elif is_name(model):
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
        """Returns the scores [texts], and for each text the states that predict its completion's tokens."""
        lengths = [len(text.completion) + 1 for text in texts]
        states = self.hidden([text.with_action(0) for text in texts]).split(lengths)
        last = torch.stack([own[self._last_read(text)] for own, text in zip(states, texts, strict=True)])
        return last @ self.score_weight[0], [own[:-1] for own in states]

    def as_classifier(self, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
        """Puts the model's own layers under the scoring head."""
        model = self.plain_model(dtype=dtype)
        config = copy.deepcopy(model.config)
        config.num_labels = 1
        config.get_text_config().pad_token_id = self.pad_id
        classifier = _around(transformers.AutoModelForSequenceClassification, config, model)
        head = _scoring_head(classifier)
        head.weight = nn.Parameter(self.score_weight.detach().clone())
        if head.bias is not None:
            head.bias = nn.Parameter(head.weight.new_zeros(1))
        return classifier

    def _last_read(self, text: Transcript) -> int:
        """Finds the last token that is not padding, as a classifier does. The stop token often is."""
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
        weights: WeightDtype = "fp32",
    ) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)  # For the new head.
            loaded = loading.load_for_one_score(model, weights)
        require(
            is_classifier(loaded) and loaded.config.num_labels == 1,
            f"Give a name, a folder or a sequence classifier with one output, not this {type(loaded).__name__}.",
        )
        super().__init__(loaded, tokenizer_for(model, tokenizer), device, weights)
        if is_name(model):
            self.base_dtype = stored_dtype(model)
            self.origin = Origin.of(self.model, model)
        self._classify = ClassifierPass(self.model, self.tokenizer)

    def train_only(self, top_blocks: int | None, vision: bool = False) -> None:
        super().train_only(top_blocks, vision)
        for child in self.model.children():
            if child is not self.model.base_model and not hasattr(child, "modules_to_save"):
                child.requires_grad_(True)
        dtypes.keep_fp32_masters(self.model)

    def read(self, texts: Sequence[Transcript]) -> tuple[torch.Tensor, list[torch.Tensor]]:
        with self.running(self.in_place_layers()):
            return self._classify([text.ids for text in texts])[:, 0], []

    def as_classifier(self, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
        return self.plain_model(dtype=dtype)
