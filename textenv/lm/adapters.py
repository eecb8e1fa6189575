"""LoRA adapters, through peft. A model here is a `peft.PeftModel` once it has one."""

import copy
import functools
import json
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.utils import find_adapter_config_file

from textenv.core.extras import import_extra
from textenv.errors import InputError, require, require_choice, require_count, require_positive, unknown
from textenv.lm.load import deferred, dtypes, nf4, tying
from textenv.lm.load.casting import arithmetic
from textenv.lm.modules import Forwards, full_copy, light_copy, weights_replaced

if TYPE_CHECKING:  # It is optional.
    from peft import LoraConfig, PeftConfig, PeftModel
    from peft.tuners.lora import LoraLayer

# A LoRA update: its two factors, down and up, and its scale.
LowRank = tuple[torch.Tensor, torch.Tensor, float]
_WRAPPER = "_textenv_peft_model"
_FROZEN = "_textenv_frozen"
# Initialisations that leave the base as it is. The others, such as PiSSA, take the first update out of it.
_HARMLESS = (True, False, "gaussian", "eva", "orthogonal", "nora", "mica")
# Fields of a `LoraConfig` that are ours to set, or that only describe it.
_NOT_PASSED_ON = {"r", "lora_alpha", "lora_dropout", "task_type", "base_model_name_or_path", "inference_mode"}
_READS_NF4 = "An adapter that reads its base's weights, as DoRA does, cannot be in nf4. Use weights='bf16'."
# With one of these, an adapter cannot be merged, or is more than a fixed update to each weight.
_UNSUPPORTED = (
    "alora_invocation_tokens",
    "layer_replication",
    "arrow_config",
    "kasa_config",
    "monteclora_config",
    "velora_config",
    "megatron_config",
    "use_qalora",
)


@dataclass(frozen=True)
class LoRA:
    """Trains low-rank updates to the linear layers of the blocks, experts included, and nothing else.

    :param rank: the rank of each update, at least 1
    :param alpha: an update is scaled by alpha / rank
    :param target_modules: names of the layers, such as "q_proj"; by default every linear layer
    :param peft_options: more arguments of peft's `LoraConfig`, such as {use_rslora: true}
    """

    rank: int = 8
    alpha: float = 16.0
    target_modules: Sequence[str] | None = None
    peft_options: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        require_count(**{"lora.rank": self.rank})
        require_positive(**{"lora.alpha": self.alpha})
        if (names := self.target_modules) is not None:
            require(names and not isinstance(names, str), "lora.target_modules is a list of names.")

    @classmethod
    def of(cls, config: "LoraConfig") -> "LoRA":
        """Converts a `peft.LoraConfig` to a form that a checkpoint can hold."""
        require(
            type(config).__name__ == "LoraConfig",
            f"lora takes a LoRA, a dict of its fields or a peft.LoraConfig, not a {type(config).__name__}.",
        )
        if config.lora_dropout:
            warnings.warn(
                "lora_dropout is left out: dropout is always off, as it is in sampling.", stacklevel=4
            )
        defaults = _peft().LoraConfig().to_dict()
        given = {name: value for name, value in config.to_dict().items() if value != defaults.get(name)}
        # With no target_modules, peft chooses by the kind of model, and not every layer as we do.
        options = {"target_modules": None} | {
            name: given[name] for name in given if name not in _NOT_PASSED_ON
        }
        if isinstance(options["target_modules"], set):
            options["target_modules"] = sorted(options["target_modules"])
        return cls(config.r, config.lora_alpha, peft_options=options)


