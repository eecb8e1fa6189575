"""Images in chat messages: reads and checks them, and knows each by its pixels."""

import base64
import hashlib
import io
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from textenv.errors import InputError, require

if TYPE_CHECKING:  # It is an extra.
    import PIL.Image

MAX_PIXELS = 2**26
MAX_FILE_BYTES = 2**27
# Pillow reads others too, and some by running another program.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
PART_TYPES = ("image", "image_url", "input_image")
# How LLaVA's and LLaMA-Factory's files mark an image's place in a text.
PLACEHOLDER = "<image>"
_DATA_URL = re.compile(r"data:[\w/+.*-]*;base64,", re.IGNORECASE)
_FILE_NAME = re.compile(r".*\.(png|jpe?g|webp|gif|bmp|tiff?)\s*", re.IGNORECASE)


@dataclass(frozen=True, repr=False)
class Image:
    """An image that has been checked. Two are equal if their pixels are. One from a file is read when needed."""

    digest: str
    size: tuple[int, int]
    source: bytes | Path = field(compare=False)

    def open(self) -> "PIL.Image.Image":
        """Decodes it."""
        picture = _decode(self.source, "An image")
        require(
            _digest(picture) == self.digest, f"The image {self.source!s:.200} has changed since it was read."
        )
        return picture

    def data_url(self) -> str:
        data = self.source.read_bytes() if isinstance(self.source, Path) else self.source
        kind = _pillow().open(io.BytesIO(data), formats=FORMATS).get_format_mimetype()
        return f"data:{kind};base64,{base64.b64encode(data).decode()}"

    def __repr__(self) -> str:
        return f"<image {self.size[0]}x{self.size[1]} {self.digest}>"


def read_image(value: Any, where: str, folder: Path | None = None) -> Image:
    """Reads a PIL image, an array, a file's bytes, a data URL, a path, or one of these as `datasets` stores it.

    :param folder: where a relative path starts. With None, text is never taken for a path.
    """
    if isinstance(value, Mapping):
        value = value.get("bytes") or value.get("path") or value.get("url")
    if isinstance(value, Image):
        return value
    source = _source(value, where, folder)
    picture = _decode(source, where)
    return Image(_digest(picture), picture.size, source)


def is_image(value: object) -> bool:
    """Whether it is an image as it stands. An array or a path may be meant as something else."""
    return isinstance(value, Image) or hasattr(value, "getbands")


def looks_like_images(cell: object) -> bool:
    """Whether a cell holds images, and not such a thing as the name of a container's image."""
    if isinstance(cell, list | tuple):
        return any(map(looks_like_images, cell))
    if isinstance(cell, str):
        return bool(_FILE_NAME.fullmatch(cell) or _DATA_URL.match(cell))
    return cell is not None and not isinstance(cell, int | float)


def is_image_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in PART_TYPES


def image_parts(messages: Iterable[Mapping[str, Any]]) -> list[Any]:
    contents = (message.get("content") for message in messages)
    return [part for each in contents if isinstance(each, list) for part in each if is_image_part(part)]


def images_of(messages: Iterable[Mapping[str, Any]]) -> list[Image]:
    """Lists the images of a chat, in order."""
    return [read_image(_given(part), "A message") for part in image_parts(messages)]


def read_parts(parts: Iterable[Any], where: str, folder: Path | None = None) -> list[Any]:
    """Returns a message's parts, with each image as `{"type": "image", "image": Image}`."""
    return [
        {"type": "image", "image": read_image(_given(part), where, folder)} if is_image_part(part) else part
        for part in parts
    ]


def with_images(
    chat: Sequence[dict[str, Any]], column: Sequence[Image], where: str, folder: Path
) -> list[Any]:
    """Reads a chat's images, and puts in those of its row's `column`.

    These fill the image parts that are empty, or else each `<image>`, or else open the first question.
    """
    chat = list(chat)
    if column and not image_parts(chat):
        chat = [_with_placeholders(each) if each["role"] == "user" else each for each in chat]
    if column and not image_parts(chat):
        first = next((at for at, message in enumerate(chat) if message["role"] == "user"), 0)
        parts = [{"type": "image"}] * len(column) + as_parts(chat[first]["content"])
        chat[first] = chat[first] | {"content": parts}
    empty = sum(_given(part) is None for part in image_parts(chat))
    require(
        empty in (0, len(column)),
        f"{where}: the prompt has places for {empty} images, but its `image` or `images` column has {len(column)}.",
    )
    left = iter(column)
    for at, message in enumerate(chat):
        if image_parts([message]):
            parts = [
                {"type": "image", "image": next(left)}
                if is_image_part(part) and _given(part) is None
                else part
                for part in message["content"]
            ]
            chat[at] = message | {"content": read_parts(parts, where, folder)}
    require(
        set(column) <= set(images_of(chat)),
        f"{where}: the chat has images of its own, and no place for those of its `image` or `images` column.",
    )
    return chat


