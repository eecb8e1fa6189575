"""Writes a sharded model one block at a time. One process does so, while the others wait at a barrier."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from textenv.lm import export, storage
from textenv.lm.sharding import fetched

if TYPE_CHECKING:
    from textenv.lm.network import Network

Net = TypeVar("Net", bound="Network")


@contextmanager
def blocks_last(network: Net, folder: Path, dtype: torch.dtype | None) -> Iterator[Net]:
    """Gives the network to write to `folder`. A sharded one comes without its blocks, which are added afterwards.

    :param dtype: that of an export, which has its adapter merged in; None for a checkpoint, which has neither
    """
    if (shards := network.shards) is None:
        yield network
        return
    with shards.left_out():
        shell = network.unsharded("cpu")
    yield shell
    del shell
    blocks = [block for stack in network.stacks for block in stack]
    names = {module: name for name, module in network.model.named_modules()}
    count = len(blocks) + 1
    files = [f"model-{number:05d}-of-{count:05d}.safetensors" for number in range(1, count + 1)]
    (folder / SAFE_WEIGHTS_NAME).rename(folder / files[0])
    for file, block in zip(files[1:], blocks, strict=True):
        plain = shards.plain_block(block, fetched)
        storage.make_plain(plain, dtype or torch.bfloat16)
        plain = _without_adapter(plain, merge=dtype is not None)
        if dtype is not None:
            export.round_to(plain, dtype, storage.kept_in_fp32(network.model))
        tensors = plain.state_dict(prefix=f"{names[block]}.")
        # In the layout of the model's own files, as `save_pretrained` has it.
        tensors = revert_weight_conversion(network.model, tensors)
        save_file(
            {name: each.contiguous() for name, each in tensors.items()}, folder / file, {"format": "pt"}
        )
    _write_index(folder, files)


def _without_adapter(module: Any, merge: bool) -> nn.Module:
    """peft merges or drops an adapter only in a whole model, but its layers can do so by themselves."""
    if hasattr(module, "unload_and_optionally_merge_module"):
        module = module.unload_and_optionally_merge_module(merge=merge, safe_merge=False, adapter_names=None)
    elif hasattr(module, "base_layer"):
        if merge:
            module.merge()
        return _without_adapter(module.base_layer, merge)
    for name, child in list(module.named_children()):
        setattr(module, name, _without_adapter(child, merge))
    return module


def _write_index(folder: Path, files: Iterable[str]) -> None:
    places: dict[str, str] = {}
    size = 0
    for name in files:
        with safe_open(folder / name, "pt") as file:
            keys = file.keys()
            places |= dict.fromkeys(keys, name)
            size += sum(file.get_tensor(key).nbytes for key in keys)
    index = {"metadata": {"total_size": size}, "weight_map": places}
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2), encoding="utf-8")