def base_model_of(model: "PeftModel") -> PreTrainedModel:
    """Returns the model inside peft's wrapper. Any other model is its own base."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def is_added(name: str) -> bool:
    """Whether peft put this weight into the model."""
    return "lora_" in name or ".modules_to_save." in name or ".trainable_tokens_delta." in name


def is_adapter_weight(name: str) -> bool:
    """Whether an adapter can train and store this weight."""
    return is_added(name) or name.endswith(".bias")


def learning_weights(adapted: "PeftModel") -> set[nn.Parameter]:
    """Returns the weights that peft would train, apart from those given to `freeze`."""
    config = adapted.active_peft_config
    weights = dict(adapted.named_parameters())
    names = {name for name in weights if is_added(name)}
    if config.init_lora_weights == "mica":
        names = {name for name in names if ".lora_B." not in name}
    if config.bias != "none":
        ending = ".bias" if config.bias == "all" else ".base_layer.bias"
        names |= {name for name in weights if name.endswith(ending) and ".original_module." not in name}
    return {weights[name] for name in names - vars(adapted.get_base_model()).get(_FROZEN, set())}


def freeze(adapted: "PeftModel", weights: Iterable[nn.Parameter]) -> None:
    """Marks weights that are never trained, although peft would train them."""
    frozen = set(weights)
    names = {name for name, weight in adapted.named_parameters() if weight in frozen}
    vars(adapted.get_base_model())[_FROZEN] = names


def has_frozen(model: nn.Module) -> bool:
    return _FROZEN in vars(base_model_of(model))


def changes_base(config: "PeftConfig") -> bool:
    return getattr(config, "init_lora_weights", True) not in _HARMLESS


def without_initialization(config: "LoraConfig") -> "LoraConfig":
    """Returns a config that leaves the base alone, for a base that has been changed already."""
    plain = copy.deepcopy(config)
    plain.init_lora_weights = True
    return plain


def replaceable_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the modules, apart from those whose weights peft swaps during a call."""
    if not _wraps_parameter(module):
        yield module
        for child in module.children():
            yield from replaceable_modules(child)


def low_rank_of(layer: "LoraLayer") -> LowRank | None:
    """Returns the layer's update, or None unless it adds one plain LoRA update to its base layer's output."""
    if type(layer).__module__ != "peft.tuners.lora.layer" or layer.merged or layer.disable_adapters:
        return None
    if layer.lora_variant or len(layer.lora_A) != 1 or layer.active_adapters != list(layer.lora_A):
        return None
    [name] = layer.lora_A
    down, up = layer.lora_A[name], layer.lora_B[name]
    return (down.weight, up.weight, layer.scaling[name]) if up.bias is None else None


def base_of(source: str) -> str | None:
    """Returns the name of the model that an adapter was made for, or None if `source` is no adapter."""
    try:
        found = find_adapter_config_file(source)
        return found and json.loads(Path(found).read_bytes()).get("base_model_name_or_path")
    except (OSError, ValueError):
        return None


def saved_config(source: str) -> "PeftConfig":
    return _peft().PeftConfig.from_pretrained(source)


def saved_shapes(source: str) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in _peft().load_peft_weights(source, device="cpu").items()}


def with_saved_adapter(
    model: nn.Module, source: str, name: str = "default", base_is_changed: bool = False
) -> "PeftModel":
    """Loads the adapter in `source` onto `model`.

    :param base_is_changed: `model` is as the adapter's initialisation left it, so that must not run again
    """
    config = saved_config(source)
    config.inference_mode = True
    skips = base_is_changed and changes_base(config)
    if deferred.is_deferred(model):
        in_blocks = [key for key, shape in saved_shapes(source).items() if deferred.is_deferrable(key, shape)]
        if (changes_base(config) and not skips) or not all("lora_" in key for key in in_blocks):
            deferred.load(model)  # This adapter reads or writes its base's blocks.
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(), deferred.noise(model):
        torch.default_generator.manual_seed(0)
        # peft only warns, and goes on with an adapter that does nothing.
        warnings.filterwarnings("error", ".*Found (missing adapter keys|unexpected adapter keys.*lora_)")
        try:
            used = without_initialization(config) if skips else config
            adapted = _peft().PeftModel.from_pretrained(model, source, name, config=used, torch_device="cpu")
        except (ValueError, RuntimeError, KeyError, ImportError, UserWarning) as error:
            how = f" (init_lora_weights={config.init_lora_weights!r})" if changes_base(config) else ""
            raise InputError(
                f"peft cannot load the adapter {source}{how} onto its base, a {type(model).__name__}. "
                f"Load it yourself and pass the PeftModel, or merge it first. {error!s:.400}"
            ) from error
    if skips:
        used.init_lora_weights = config.init_lora_weights
    return adapted


