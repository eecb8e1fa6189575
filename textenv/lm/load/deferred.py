"""Loads a model with the matrices of its layers on `meta`, and then one layer at a time, for a run that shards it.

transformers reads each layer itself, so it renames, joins and casts the weights just as it does for a whole model.
"""

import functools
import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn
from transformers import AutoConfig, GenerationConfig
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file
from transformers.utils import logging as transformers_logging

from textenv.lm.modules import Place, weights_replaced

# On a module: for each of its weights that is still on `meta`, what reads its layer, and its name in that.
_SOURCES = "_textenv_sources"
_deferring = ContextVar("deferring", default=False)


@contextmanager
def deferring(on: bool = True) -> Iterator[None]:
    """Leaves the layers of the models that are loaded by name on `meta`."""
    token = _deferring.set(on)
    try:
        yield
    finally:
        _deferring.reset(token)


def from_pretrained(auto: Any, name: str, **options: Any) -> Any:
    """Loads a model with an auto class. While `deferring`, one in plain safetensors has its layers on `meta`."""
    if not _deferring.get():
        return auto.from_pretrained(name, **options)
    where: dict[str, Any] = {"revision": options.get("revision")}
    config = AutoConfig.from_pretrained(name, trust_remote_code=False, **where)
    is_plain = options.keys() <= {"revision", "dtype", "output_loading_info", "trust_remote_code"}
    is_plain &= not any(getattr(config, key, None) for key in ("quantization_config", "transformers_weights"))
    if not is_plain or not (files := safetensors_of(name, **where)):
        return auto.from_pretrained(name, **options)
    with torch.device("meta"):
        built = auto.from_config(config, trust_remote_code=False)
    build = functools.partial(type(built).from_pretrained, None, config=built.config, dtype=options["dtype"])

    def layer_of(key: str) -> dict[str, torch.Tensor]:
        """Returns the model's tensors, with the layer that `key` lies in and no other."""
        for layer in (_layer_number(key), r"\d+"):  # The files may number their layers in another way.
            with quietly():
                part = build(state_dict=_read(files, layer), use_kernels=False)
            if not (tensors := part.state_dict())[key].is_meta:
                break
        return tensors

    model, report = build(state_dict=_read(files, None), output_loading_info=True)
    for key, tensor in model.state_dict(keep_vars=True).items():
        path, _, own = key.rpartition(".")
        if tensor.is_meta and isinstance(tensor, nn.Parameter):
            vars(model.get_submodule(path)).setdefault(_SOURCES, {})[own] = layer_of, key
        elif tensor.is_meta:
            setattr(model.get_submodule(path), own, layer_of(key)[key])
    model.name_or_path = model.config.name_or_path = name
    if model.can_generate():
        with suppress(OSError):  # Many models have no such file.
            model.generation_config = GenerationConfig.from_pretrained(name, **where)
    return model, report


def load(root: nn.Module, device: torch.device | str = "cpu") -> None:
    """Reads the weights of `root` that are still on `meta`."""
    layer: dict[str, torch.Tensor] = {}
    for module, name in _places(root):
        layer_of, key = vars(module)[_SOURCES].pop(name)
        if key not in layer or layer[key].is_meta:
            layer = layer_of(key)
        placeholder = module.get_parameter(name)
        weight = layer[key].to(device, placeholder.dtype)
        setattr(module, name, nn.Parameter(weight, placeholder.requires_grad))


def is_deferred(model: nn.Module) -> bool:
    return bool(_places(model))


def is_deferrable(name: str, shape: Sequence[int]) -> bool:
    return len(shape) > 1 and _layer_number(name) is not None


def left_out(model: nn.Module) -> AbstractContextManager[None]:
    """Removes the weights on `meta`, which cannot be moved with the rest of the model."""
    return weights_replaced(dict.fromkeys(_places(model)))


def noise(model: nn.Module, device: torch.device | str = "cpu") -> AbstractContextManager[None]:
    """Replaces them by noise, for probes and for peft to place an adapter by. One shape has one set of numbers."""
    drawn: dict[tuple[torch.Size, torch.dtype], nn.Parameter] = {}
    stand_ins = {}
    for module, name in _places(model):
        weight = module.get_parameter(name)
        kind = weight.shape, weight.dtype
        if kind not in drawn:
            numbers = torch.randn(weight.shape, generator=torch.Generator().manual_seed(len(drawn)))
            numbers /= math.sqrt(max(weight.shape))
            drawn[kind] = nn.Parameter(numbers.to(device, weight.dtype), requires_grad=False)
        stand_ins[module, name] = drawn[kind]
    return weights_replaced(stand_ins)


def weight_files(name: str, **where: Any) -> list[Path]:
    """Returns a model's safetensors files, after their index if they have one. It downloads them if need be."""
    for first in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME):
        if found := cached_file(name, first, _raise_exceptions_for_missing_entries=False, **where):
            is_index = first == SAFE_WEIGHTS_INDEX_NAME
            parts = set(json.loads(Path(found).read_bytes())["weight_map"].values()) if is_index else set()
            files = [cached_file(name, part, **where) for part in sorted(parts)]
            return [Path(str(file)).absolute() for file in (found, *files)]
    return []


def safetensors_of(name: str, **where: Any) -> list[Path]:
    return [file for file in weight_files(name, **where) if file.suffix == ".safetensors"]


def _read(files: Sequence[Path], layer: str | None) -> dict[str, torch.Tensor]:
    """Reads the vectors, and the matrices of the layers whose number matches, or with None those in no layer."""
    tensors = {}
    for path in files:
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                shape = file.get_slice(name).get_shape()
                if len(shape) < 2 or re.fullmatch(layer or "", _layer_number(name) or ""):
                    tensors[name] = file.get_tensor(name).clone()  # Or the whole file stays mapped.
                else:
                    tensors[name] = torch.empty(shape, device="meta").as_subclass(_Unread)
    return tensors


class _Unread(torch.Tensor):
    """Stays on `meta` when transformers moves it to its device."""

    def to(self, device: object = None, dtype: torch.dtype | None = None) -> torch.Tensor:  # type: ignore[override]
        return torch.empty(self.shape, dtype=dtype, device="meta")


def _places(root: nn.Module) -> list[Place]:
    return [(module, name) for module in root.modules() for name in vars(module).get(_SOURCES, ())]


def _layer_number(name: str) -> str | None:
    return next((part for part in name.split(".") if part.isdecimal()), None)


@contextmanager
def quietly() -> Iterator[None]:
    """Hides transformers' progress bars and reports, for work that is done again and again."""
    has_bars, verbosity = transformers_logging.is_progress_bar_enabled(), transformers_logging.get_verbosity()
    transformers_logging.disable_progress_bar()
    transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        if has_bars:
            transformers_logging.enable_progress_bar()
