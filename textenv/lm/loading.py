"""Turns a hub name, a folder or a loaded object into a tokenizer or a model."""

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias, cast

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from torch import nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from typing_extensions import TypeIs

from textenv.errors import InputError, require
from textenv.lm import adapters
from textenv.lm.copies import light_copy

Tokenizer: TypeAlias = transformers.PreTrainedTokenizerBase
# A hub name or a folder.
Name: TypeAlias = str | os.PathLike[str]
# A loaded one is a transformers model, or peft's wrapper of one.
ModelSource: TypeAlias = Name | nn.Module
TokenizerSource: TypeAlias = Name | Tokenizer
_OWN_FILES = ("config.json", "adapter_config.json", "tokenizer_config.json", "tokenizer.json")


def is_name(source: object) -> TypeIs[Name]:
    return isinstance(source, str | os.PathLike)


def pick_device(device: str | torch.device = "auto") -> torch.device:
    if device == "auto":
        # Under a launcher, each process has a GPU of its own.
        own_gpu = f"cuda:{os.environ['LOCAL_RANK']}" if "LOCAL_RANK" in os.environ else "cuda"
        return torch.device(own_gpu if torch.cuda.is_available() else "cpu")
    try:
        picked = torch.device(device)
    except RuntimeError as error:
        raise InputError(f"Unknown device {device!r}. Use 'auto', 'cpu', 'cuda' or 'cuda:N'.") from error
    require(picked.type != "cuda" or torch.cuda.is_available(), f"device={device!r}, but torch sees no GPU.")
    return picked


def load_tokenizer(source: TokenizerSource) -> Tokenizer:
    if isinstance(source, Tokenizer):
        return source
    kind = type(source).__name__
    require(is_name(source), f"A tokenizer is a hub name, a folder or a transformers tokenizer, not {kind}.")
    source = _own_or_base(source, "tokenizer_config.json")
    tokenizer = _from_pretrained(transformers.AutoTokenizer.from_pretrained, source)
    # From a folder that has only a model, transformers builds a tokenizer with no words in it.
    has_words = len(tokenizer) > len(set(tokenizer.all_special_ids)) + 1
    require(has_words, f"{source} holds no tokenizer. Pass one as `tokenizer`.")
    return tokenizer


def has_tokenizer(model: ModelSource) -> bool:
    return is_name(model) or bool(_name_of(model))


def tokenizer_for(model: ModelSource, tokenizer: TokenizerSource | None) -> Tokenizer:
    """`tokenizer` if there is one, else the one saved beside `model`."""
    if tokenizer is not None:
        return load_tokenizer(tokenizer)
    require(has_tokenizer(model), "This model was not loaded from a name or a folder: pass `tokenizer` too.")
    return load_tokenizer(_name_of(model))


def check_same_vocabulary(ours: Tokenizer, theirs: Tokenizer, whose: str) -> None:
    require(
        ours is theirs or ours.get_vocab() == theirs.get_vocab(),
        f"{whose} has another vocabulary ({len(theirs)} tokens) than the env ({len(ours)} tokens). "
        "Make the env with the model's tokenizer.",
    )


def load_generator(source: ModelSource) -> nn.Module:
    """A causal or encoder-decoder language model, with its adapter if `source` is one."""
    if not is_name(source):
        plain = adapters.base_model_of(source)
        require(
            isinstance(plain, PreTrainedModel) and plain.get_output_embeddings() is not None,
            "A model is a hub name, a folder, or a transformers or peft model with a language-model head, "
            f"not {type(source).__name__}.",
        )
        return source
    if (base := _own_or_base(source, "config.json")) is not source:
        return adapters.with_saved_adapter(load_generator(base), _located(source))
    if load_config(source).is_encoder_decoder:
        return _load_whole(transformers.AutoModelForSeq2SeqLM.from_pretrained, source, "language model")
    return _load_whole(transformers.AutoModelForCausalLM.from_pretrained, source, "language model")