def with_new_adapter(
    model: PreTrainedModel, settings: LoRA, blocks: list[nn.Module], seed: int
) -> "PeftModel":
    """Adds an adapter to `model` in place. Its updates start at zero."""
    check_unadapted(model)
    device = model.get_input_embeddings().get_parameter("weight").device
    layers, experts = lora_targets(model, blocks)
    chosen = _chosen([*layers, *experts], settings.target_modules)
    if (settings.peft_options or {}).keys() & {"target_modules", "target_parameters"}:
        experts = {}  # The options name the targets, as they do in peft.
    task_type = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    options = {
        "r": settings.rank,
        "lora_alpha": settings.alpha,
        "target_modules": [name for name in chosen if name in layers],
        "target_parameters": [name for name in chosen if name in experts] or None,
        "fan_in_fan_out": type(layers.get(chosen[0])) is Conv1D,
        "task_type": None if model.get_output_embeddings() is None else task_type,
    }
    known = {field.name for field in fields(_peft().LoraConfig)} - _NOT_PASSED_ON
    for name in settings.peft_options or ():
        require_choice("key of lora.peft_options:", name, known)
    config = _peft().LoraConfig(**options | (settings.peft_options or {}))
    require(
        not changes_base(config) and config.init_lora_weights != "eva",
        f"init_lora_weights={config.init_lora_weights!r} depends on more than the config. "
        "Call peft.get_peft_model yourself, and pass that as the model.",
    )
    saved = [name for name in layers for each in config.modules_to_save or () if f"{each}." in f"{name}."]
    # These begin from the layers' own weights, so no stand-in will do.
    if config.use_dora or config.init_lora_weights == "mica" or saved:
        require(not any(map(nf4.is_packed, layers.values())), _READS_NF4)
        deferred.load(model, device)
        layers = {}
    placeholders = dtypes.fp32_placeholders(layers.values(), device)
    with torch.random.fork_rng(devices=[]), deferred.noise(model, device), placeholders:
        torch.default_generator.manual_seed(seed)
        try:
            adapted = _peft().get_peft_model(model, config)
        except ValueError as error:
            raise InputError(f"peft cannot adapt this model. Choose lora.target_modules. {error}") from error
    check_trainable(adapted)
    pin_base(adapted)
    patch_parameter_layers(model)
    vars(model)[_WRAPPER] = adapted
    return adapted


def lora_targets(
    model: nn.Module, blocks: Iterable[nn.Module]
) -> tuple[dict[str, nn.Module], dict[str, nn.Parameter]]:
    """Returns, by name, the blocks' linear layers, and the weights in which experts are stacked."""
    inside = {module for block in blocks for module in block.modules()}
    modules = {name: module for name, module in model.named_modules() if module in inside}
    experts = {
        f"{name}.{own}": weight
        for name, module in modules.items()
        for own, weight in module.named_parameters(recurse=False)
        if weight.dim() == 3 and "expert" in f"{name} {type(module).__name__}".lower()
    }
    return {name: module for name, module in modules.items() if _is_linear(module)}, experts


def patch_parameter_layers(model: nn.Module) -> None:
    """Replaces the forward of peft's layers for `target_parameters`, which fails in mixed precision."""
    for layer in filter(_wraps_parameter, model.modules()):
        vars(layer)["forward"] = functools.partial(_parameter_forward, layer, None)


def merged_parameter_layers(model: nn.Module, dtype: torch.dtype) -> Forwards:
    """Returns forwards for those layers over merged copies, for decoding. Valid until the weights change."""
    layers = [layer for layer in model.modules() if _wraps_parameter(layer) and not layer.disable_adapters]
    return {each: functools.partial(_parameter_forward, each, _merged_weight(each, dtype)) for each in layers}


