"""Turns a hub name, a folder or a loaded object into a tokenizer or a model."""

import functools
import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias, cast

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from safetensors import safe_open
from torch import nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from typing_extensions import TypeIs

from textenv.core import processor
from textenv.errors import InputError, require
from textenv.lm import adapters
from textenv.lm.devices import device_for_reading
from textenv.lm.load import deferred, settings, untrusted
from textenv.lm.load.dtypes import WeightDtype, cast_weights, dtype_to_load
from textenv.lm.modules import Model, light_copy

Tokenizer: TypeAlias = transformers.PreTrainedTokenizerBase
# A hub name or a folder.
Name: TypeAlias = str | os.PathLike[str]
# A loaded one is a transformers model, or peft's wrapper of one.
ModelSource: TypeAlias = Name | nn.Module
TokenizerSource: TypeAlias = Name | Tokenizer | transformers.ProcessorMixin
# In an export's generation config: the stop ids that only stand in for a stop string.
STAND_INS = "stop_string_token_ids"
_OWN_FILES = ("config.json", "adapter_config.json", "tokenizer_config.json", "tokenizer.json")
_WEIGHTS = [name + end for name in ("model.safetensors", "pytorch_model.bin") for end in (".index.json", "")]
_CLASSIFIER = transformers.AutoModelForSequenceClassification
_HEAD = re.compile(r"(score|classifier|classification_head|logits_proj)\.")
# Scoring heads of TRL, OpenRLHF and models with code of their own, and parts of a head that transformers lacks.
_FOREIGN_HEAD = re.compile(r"(.*\.)?(v_head|value_head|reward_head|regression_layer)\.|score\.(bias|\d)")


def is_name(source: object) -> TypeIs[Name]:
    return isinstance(source, str | os.PathLike)


def load_tokenizer(source: TokenizerSource) -> Tokenizer:
    if isinstance(source, Tokenizer):
        return source
    if isinstance(source, transformers.ProcessorMixin):
        return processor.tokenizer_of(source)
    kind = type(source).__name__
    require(is_name(source), f"A tokenizer is a hub name, a folder or a transformers tokenizer, not {kind}.")
    source = _own_or_base(source, "tokenizer_config.json")
    tokenizer = _from_pretrained(transformers.AutoTokenizer.from_pretrained, source)
    # From a folder that has only a model, transformers builds a tokenizer with no words in it.
    has_words = len(tokenizer) > len(set(tokenizer.all_special_ids)) + 1
    require(has_words, f"{source} holds no tokenizer. Pass one as `tokenizer`.")
    processor.attach_saved(tokenizer, _located(source))
    return tokenizer


def has_tokenizer(model: ModelSource) -> bool:
    return is_name(model) or bool(getattr(model, "name_or_path", ""))


def tokenizer_for(model: ModelSource, tokenizer: TokenizerSource | None) -> Tokenizer:
    """Loads `tokenizer` if there is one, else the one saved beside `model`."""
    if tokenizer is not None:
        return load_tokenizer(tokenizer)
    require(has_tokenizer(model), "This model was not loaded from a name or a folder: pass `tokenizer` too.")
    return load_tokenizer(model if is_name(model) else str(model.name_or_path))


def check_same_vocabulary(ours: Tokenizer, theirs: Tokenizer, whose: str) -> None:
    require(
        ours is theirs or ours.get_vocab() == theirs.get_vocab(),
        f"{whose} has another vocabulary ({len(theirs)} tokens) than the env ({len(ours)} tokens). "
        "Make the env with the model's tokenizer.",
    )


def load_generator(source: ModelSource, weights: WeightDtype = "fp32", images: bool = True) -> nn.Module:
    """Loads a causal or encoder-decoder language model, with its adapter if `source` is one.

    :param images: a model that is stored with a processor keeps its vision tower
    """
    if not is_name(source):
        plain = adapters.base_model_of(source)
        require(
            isinstance(plain, PreTrainedModel) and plain.get_output_embeddings() is not None,
            "A model is a hub name, a folder, or a transformers or peft model with a language-model head, "
            f"not {type(source).__name__}.",
        )
        return source
    name = _located(source)
    if not adapters.base_of(name):
        return _load_whole(_generator_class(source, images=images), source, "language model", weights)
    config = adapters.saved_config(name)
    require(
        config.task_type in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"),
        f"{source} is an adapter for {config.task_type}, not for a language model.",
    )
    is_for_whole = any(".language_model." in key for key in adapters.saved_shapes(name))
    auto = _generator_class(source, is_for_whole)
    with _base_of(source) as base:
        model = _load_whole(auto, base, "language model", weights, **_base_options(source))
    model.generation_config = _generation_config(name) or model.generation_config
    return _with_adapter(model, source)