def as_parts(content: Any) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def with_data_urls(value: Any) -> Any:
    """Returns a copy for JSON, in which each image is a data URL, and each image part has OpenAI's form."""
    if is_image_part(value) and isinstance(value.get("image"), Image):
        return {"type": "image_url", "image_url": {"url": value["image"].data_url()}}
    if type(value) is dict:
        return {key: with_data_urls(item) for key, item in value.items()}
    if type(value) is list:
        return list(map(with_data_urls, value))
    return value.data_url() if isinstance(value, Image) else value


def _given(part: Mapping[str, Any]) -> Any:
    values = (part.get(key) for key in ("image", "image_url", "path", "url"))
    return next((value for value in values if value is not None), None)


def _with_placeholders(message: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(message["content"], str) or PLACEHOLDER not in message["content"]:
        return message
    # The template writes its own line break after an image.
    pieces = filter(None, re.split(f"({PLACEHOLDER})\n?", message["content"]))
    parts = [{"type": "image"} if each == PLACEHOLDER else {"type": "text", "text": each} for each in pieces]
    return message | {"content": parts}


def _source(value: Any, where: str, folder: Path | None) -> bytes | Path:
    if isinstance(value, str) and (start := _DATA_URL.match(value)):
        try:
            return base64.b64decode(value[start.end() :])
        except ValueError as error:
            raise InputError(f"{where}: the image's data URL is damaged: {error}.") from None
    if isinstance(value, str) and (folder is None or "://" in value):
        ways = "a data URL" if folder is None else "a local path, or a data URL"
        raise InputError(f"{where}: the image {value!r:.80} is not fetched or opened. Give {ways}.")
    if isinstance(value, str | os.PathLike):
        return Path(folder or "", Path(value).expanduser()).absolute()
    if isinstance(value, bytes):
        return value
    if isinstance(value, np.ndarray):
        require(
            value.dtype == np.uint8
            and value.size
            and value.ndim > 1
            and value.shape[2:] in ((), (1,), (3,), (4,)),
            f"{where}: an image's array must be uint8 of [height, width] or [height, width, 1, 3 or 4], "
            f"not {value.dtype} of {list(value.shape)}.",
        )
        value = _pillow().fromarray(value[..., 0] if value.shape[2:] == (1,) else value)
    require(is_image(value), f"{where}: an image is a PIL image, an array or a path, not {value!r:.80}.")
    _check_size(value, where)
    file = io.BytesIO()
    try:
        is_storable = value.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
        (value if is_storable else value.convert("RGB")).save(file, "PNG", compress_level=1)
    except (OSError, ValueError) as error:
        raise InputError(f"{where}: the image is damaged: {error}") from error
    return file.getvalue()


def _decode(source: bytes | Path, where: str) -> "PIL.Image.Image":
    pillow = _pillow()
    from PIL.ImageOps import exif_transpose

    if isinstance(source, Path):
        require(source.is_file(), f"{where}: there is no image file {source}.")
        where = f"{where} ({source})"
    size = source.stat().st_size if isinstance(source, Path) else len(source)
    require(size <= MAX_FILE_BYTES, f"{where}: the image is too large: over {MAX_FILE_BYTES:,} bytes.")
    file = source if isinstance(source, Path) else io.BytesIO(source)
    try:
        with pillow.open(file, formats=FORMATS) as picture:
            _check_size(picture, where)
            return exif_transpose(picture)
    except InputError:
        raise
    except pillow.DecompressionBombError:
        raise InputError(f"{where}: the image is too large: over {MAX_PIXELS:,} pixels.") from None
    except pillow.UnidentifiedImageError:
        raise InputError(f"{where}: the image is damaged, or is none of {', '.join(FORMATS)}.") from None
    except Exception as error:  # Each decoder has its own errors.
        raise InputError(f"{where}: the image is damaged: {error}") from error


def _check_size(picture: "PIL.Image.Image", where: str) -> None:
    require(
        picture.width * picture.height <= MAX_PIXELS,
        f"{where}: the image is too large: {picture.width}x{picture.height}, over {MAX_PIXELS:,} pixels.",
    )


def _digest(picture: "PIL.Image.Image") -> str:
    return hashlib.sha256(str(picture.size).encode() + picture.convert("RGBA").tobytes()).hexdigest()[:24]


def _pillow() -> Any:
    try:
        import PIL.Image
    except ImportError as error:
        raise InputError("Images need Pillow. Run: pip install 'textenv[images]'") from error
    return PIL.Image