def pin_base(adapted: "PeftModel") -> None:
    """Names a base that is a folder by its whole path, so that an export loads from anywhere."""
    for config in adapted.peft_config.values():
        if config.base_model_name_or_path and Path(config.base_model_name_or_path).is_dir():
            config.base_model_name_or_path = str(Path(config.base_model_name_or_path).resolve())


def check_unadapted(model: nn.Module) -> None:
    require(
        not hasattr(model, "peft_config"),
        "This model has adapter layers already. Pass it as a peft.PeftModel, or its adapter's folder.",
    )


def check_plain_updates(model: nn.Module) -> None:
    require(not any(getattr(layer, "lora_variant", None) for layer in model.modules()), _READS_NF4)


def wrapper_of(model: nn.Module) -> "PeftModel | None":
    """Returns the `PeftModel` that `model` is, or that an earlier trainer put around it, or None."""
    return vars(model).get(_WRAPPER) if base_model_of(model) is model else model


def check_trainable(adapted: "PeftModel", settings: LoRA | None = None) -> None:
    """Refuses an adapter that cannot be trained and exported, or that differs from `settings`."""
    kinds = ", ".join(config.peft_type.value for config in adapted.peft_config.values())
    require(kinds == "LORA", f"The model must have one adapter, and that a LoRA, not {kinds}. Merge others.")
    config = adapted.active_peft_config
    for option in _UNSUPPORTED:
        require(
            not getattr(config, option, None), f"textenv cannot train or export an adapter with {option}."
        )
    require(
        not getattr(config, "target_modules_to_tie", None),
        "With ensure_weight_tying, the adapter's updates to embedding and head share memory, which textenv cannot "
        "train. Merge it first, or list the embedding in modules_to_save.",
    )
    for name, layer in adapted.get_base_model().named_modules():
        if not hasattr(layer, "lora_A"):
            continue
        require(
            not (layer.merged or layer.disable_adapters),
            "The model's adapter is merged or disabled. Call unmerge_adapter() or enable_adapter_layers() to "
            "train it, or merge_and_unload() to train the whole model.",
        )
        has_bias = getattr(layer.get_base_layer(), "bias", None) is not None
        require(
            has_bias or not config.lora_bias, f"The adapter sets lora_bias, but {name} has no bias to add to."
        )
        if settings:
            target = f"{name}.{layer.parameter_name}" if _wraps_parameter(layer) else name
            is_target = _is_named(target, settings.target_modules or [target])
            require(
                is_target and (config.r, config.lora_alpha) == (settings.rank, settings.alpha),
                f"The model has an adapter of rank {config.r} and alpha {config.lora_alpha}, which differs from "
                f"{settings}. Leave `lora` unset (null) to go on training it, or start from a merged export.",
            )


def is_plain_lora(adapted: "PeftModel", stacks: Iterable[nn.Module]) -> bool:
    """Says whether all that trains is updates of one rank to an unchanged base's blocks. Engines load no other."""
    config = adapted.active_peft_config
    if config.rank_pattern or config.alpha_pattern or config.target_parameters or changes_base(config):
        return False
    blocks = {weight for stack in stacks for weight in stack.parameters()}
    return all(
        re.search(r"\.lora_[AB]\..*\.weight$", name) and weight in blocks
        for name, weight in adapted.named_parameters()
        if weight.requires_grad or is_added(name)
    )


def skip_zero_updates(model: nn.Module) -> None:
    """Turns off the updates that are zero, so that a frozen copy of a new adapter runs only the base."""
    for layer in model.modules():
        if hasattr(layer, "lora_A") and (update := low_rank_of(layer)) and not update[1].any():
            layer.enable_adapters(False)  # type: ignore[operator]