def load_classifier(source: ModelSource, weights: WeightDtype = "fp32") -> PreTrainedModel:
    """Loads a trained sequence classifier. An adapter is merged in, where peft can."""
    if not is_name(source):
        return cast(PreTrainedModel, source)
    name = _located(source)
    if not adapters.base_of(name):
        return _load_saved_classifier(source, weights)
    config, shapes = adapters.saved_config(name), adapters.saved_shapes(name)
    saved = {re.sub(r"^base_model\.(model\.)?|\.base_layer", "", key): shapes[key] for key in shapes}
    layers = [key for key in saved if _HEAD.match(key) and key.endswith("weight") and "lora_" not in key]
    options = _base_options(source)
    if layers:  # An adapter does not say how many labels it has, but the last layer of its head shows it.
        options |= {"num_labels": min(saved[key][0] for key in layers), "ignore_mismatched_sizes": True}
        if len(labels := _config_json(name).get("id2label") or ()) == options["num_labels"]:
            options["id2label"] = labels
    with _base_of(source) as base:
        model = _load_whole(_CLASSIFIER, base, "sequence classifier", weights, saved, scores=True, **options)
    adapted = _with_adapter(model, source)
    classifier = adapters.without_adapter(adapted, merge=True) if config.peft_type == "LORA" else adapted
    classifier.name_or_path = name  # Its tokenizer may differ from the base's.
    return classifier.eval()


def load_for_one_score(source: ModelSource, weights: WeightDtype = "fp32") -> PreTrainedModel:
    """Loads a sequence classifier with one output. Its head may be new."""
    if not is_name(source) or adapters.base_of(_located(source)) or _is_openrlhf(load_config(source)):
        return load_classifier(source, weights)
    options = {"num_labels": 1, "ignore_mismatched_sizes": True, "output_loading_info": True}
    model, loaded = _from_pretrained(
        _CLASSIFIER.from_pretrained, source, dtype=dtype_to_load(weights), **options
    )
    _check_no_foreign_head(source, loaded["unexpected_keys"])
    return model


def load_to_score_with(source: Name, weights: WeightDtype = "fp32") -> nn.Module:
    """Loads a language model that is to get a new scoring head. One that has a head already is refused."""
    if adapters.base_of(_located(source)):
        return load_generator(source, weights)
    return _load_whole(_generator_class(source), source, "language model", weights, scores=True)


def _is_openrlhf(config: PreTrainedConfig) -> bool:
    """Says whether OpenRLHF saved this model as a reward model or a critic."""
    return hasattr(config, "value_head_prefix") or config.architectures == ["RewardModel"]


def is_classifier(source: ModelSource) -> bool:
    if not is_name(source):
        return type(adapters.base_model_of(source)).__name__.endswith("ForSequenceClassification")
    if adapters.base_of(name := _located(source)) and (task := adapters.saved_config(name).task_type):
        return task == "SEQ_CLS"
    config = load_config(source)
    names = config.architectures or ()
    return _is_openrlhf(config) or any(name.endswith("ForSequenceClassification") for name in names)


def _load_saved_classifier(source: Name, weights: WeightDtype) -> PreTrainedModel:
    """Loads a classifier whose config may leave out its number of labels, as OpenRLHF's do."""
    config = load_config(source)
    options: dict[str, Any] = {}
    if _is_openrlhf(config):
        prefix = re.escape(getattr(config, "value_head_prefix", "score"))
        # It reads the last token. Given a pad id, transformers would skip a final EOS that doubles as padding.
        options = {"num_labels": 1, "pad_token_id": None, "key_mapping": {rf"^{prefix}\.": "score."}}
    elif not {"id2label", "num_labels"} & _config_json(_located(source)).keys():
        for path in deferred.safetensors_of(_located(source)):
            with safe_open(path, "pt") as file:
                if any(file.get_slice(key).get_shape()[0] == 1 for key in filter(_HEAD.match, file.keys())):
                    options = {"num_labels": 1}
    model = _load_whole(_CLASSIFIER, source, "sequence classifier", weights, scores=True, **options)
    if "key_mapping" in options:  # So that it is saved as an ordinary classifier.
        vars(model.config).pop("value_head_prefix", None)
        vars(model)["_weight_conversions"] = None
    return model


def _base_options(adapter: Name) -> dict[str, Any]:
    is_own = _own_or_base(adapter, "config.json") is adapter
    return {} if is_own else {"revision": adapters.saved_config(_located(adapter)).revision}