def load_classifier(source: ModelSource) -> PreTrainedModel:
    if not is_name(source):
        return cast(PreTrainedModel, source)
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    return _load_whole(load, source, "sequence classifier")


def load_for_one_score(source: ModelSource) -> PreTrainedModel:
    """A sequence classifier with one output. Its head may be new."""
    if not is_name(source):
        return load_classifier(source)
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    return _from_pretrained(load, source, dtype=torch.float32, num_labels=1, ignore_mismatched_sizes=True)


def load_config(source: ModelSource) -> PreTrainedConfig:
    if not is_name(source):
        return cast(PreTrainedModel, source).config
    return _from_pretrained(transformers.AutoConfig.from_pretrained, _own_or_base(source, "config.json"))


def load_text_encoder(source: Name) -> PreTrainedModel:
    return _load_whole(transformers.AutoModel.from_pretrained, source, "text encoder")


def revision_of(name: str) -> str | None:
    """The commit of a hub model that has been loaded. A folder has none."""
    if not name or Path(name).is_absolute() or Path(name).exists():
        return None
    cached = try_to_load_from_cache(name, "config.json")
    return Path(cached).parent.name if isinstance(cached, str) else None


def stop_ids_of(source: ModelSource, tokenizer: Tokenizer) -> list[int]:
    """The tokenizer's, and those in a model's generation config, whose sampling settings are never used."""
    if not is_name(source):
        config = getattr(source, "generation_config", None)
    elif Path(source).is_dir():
        config = _generation_config(_located(_own_or_base(source, "generation_config.json")))
    else:
        config = _hub_generation_config(os.fspath(source))
    ids = getattr(config, "eos_token_id", None)
    listed = [ids] if isinstance(ids, int) else ids or []
    found = {*listed, tokenizer.eos_token_id}
    return sorted(token for token in found if token is not None and token < len(tokenizer))


def as_ids(ids: int | Sequence[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or ())


def borrow(model: nn.Module, device: str | torch.device = "auto") -> nn.Module:
    """A caller's model, to read with. Theirs stays as it is; with "auto", ours is on the same device."""
    duplicate = light_copy(model).eval()
    return duplicate if device == "auto" else duplicate.to(pick_device(device))


def _name_of(model: ModelSource) -> Name:
    return model if is_name(model) else getattr(model, "name_or_path", "")


def _generation_config(source: str) -> GenerationConfig | None:
    try:
        return GenerationConfig.from_pretrained(source) if source else None
    except (OSError, ValueError):  # Many models have no such file.
        return None


# Every `generate` asks, and should not wait for the hub each time.
_hub_generation_config = functools.cache(_generation_config)


def _load_whole(load: Callable[..., Any], source: Name, kind: str) -> PreTrainedModel:
    model, loaded = _from_pretrained(load, source, dtype=torch.float32, output_loading_info=True)
    missing = sorted(loaded["missing_keys"])
    require(not missing, f"{source} is not a trained {kind}: it has no weights for {', '.join(missing[:3])}.")
    return model


def _located(source: Name) -> str:
    """A hub name or a folder. A run folder stands for the model in it."""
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
    """`source`, unless it is an adapter that lacks `file`: then the model that the adapter was made for."""
    name = _located(source)
    if Path(name).is_dir():
        # Some tools save the base's config beside an adapter.
        only_adapter = file == "config.json" and not any(Path(name).glob("model*.safetensors"))
        has_file = Path(name, file).exists() and not only_adapter
    else:
        try:
            has_file = bool(transformers.utils.cached_file(name, file))
        except (OSError, ValueError):
            has_file = False
    return source if has_file else adapters.base_of(name) or source


def _from_pretrained(load: Callable[..., Any], source: Name, **options: Any) -> Any:
    name = _located(source)
    try:
        return load(name, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        where = "that folder" if Path(name).is_dir() else "the hub, and no folder has that name"
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"Cannot load the model {name!r} from {where}. {cause}") from error