def without_adapter(
    adapted: "PeftModel", merge: bool, dtype: torch.dtype | None = torch.float32
) -> PreTrainedModel:
    """Returns a transformers model, with its low-precision weights in `dtype` if given. `adapted` stays."""
    deferred.load(adapted)
    # Merging writes into the weights, so it needs copies; on the CPU, where there is most room.
    model = (full_copy(adapted, "cpu") if merge else light_copy(adapted)).get_base_model()
    for name in (_WRAPPER, "peft_config"):
        vars(model).pop(name, None)
    if dtype is not None:
        dtypes.restore_plain(model, dtype)
    # An update to a tied head is none to the embedding: https://github.com/huggingface/peft/issues/2777
    tied = tying.untie(model) if merge else []
    unload(model, merge)
    tying.tie_equal(tied)
    return model


def unload(module: Any, merge: bool) -> nn.Module:
    """Merges or drops the adapter of any part of a model, in place. peft does so only for a whole one."""
    if hasattr(module, "unload_and_optionally_merge_module"):
        module = module.unload_and_optionally_merge_module(merge=merge, safe_merge=False, adapter_names=None)
    elif hasattr(module, "base_layer"):
        if merge:
            module.merge()
        return unload(module.base_layer, merge)
    for name, child in list(module.named_children()):
        setattr(module, name, unload(child, merge))
    return module


def _chosen(names: list[str], wanted: Sequence[str] | None) -> list[str]:
    """Returns the layers and experts that `wanted` names."""
    require(names, "The model's blocks have no linear layer for LoRA to adapt.")
    for ending in wanted or ():
        if not any(_is_named(name, [ending]) for name in names):
            raise unknown("layer in lora.target_modules:", ending, {name.split(".")[-1] for name in names})
    is_fused = any(_is_named(name, ["experts.gate_up_proj"]) for name in names)
    require(
        not is_fused or len({"gate_proj", "up_proj"}.intersection(wanted or ())) != 1,
        "The experts' gate_proj and up_proj are one weight, so lora.target_modules needs both.",
    )
    return [name for name in names if wanted is None or _is_named(name, wanted)]


def _wraps_parameter(module: nn.Module) -> bool:
    return type(module).__name__ == "ParamWrapper"


def _parameter_forward(layer: Any, merged: torch.Tensor | None, *args: Any, **kwargs: Any) -> Any:
    """Runs a layer of `target_parameters` over its `merged` weight, or else over one that is merged now."""
    if layer.disable_adapters or layer.merged:
        return type(layer).forward(layer, *args, **kwargs)
    weight = _merged_weight(layer, arithmetic(layer.get_param())) if merged is None else merged
    with weights_replaced({(layer.get_base_layer(), layer.parameter_name): weight}):
        return layer.base_layer(*args, **kwargs)


def _merged_weight(layer: Any, dtype: torch.dtype) -> torch.Tensor:
    """Adds the update in fp32, and rounds the sum once."""
    weight = layer.get_param().float()
    place = layer.get_base_layer(), layer.parameter_name
    with weights_replaced({place: weight}), torch.autocast(weight.device.type, enabled=False):
        return sum((layer.get_delta_weight(name) for name in layer.active_adapters), weight).to(dtype)


def _is_linear(layer: nn.Module) -> bool:
    # Some routers of experts are linear layers that return more than their output.
    return isinstance(layer, nn.Linear | Conv1D) and "Router" not in type(layer).__name__


def _is_named(name: str, endings: Collection[str]) -> bool:
    """Says whether `name` ends with one of `endings`. The experts' fused weight goes by its halves' names too."""
    names = [name]
    if name.endswith(".gate_up_proj") and "experts" in name:
        names += [name.replace("gate_up_proj", half) for half in ("gate_proj", "up_proj")]
    return any(f".{each}".endswith(f".{ending}") for each in names for ending in endings)


def _peft() -> ModuleType:
    with suppress(InputError):  # Before peft imports bitsandbytes, so that nothing is fetched from the hub.
        nf4.library()
    return import_extra("peft", "peft", "LoRA")