def _with_adapter(base: PreTrainedModel, source: Name) -> Any:
    """Gives `base` the vocabulary that the adapter was trained with, as peft's auto classes do, and the adapter."""
    name = _located(source)
    table = next(key for key, module in base.named_modules() if module is base.get_input_embeddings())
    shapes = adapters.saved_shapes(name).items()
    rows = [shape[0] for key, shape in shapes if f".{table}." in key and key.endswith(".weight")]
    tokens = len(load_tokenizer(source)) if _has_file(name, "tokenizer_config.json") else 0
    resize(base, rows[0] if rows else max(tokens, len(base.get_input_embeddings().weight)))  # type: ignore[arg-type]
    adapted = adapters.with_saved_adapter(base, name)
    adapters.pin_base(adapted)
    base.config.name_or_path = base.name_or_path = name  # Its tokenizer may differ from the base's.
    return adapted


def resize(model: Any, rows: int) -> None:
    if rows != len(model.get_input_embeddings().weight):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            model.resize_token_embeddings(rows)


def load_again(model: PreTrainedModel, name: str, revision: str | None) -> PreTrainedModel:
    """Loads `name` from this machine, in the class of `model`. The name may come from an untrusted checkpoint."""
    options: dict[str, Any] = {"revision": revision, "local_files_only": True}
    try:
        untrusted.check_config(PreTrainedConfig.get_config_dict(name, **options)[0])
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the model {name!r}. {str(error).splitlines()[0]}") from error
    require(not Path(name, "adapter_config.json").exists(), f"{name} holds an adapter of its own.")
    return _from_pretrained(type(model).from_pretrained, name, dtype=torch.float32, **options)


def load_config(source: ModelSource) -> PreTrainedConfig:
    if not is_name(source):
        return cast(PreTrainedModel, source).config
    base = _own_or_base(source, "config.json")
    return _from_pretrained(transformers.AutoConfig.from_pretrained, base, **_base_options(source))


def load_text_encoder(source: Name) -> PreTrainedModel:
    return _load_whole(transformers.AutoModel, source, "text encoder", "fp32")


def revision_of(name: str) -> str | None:
    """Returns the commit of a hub model that has been loaded. A folder has none."""
    if not name or Path(name).is_absolute() or Path(name).exists():
        return None
    cached = try_to_load_from_cache(name, "config.json")
    return Path(cached).parent.name if isinstance(cached, str) else None


def stop_ids_of(source: ModelSource, tokenizer: Tokenizer) -> list[int]:
    """Returns the EOS ids of the tokenizer, the generation config, the config and its text config."""
    if not is_name(source):
        config = getattr(source, "config", None)
        holders = [getattr(source, "generation_config", None), config, getattr(config, "text_config", None)]
        listed = [token for each in holders for token in _own_stop_ids(each)]
    elif not os.fspath(source):
        listed = []
    else:
        listed = (_saved_stop_ids if Path(source).is_dir() else _hub_stop_ids)(os.fspath(source))
    found = {*listed, tokenizer.eos_token_id}
    return sorted(token for token in found if token is not None and 0 <= token < len(tokenizer))


