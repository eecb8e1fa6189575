"""Writes a model so that plain transformers loads the same one. A large one can be written block by block."""

import copy
import json
import re
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Literal, get_args

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import GenerationConfig, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import GENERATION_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from textenv.errors import require, require_choice
from textenv.lm import adapters
from textenv.lm.load import dtypes, settings, tying
from textenv.lm.loading import STAND_INS, Tokenizer, as_ids
from textenv.lm.modules import full_copy, light_copy
from textenv.lm.sharding import Shards, fetched

# "base" is the dtype that the starting model was stored in.
ExportDtype = Literal["fp32", "bf16", "fp16", "base"]


def stopping_at(
    own: GenerationConfig, ids: Collection[int], strings: Sequence[str], tokenizer: Tokenizer
) -> GenerationConfig:
    """Returns a copy of `own` with the stops of training."""
    config = copy.deepcopy(own)
    # `generate` refuses stop strings unless it is given the tokenizer. A single byte never spans two tokens, so
    # the tokens that hold it can stand in. A space is the exception: a decoder may add or drop one.
    characters = [stop for stop in strings if len(stop.encode()) == 1 and stop != " "]
    config.stop_strings = [stop for stop in strings if stop not in characters] or None
    if config.stop_strings:
        warnings.warn(
            f"The export stops at {config.stop_strings}, so transformers needs its tokenizer too: "
            "model.generate(**inputs, tokenizer=tokenizer).",
            stacklevel=2,
        )
    tokens = [[token] for token in range(len(tokenizer))]
    texts = enumerate(tokenizer.batch_decode(tokens, skip_special_tokens=True) if characters else ())
    stand_ins = [token for token, text in texts if token not in ids and set(characters) & set(text)]
    vars(config).pop(STAND_INS, None)
    if stand_ins:
        setattr(config, STAND_INS, stand_ins)
    # The model's own stay first, since `generate` may pad with the first.
    kept = [token for token in as_ids(own.eos_token_id) if token in ids]
    ordered = list(dict.fromkeys([*kept, *sorted(ids), *stand_ins]))
    if ordered != as_ids(own.eos_token_id):
        config.eos_token_id = ordered
    if config.to_dict() != own.to_dict():
        # Or transformers may take it for a copy of config.json, and make it from that again.
        config._from_model_config = False
    return config


def write_generation_config(config: GenerationConfig, folder: Path) -> None:
    """Writes it directly. `save_pretrained` refuses settings that loading accepts, such as a bare temperature."""
    config.to_json_file(folder / GENERATION_CONFIG_NAME, use_diff=True, keys_to_pop=["compile_config"])


def dtype_of(choice: ExportDtype, base: torch.dtype, is_adapter: bool = False) -> torch.dtype:
    require_choice("dtype of an export", choice, get_args(ExportDtype))
    require(not is_adapter or choice == "fp32", f"An adapter is exported in fp32, not {choice!r}.")
    return base if choice == "base" else dtypes.DTYPES[choice]


def round_to(model: nn.Module, dtype: torch.dtype | None, exact: Collection[str] = ()) -> None:
    """Casts `model` in place, unless `dtype` is None. Weights that match a pattern in `exact` stay as they are."""
    for name, weight in model.named_parameters():
        if dtype and weight.dtype != dtype and not any(re.search(pattern, name) for pattern in exact):
            weight.data = weight.data.to(dtype)
            require(
                dtype != torch.float16 or weight.isfinite().all(),
                f"The weight {name} is too large for fp16. Export in bf16 or fp32.",
            )


def write_configs(model: PreTrainedModel, folder: Path) -> None:
    """Writes the model's config and generation config, without its weights."""
    config = copy.deepcopy(model.config)
    config.output_attentions = config.get_text_config().output_attentions = False
    config.save_pretrained(folder)
    write_generation_config(model.generation_config, folder)


def write_model(
    model: PreTrainedModel,
    folder: Path,
    generation: GenerationConfig | None = None,
    dtype: torch.dtype | None = None,
) -> None:
    """Writes `model`, which stays as it is. With no `dtype`, each weight keeps its own."""
    saved = light_copy(model)
    round_to(saved, dtype, dtypes.kept_in_fp32(model))
    tying.make_config_agree(saved)
    for config in settings.parts_of(saved):
        # It needs eager attention, a choice that is not saved; and transformers refuses to save it without.
        config.output_attentions = False
        config.dtype = dtype or config.dtype
    saved.generation_config = GenerationConfig()
    saved.save_pretrained(folder)
    if generation is not None:
        write_generation_config(generation, folder)


def add_blocks(
    model: PreTrainedModel,
    blocks: Sequence[nn.Module],
    shards: Shards | None,
    folder: Path,
    dtype: torch.dtype | None,
) -> None:
    """Adds a file for each block to a folder that holds the rest of the model.

    :param dtype: that of an export, which has its adapter merged in; None for a checkpoint, which has neither
    """
    names = {module: name for name, module in model.named_modules()}
    count = len(blocks) + 1
    files = [folder / f"model-{number:05d}-of-{count:05d}.safetensors" for number in range(1, count + 1)]
    (folder / SAFE_WEIGHTS_NAME).rename(files[0])
    for file, block in zip(files[1:], blocks, strict=True):
        plain = shards.plain_block(block, fetched) if shards else full_copy(block, "cpu")
        dtypes.restore_plain(plain, dtype or torch.bfloat16)
        plain = adapters.unload(plain, merge=dtype is not None)
        round_to(plain, dtype, dtypes.kept_in_fp32(model))
        # In the layout of the model's own files, as `save_pretrained` has it.
        tensors = revert_weight_conversion(model, plain.state_dict(prefix=f"{names[block]}."))
        save_file({name: each.contiguous() for name, each in tensors.items()}, file, {"format": "pt"})
    # The files are only mapped, and not read.
    sizes = [(name, file.name, each.nbytes) for file in files for name, each in load_file(file).items()]
    total = sum(size for *_, size in sizes)
    index = {"metadata": {"total_size": total}, "weight_map": {name: file for name, file, _ in sizes}}
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2), encoding="utf-8")
