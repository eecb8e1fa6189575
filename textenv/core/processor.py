"""A vision-language model's processor.

Its files travel with the tokenizer as JSON text, its `settings`. So a run with no images never loads it, and an
export has it even when the folder that it came from is gone.
"""

import copy
import functools
import inspect
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import try_to_load_from_cache

from textenv.data.images import Image
from textenv.errors import InputError, require, require_choice

if TYPE_CHECKING:  # It imports torch.
    from transformers import PreTrainedTokenizerBase as Tokenizer

_OWN, _IMAGES, _TEMPLATE = "processor_config.json", "preprocessor_config.json", "chat_template.json"
_FILES = (_OWN, _IMAGES, "video_preprocessor_config.json")


def saved_settings(name: str) -> str:
    """Reads the processor of a folder, or of a hub model whose config is cached. Empty if there is none."""
    if not name or not (Path(name).is_dir() or _has_vision_config(name)):
        return ""
    files = {file: found for file in _FILES if (found := _read_json(name, file))}
    reads_images = _IMAGES in files or "image_processor" in files.get(_OWN, ())
    return json.dumps(files, sort_keys=True) if reads_images else ""


def settings_of(tokenizer: "Tokenizer") -> str:
    own = vars(tokenizer).get("processor_settings")
    return saved_settings(tokenizer.name_or_path) if own is None else own


def with_settings(tokenizer: "Tokenizer", settings: str) -> "Tokenizer":
    tokenizer = copy.copy(tokenizer)
    tokenizer.processor_settings = settings
    return tokenizer


def attach_saved(tokenizer: "Tokenizer", name: str) -> None:
    """Gives a newly loaded tokenizer the processor that is stored beside it, and that one's chat template."""
    tokenizer.processor_settings = saved_settings(name)
    if tokenizer.processor_settings and "image" not in str(tokenizer.chat_template):
        tokenizer.chat_template = _read_json(name, _TEMPLATE).get("chat_template", tokenizer.chat_template)


def tokenizer_of(processor: Any) -> "Tokenizer":
    """Returns a loaded processor's tokenizer, with its settings and its chat template."""
    tokenizer = with_settings(processor.tokenizer, json.dumps({_OWN: json.loads(processor.to_json_string())}))
    tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
    return tokenizer


def with_options(tokenizer: "Tokenizer", options: Mapping[str, Any] | None) -> "Tokenizer":
    """Returns the tokenizer with a processor that is as if `from_pretrained` had been given `options`."""
    if not options:
        return tokenizer
    settings = settings_of(tokenizer)
    require(settings, "processor_kwargs has no effect, because the tokenizer is that of a text model.")
    processor, files = load_processor(tokenizer, settings), json.loads(settings)
    own = inspect.signature(type(processor)).parameters
    for_images = processor.image_processor.valid_kwargs.__annotations__
    for name, value in options.items():
        require_choice("option of the processor", name, {*own, *for_images})
        if name in own:
            files.setdefault(_OWN, {})[name] = value
        else:
            (files.get(_OWN, {}).get("image_processor") or files[_IMAGES])[name] = value
    return with_settings(tokenizer, json.dumps(files, sort_keys=True))


def save_tokenizer(tokenizer: "Tokenizer", folder: Path) -> None:
    """Writes the tokenizer and, if it has one, its processor."""
    tokenizer.save_pretrained(folder)
    save_settings(settings_of(tokenizer), folder)


def save_settings(settings: str, folder: Path) -> None:
    for file, content in json.loads(settings or "{}").items():
        (folder / file).write_text(json.dumps(content, indent=2), encoding="utf-8")


@functools.lru_cache(maxsize=8)
def load_processor(tokenizer: "Tokenizer", settings: str) -> Any:
    """Builds the processor without its parts for video and audio, which need more libraries."""
    import transformers

    holders = [*json.loads(settings).values(), tokenizer.init_kwargs]
    name = next(filter(None, (each.get("processor_class") for each in holders)), "")
    kind: Any = getattr(transformers, name, None)
    is_known = isinstance(kind, type) and issubclass(kind, transformers.ProcessorMixin)
    require(is_known, f"The model's processor_class {name!r} is not one of transformers' own.")
    parts = [part for part in kind.get_attributes() if part in ("image_processor", "tokenizer")]
    for_images: Any = type(name, (kind,), {"get_attributes": staticmethod(lambda: parts)})
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        save_settings(settings, Path(folder))
        try:
            return for_images.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        except (ImportError, OSError, TypeError, ValueError) as error:
            raise InputError(f"Cannot load the model's processor: {str(error).strip()}") from error


def process(processor: Any, image: Image, text: str = "", **options: Any) -> Any:
    """Returns the model's inputs for one image, followed by `text`."""
    picture = image.open()
    try:
        text = processor.image_token + text
        return processor(text=[text], images=[[picture]], add_special_tokens=False, **options)
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"The model's processor cannot read {image}: {error}") from error


def _has_vision_config(name: str) -> bool:
    try:
        path = try_to_load_from_cache(name, "config.json")
    except ValueError:  # A folder that is gone is no hub name.
        return False
    return isinstance(path, str) and "vision_config" in Path(path).read_text(encoding="utf-8")


def _read_json(name: str, file: str) -> dict[str, Any]:
    from transformers.utils import cached_file

    path = cached_file(name, file, _raise_exceptions_for_missing_entries=False)
    try:
        return json.loads(Path(path).read_text(encoding="utf-8-sig")) if path else {}
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