def as_ids(ids: int | Sequence[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or ())


def borrow(model: Model, device: str | torch.device = "auto") -> Model:
    """Returns a copy of a caller's model to read with. It shares their memory, unless it is on another device."""
    return light_copy(model).eval().to(device_for_reading(model, device))


def place_model(
    model: PreTrainedModel, weights: WeightDtype, blocks: Iterable[nn.Module], device: torch.device
) -> None:
    """Casts `model` in place as `weights` says, and moves it to `device`. Only `blocks` are packed in NF4."""
    require(
        not getattr(model, "is_quantized", False),
        "This model is quantized already (quantization_config), and textenv needs plain weights. Load it without. "
        "For QLoRA, set weights='nf4'.",
    )
    if weights == "nf4":
        adapters.check_plain_updates(model)
    adapters.patch_parameter_layers(model)
    cast_weights(model, weights, blocks, device, adapters.is_added)
    settings.buffers_in_fp32(model)
    settings.use_torch_attention(model)
    with deferred.left_out(model):
        nn.Module.to(model, device)


def _generation_config(source: str) -> GenerationConfig | None:
    try:
        return GenerationConfig.from_pretrained(source) if source else None
    except (OSError, ValueError):  # Many models have no such file.
        return None


def _config_json(name: str) -> dict[str, Any]:
    """Returns what config.json holds, if there is one."""
    try:
        return PreTrainedConfig.get_config_dict(name)[0]
    except (OSError, ValueError):
        return {}


def _saved_stop_ids(name: str) -> list[int]:
    if name.startswith((".", "/", "~")) and not Path(name).expanduser().is_dir():
        return []  # A tokenizer remembers a folder that may be gone.
    generation = _generation_config(os.fspath(_own_or_base(_located(name), "generation_config.json")))
    stored = _config_json(os.fspath(_own_or_base(_located(name), "config.json")))
    listed = [each.get("eos_token_id") for each in (stored, stored.get("text_config") or {})]
    return _own_stop_ids(generation) + [token for ids in listed for token in as_ids(ids)]


def _own_stop_ids(config: object) -> list[int]:
    stand_ins = set(getattr(config, STAND_INS, ()))
    return [token for token in as_ids(getattr(config, "eos_token_id", None)) if token not in stand_ins]


# Every `generate` asks, and should not wait for the hub each time.
_hub_stop_ids = functools.cache(_saved_stop_ids)


@contextmanager
def _base_of(adapter: Name) -> Iterator[Name]:
    """Yields where to load the base from. From a folder with both, transformers would load the adapter too."""
    base = _own_or_base(adapter, "config.json")
    if base is not adapter:
        require(not adapters.base_of(_located(base)), f"{adapter}'s base is an adapter too. Merge {base}.")
        yield base
    elif not Path(name := _located(adapter)).is_dir():
        yield adapters.saved_config(name).base_model_name_or_path
    else:
        # The view is gone before a sharded run would read its blocks.
        with tempfile.TemporaryDirectory() as view, deferred.deferring(False):
            for file in Path(name).resolve().iterdir():
                if file.name != "adapter_config.json":
                    Path(view, file.name).symlink_to(file)
            yield view


def _generator_class(source: Name, whole: bool = False, images: bool = False) -> Any:
    """Picks the auto class. A vision-language model is loaded whole for `images`, or if its text has no class."""
    config = load_config(source)
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    reads_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    whole = whole or bool(images and reads_images and processor.saved_settings(_located(source)))
    if reads_images and (whole or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _load_whole(
    auto: Any,
    source: Name,
    kind: str,
    weights: WeightDtype,
    supplied: Collection[str] = (),
    scores: bool = False,
    **options: Any,
) -> PreTrainedModel:
    """Loads a model with an auto class, and refuses it if its files lack any weight.

    :param supplied: weights that an adapter will bring
    :param scores: the model is to give scores, so a value head in its files must not be dropped
    """
    dtype = dtype_to_load(weights)
    load = functools.partial(deferred.from_pretrained, auto)
    model, loaded = _from_pretrained(load, source, dtype=dtype, output_loading_info=True, **options)
    if scores:
        _check_no_foreign_head(source, loaded["unexpected_keys"])
    fresh = {*loaded["missing_keys"], *(key for key, *_ in loaded["mismatched_keys"])}
    missing = sorted(fresh - set(supplied))
    require(not missing, f"{source} is not a trained {kind}: it has no weights for {', '.join(missing[:3])}.")
    for weight in model.parameters():
        # Mapped from a file, it lies at any address. Kernels round differently there, so a resume would drift.
        if weight.dtype == torch.float32 and weight.data_ptr() % 64:
            weight.data = weight.data.clone()
    return model


def _check_no_foreign_head(source: Name, unused: Collection[str]) -> None:
    found = sorted(key for key in unused if _FOREIGN_HEAD.match(key))
    require(
        not found,
        f"{source} has a value head that transformers does not load ({', '.join(found[:3])}). Copy it into the "
        "`score` layer of an AutoModelForSequenceClassification, or load it yourself in a scoring function.",
    )


def _located(source: Name) -> str:
    """Returns a hub name or a folder. A run folder stands for the model in it."""
    name = os.fspath(source)
    if name.startswith((".", "/", "~")) or not isinstance(source, str):
        name = str(Path(name).expanduser())
        require(Path(name).is_dir(), f"Cannot load {name!r}: there is no such model folder.")
    folder = Path(name)
    if (folder / "config.yaml").is_file() and not any((folder / file).exists() for file in _OWN_FILES):
        model = folder / "model"
        require(model.is_dir(), f"{name} has no model/ folder: that run did not finish training.")
        return str(model)
    return name


def _own_or_base(source: Name, file: str) -> Name:
    """Returns `source`, or if it is an adapter that lacks `file`, the model that it was made for."""
    name = _located(source)
    if not (base := adapters.base_of(name)):
        return source
    # Some tools save the base's config beside an adapter.
    needed = _WEIGHTS if file == "config.json" else [file]
    return source if any(_has_file(name, each) for each in needed) else base


def _has_file(name: str, file: str) -> bool:
    if Path(name).is_dir():
        return Path(name, file).exists()
    try:
        return bool(transformers.utils.cached_file(name, file))
    except (OSError, ValueError):
        return False


def _from_pretrained(load: Callable[..., Any], source: Name, **options: Any) -> Any:
    name = _located(source)
    try:
        return load(name, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        where = "that folder" if Path(name).is_dir() else "the hub, and no folder has that name"
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"Cannot load the model {name!r} from {where}. {cause}") from error
