"""Checks and converts what an environment's methods and tools return."""

import copy
import dataclasses
import json
import math
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from textenv.data.images import as_parts, is_image, is_image_part, read_parts
from textenv.data.messages import Content, Messages, content_text


class WrongReturn(Exception):
    """A method returned something that its contract does not allow."""


class Reply(NamedTuple):
    """What follows a turn."""

    messages: Messages
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    failed_calls: int = 0


class TextWithImages(str):
    """A tool's result that has a note in place of each image. A model that reads images gets its `parts`."""

    parts: list[Any]


def read_opening(returned: object) -> Messages:
    if not (isinstance(returned, tuple | list) and len(returned) == 2 and isinstance(returned[1], Mapping)):
        raise WrongReturn(f"{returned!r:.80}, where (text, info) is expected")
    return [] if returned[0] is None else _messages(returned[0])


def read_added_content(returned: Any) -> Content:
    """Returns what the `reset` of one of TRL's environments adds to the prompt."""
    if returned is not None and not _is_content(returned):
        raise WrongReturn(f"{returned!r:.80}, where text or None is expected")
    has_images = isinstance(returned, list) and any(map(is_image_part, returned))
    return _read_value(returned, Path()) if has_images else encodable(content_text(returned))


def joined(first: Content, second: Content) -> Content:
    if isinstance(first, str) and isinstance(second, str):
        return first + second
    return as_parts(first) + as_parts(second)


def read_step(returned: object) -> Reply:
    if not (isinstance(returned, tuple | list) and len(returned) == 5):
        raise WrongReturn(f"{returned!r:.80}, where (text, reward, terminated, truncated, info) is expected")
    text, reward, terminated, truncated, _ = returned
    for name, flag in {"terminated": terminated, "truncated": truncated}.items():
        if not isinstance(flag, bool | np.bool_ | int | np.integer) or flag not in (0, 1):
            raise WrongReturn(f"{name}={flag!r:.80}, where True or False is expected")
    says_nothing = terminated and (text is None or (isinstance(text, str | list) and not text))
    messages = [] if says_nothing else _messages(text)
    if any(message["role"] == "assistant" for message in messages):
        raise WrongReturn("an assistant's message, which only the model writes")
    return Reply(messages, read_reward(reward), bool(terminated), bool(truncated and not terminated))


def read_reward(reward: Any) -> float:
    is_number = hasattr(reward, "__float__") and not isinstance(reward, str) and not np.ndim(reward)
    if not is_number or not math.isfinite(reward):
        raise WrongReturn(f"the reward {reward!r:.80}, where a finite number is expected")
    return float(reward)


def read_result(result: Any, reads_images: bool) -> Content:
    """Returns a tool's result as a message's content. No text in it is taken for a path: a model may choose it."""
    if isinstance(result, TextWithImages) and reads_images:
        result = result.parts
    items = list(result) if isinstance(result, list | tuple) else [result]
    if not any(is_image(item) or _holds_image(item, reads_images) for item in items):
        return encodable(result_text(result))
    return _read_value([_as_part(item) for item in items], folder=None)


def _holds_image(item: Any, reads_images: bool) -> bool:
    """Tells an image part from a search result, say, that has the type "image" and a title or an address."""
    if not is_image_part(item):
        return False
    has_object = any(isinstance(each, np.ndarray | bytes | Path) or is_image(each) for each in item.values())
    return has_object or (reads_images and any("data:image/" in str(each)[:30] for each in item.values()))


def _as_part(item: Any) -> Any:
    if is_image(item):
        return {"type": "image", "image": item}
    return item if _is_content([item]) else {"type": "text", "text": result_text(item)}


def _read_value(value: Any, folder: Path | None) -> Any:
    """Returns a copy of a message's value, with its images read and its texts encodable."""
    if not (isinstance(value, list) and _is_content(value)):
        return encodable(value) if isinstance(value, str) else copy.deepcopy(value)
    parts = read_parts(value, "An image part", folder)
    return [{**part, "text": encodable(part["text"])} if "text" in part else part for part in parts]


def result_text(result: Any) -> str:
    """Returns the whole of a tool's result as text, or raises."""
    # Arrays and tables print only their corners.
    if hasattr(result, "tolist") and not hasattr(result, "to_csv"):
        result = result.tolist()
    if isinstance(result, str):
        return result
    if isinstance(result, dict | list):
        return json.dumps(_as_json(result), ensure_ascii=False)
    with np.printoptions(threshold=sys.maxsize):
        text = str(result.to_csv() if hasattr(result, "to_csv") else result)
    if ".." in text and isinstance(result, tuple):  # It may hold a table, with dots for rows.
        return result_text(list(result))
    if ".." in text and dataclasses.is_dataclass(result):
        return result_text({each.name: getattr(result, each.name) for each in dataclasses.fields(result)})
    if re.search(r"<[^<>]*(<\w+>[^<>]*)* at 0x[0-9a-fA-F]+", text):
        raise TypeError(f"the tool returned a {type(result).__name__}, which cannot be shown as text")
    return text


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        entries = {
            key if key is None or isinstance(key, int) else result_text(key): _as_json(item)
            for key, item in value.items()
        }
        if len(entries) < len(value):
            raise TypeError("the tool returned a dict with two keys that read the same")
        return entries
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if hasattr(value, "tolist") and not hasattr(value, "to_csv"):
        return _as_json(value.tolist())
    return value if value is None or isinstance(value, int | float) else result_text(value)


def encodable(text: str) -> str:
    """Replaces lone surrogates, which a file name can hold and which would stop the tokenizer."""
    return text.encode(errors="replace").decode()


def _messages(text: object) -> Messages:
    text = [_as_part(text)] if is_image(text) else text
    is_parts = bool(isinstance(text, list) and text and _is_content(text) and "role" not in text[0])
    messages = [{"role": "user", "content": text}] if isinstance(text, str) or is_parts else text
    if not (isinstance(messages, list | tuple) and messages and all(map(_is_message, messages))):
        raise WrongReturn(f"the observation {text!r:.80}, where text or a list of messages is expected")
    return [{key: _read_value(value, Path()) for key, value in each.items()} for each in messages]


def _is_message(message: object) -> bool:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        return False
    return _is_content(message.get("content")) or bool(message.get("tool_calls"))


def _is_content(content: object) -> bool:
    """Text, or a list of text and image parts. A template would print any other part as it stands."""
    if not isinstance(content, list):
        return isinstance(content, str)
    return all(
        is_image_part(part) or (isinstance(part, Mapping) and isinstance(part.get("text"), str))
        for part in content
    )
