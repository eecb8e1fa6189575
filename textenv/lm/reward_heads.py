"""A decoder-only reward model is a language model with another head. This turns each into the other."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from textenv.errors import InputError, require
from textenv.lm.adapters import base_model_of, check_trainable, without_adapter, wrapper_of
from textenv.lm.loading import ModelSource, adapter_task, is_name, load_config
from textenv.lm.settings import two_way_settings


def is_classifier(source: ModelSource) -> bool:
    if is_name(source) and (task := adapter_task(source)):
        return task == "SEQ_CLS"
    classes = (
        (load_config(source).architectures or ())
        if is_name(source)
        else [type(base_model_of(source)).__name__]
    )
    return any(name.endswith("ForSequenceClassification") for name in classes)


def merged(model: Any) -> PreTrainedModel:
    """A model with an adapter, as a plain one that computes the same."""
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
    """The classifier's own layers under a language-model head that costs no memory, and its scoring head."""
    classifier = merged(classifier)
    head = _scoring_head(classifier)
    config = copy.deepcopy(classifier.config)
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = True
    model = _around(transformers.AutoModelForCausalLM.from_config, config, classifier)
    output = model.get_output_embeddings()
    output.weight = model.get_input_embeddings().weight
    if output.bias is not None:
        output.bias = nn.Parameter(output.weight.new_zeros(len(output.weight)))
    return model, head


def as_classifier(model: PreTrainedModel, weight: torch.Tensor, pad_id: int | None) -> PreTrainedModel:
    """The model's own layers under a head with `weight` [1, width]."""
    config = copy.deepcopy(model.config)
    config.num_labels = 1
    config.get_text_config().pad_token_id = pad_id
    classifier = _around(transformers.AutoModelForSequenceClassification.from_config, config, model)
    head = _scoring_head(classifier)
    head.weight = nn.Parameter(weight.detach().clone())
    if head.bias is not None:
        head.bias = nn.Parameter(weight.new_zeros(1))
    return classifier


def check_has_classifier(config: PreTrainedConfig) -> None:
    require(
        type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
        f"transformers has no sequence classifier for {config.model_type!r} models. Start from another model.",
    )


def _around(
    build: Callable[..., PreTrainedModel], config: PreTrainedConfig, donor: PreTrainedModel
) -> PreTrainedModel:
    with torch.device("meta"):
        model = build(config, trust_remote_code=False)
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
