"""LoRA adapters, through peft. A model here is a `peft.PeftModel` once it has one."""

import copy
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.utils import find_adapter_config_file

from textenv.errors import InputError, require, require_count, require_positive, unknown

if TYPE_CHECKING:  # It is optional.
    from peft import PeftModel
    from peft.tuners.lora import LoraLayer

# A LoRA update: its two factors, down and up, and its scale.
LowRank = tuple[torch.Tensor, torch.Tensor, float]
_WRAPPER = "_textenv_peft_model"


@dataclass(frozen=True)
class LoRA:
    """Trains low-rank updates to the linear layers of the blocks, and nothing else.

    :param rank: of each update
    :param alpha: an update is scaled by alpha / rank
    :param target_modules: names of the layers, such as "q_proj"; by default every linear layer
    """

    rank: int = 8
    alpha: float = 16.0
    target_modules: Sequence[str] | None = None

    def __post_init__(self) -> None:
        require_count(**{"lora.rank": self.rank})
        require_positive(**{"lora.alpha": self.alpha})
        if (names := self.target_modules) is not None:
            require(names and not isinstance(names, str), "lora.target_modules is a list of names.")


def base_model_of(model: "PeftModel") -> PreTrainedModel:
    """What peft's wrapper holds. Any other model is its own base."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def is_adapter_weight(name: str) -> bool:
    return "lora_" in name or ".modules_to_save." in name


def low_rank_of(layer: "LoraLayer") -> LowRank | None:
    """None unless `layer` adds one plain LoRA update to its base layer's output."""
    if type(layer).__module__ != "peft.tuners.lora.layer" or layer.merged or layer.disable_adapters:
        return None
    if layer.lora_variant or len(layer.lora_A) != 1 or layer.active_adapters != list(layer.lora_A):
        return None
    [name] = layer.lora_A
    down, up = layer.lora_A[name], layer.lora_B[name]
    return (down.weight, up.weight, layer.scaling[name]) if up.bias is None else None


def base_of(source: str) -> str | None:
    """The model that an adapter's folder or hub name was made for. None for anything else."""
    try:
        found = find_adapter_config_file(source)
        return found and json.loads(Path(found).read_bytes()).get("base_model_name_or_path")
    except (OSError, ValueError):
        return None


def with_saved_adapter(model: nn.Module, source: str) -> "PeftModel":
    with torch.random.fork_rng(devices=[]):
        return _peft().PeftModel.from_pretrained(model, source, torch_device="cpu")


def with_new_adapter(
    model: PreTrainedModel, settings: LoRA, blocks: list[nn.Module], seed: int
) -> "PeftModel":
    """Changes `model` in place. The updates start at zero."""
    require(
        not hasattr(model, "peft_config"),
        "This model has adapter layers already. Pass it as a peft.PeftModel, or its adapter's folder.",
    )
    inside = {module for block in blocks for module in block.modules()}
    layers = {name: layer for name, layer in model.named_modules() if layer in inside and _is_linear(layer)}
    require(layers, "The model's blocks have no linear layer for LoRA to adapt.")
    for wanted in settings.target_modules or ():
        if not any(_is_named(name, [wanted]) for name in layers):
            known = {name.rpartition(".")[2] for name in layers}
            raise unknown("layer in lora.target_modules:", wanted, known)
    chosen = [name for name in layers if _is_named(name, settings.target_modules or [name])]
    task_type = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    config = _peft().LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,
        target_modules=chosen,
        fan_in_fan_out=type(layers[chosen[0]]) is Conv1D,
        task_type=None if model.get_output_embeddings() is None else task_type,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            adapted = _peft().get_peft_model(model, config)
        except ValueError as error:
            raise InputError(f"peft cannot adapt this model. Choose lora.target_modules. {error}") from error
    if model.name_or_path and Path(model.name_or_path).is_dir():
        config.base_model_name_or_path = str(Path(model.name_or_path).resolve())
    vars(model)[_WRAPPER] = adapted
    return adapted


def wrapper_of(model: nn.Module) -> "PeftModel | None":
    """The `PeftModel` that `model` is, or that an earlier trainer put around it. None if there is none."""
    return vars(model).get(_WRAPPER) if base_model_of(model) is model else model


def check_trainable(adapted: "PeftModel", settings: LoRA | None = None) -> None:
    """Training goes on with the adapter that a model has, so `settings` must describe that one."""
    configs = list(adapted.peft_config.values())
    require(
        len(configs) == 1 and configs[0].peft_type == "LORA",
        "The model must have exactly one adapter, and that a LoRA. Merge any other into it first.",
    )
    if settings is None:
        return
    layers = [name for name, module in adapted.named_modules() if hasattr(module, "lora_A")]
    require(
        (configs[0].r, configs[0].lora_alpha) == (settings.rank, settings.alpha)
        and all(_is_named(name, settings.target_modules or [name]) for name in layers),
        f"The model has an adapter of rank {configs[0].r} and alpha {configs[0].lora_alpha}, which differs from "
        f"{settings}. Leave `lora` unset (null) to go on training it, or start from a merged export.",
    )


def without_adapter(adapted: "PeftModel", merge: bool) -> PreTrainedModel:
    """A plain transformers model. `adapted` stays as it is."""
    # Merging writes into the weights, so it needs copies; on the CPU, where there is most room.
    weights = {
        id(weight): nn.Parameter(weight.detach().to("cpu", copy=True)) if merge else weight
        for weight in adapted.parameters()
    }
    duplicate = copy.deepcopy(adapted, weights)
    vars(duplicate.get_base_model()).pop(_WRAPPER, None)
    return duplicate.merge_and_unload() if merge else duplicate.unload()


def _is_linear(layer: nn.Module) -> bool:
    # Some routers of experts are linear layers that return more than their output.
    return isinstance(layer, nn.Linear | Conv1D) and "Router" not in type(layer).__name__


def _is_named(name: str, endings: Iterable[str]) -> bool:
    return any(f".{name}".endswith(f".{ending}") for ending in endings)


def _peft() -> ModuleType:
    try:
        import peft
    except ImportError as error:
        raise InputError("LoRA needs peft. Run: pip install 'textenv[lora]'") from error
    return peft
