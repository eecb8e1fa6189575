"""Writes a model so that plain transformers loads the same one."""

import copy
from collections.abc import Collection, Sequence
from pathlib import Path

from transformers import GenerationConfig, PreTrainedModel
from transformers.utils import GENERATION_CONFIG_NAME

from textenv.lm import settings, tying
from textenv.lm.copies import light_copy
from textenv.lm.loading import as_ids


def stopping_at(own: GenerationConfig, ids: Collection[int], strings: Sequence[str]) -> GenerationConfig:
    """`own`, with the stops of training."""
    config = copy.deepcopy(own)
    # The model's own stay first, since `generate` may pad with the first.
    ordered = list(
        dict.fromkeys([*(token for token in as_ids(own.eos_token_id) if token in ids), *sorted(ids)])
    )
    if ordered != as_ids(own.eos_token_id):
        config.eos_token_id = ordered
    config.stop_strings = list(strings) or None
    if config.to_dict() != own.to_dict():
        # Or transformers may take it for a copy of config.json, and make it from that again.
        config._from_model_config = False
    return config


def write_generation_config(config: GenerationConfig, folder: Path) -> None:
    """`save_pretrained` refuses settings that loading accepts, such as a temperature without `do_sample`."""
    config.to_json_file(folder / GENERATION_CONFIG_NAME, use_diff=True, keys_to_pop=["compile_config"])


def write_model(model: PreTrainedModel, folder: Path, generation: GenerationConfig | None = None) -> None:
    saved = light_copy(model)
    tying.make_config_agree(saved)
    for config in settings.parts_of(saved):
        # It needs eager attention, a choice that is not saved; and transformers refuses to save it without.
        config.output_attentions = False
    saved.generation_config = GenerationConfig()
    saved.save_pretrained(folder)
    if generation is not None:
        write_generation_config(generation, folder)
