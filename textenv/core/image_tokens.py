"""An image among token ids.

Its placeholders are ids that know their image and compare by it. So whatever compares ids, to share a prefix or to
find a cached result, tells two images apart, and the image lives as long as some text holds it.
"""

import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from textenv.core import processor
from textenv.data.images import Image
from textenv.errors import require

if TYPE_CHECKING:  # It imports torch.
    from transformers import PreTrainedTokenizerBase


class ImageToken(int):
    """The placeholder's id. It stands `count` times in a text, once for each of the image's features.

    An array keeps only the id.

    :param settings: those of the processor that gives `count` features
    """

    image: Image
    count: int
    settings: str
    key: int

    def __new__(cls, token: int, image: Image, count: int, settings: str) -> "ImageToken":
        self = super().__new__(cls, token)
        self.image, self.count, self.settings = image, count, settings
        # Negative, unlike any id.
        self.key = ~int(hashlib.sha256((image.digest + settings).encode()).hexdigest()[:24], 16)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageToken, (int(self), self.image, self.count, self.settings)

    def __repr__(self) -> str:
        return repr(self.image)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return self.key == getattr(other, "key", other)

    def __ne__(self, other: object) -> bool:
        return self.key != getattr(other, "key", other)

    def __lt__(self, other: int) -> bool:
        return self.key < getattr(other, "key", other)

    def __gt__(self, other: int) -> bool:
        return self.key > getattr(other, "key", other)


class PlacedImage(NamedTuple):
    """An image, and where its placeholders stand in a context."""

    token: ImageToken
    positions: tuple[int, ...]

    @property
    def image(self) -> Image:
        return self.token.image


def find_images(ids: Sequence[int], offset: int = 0) -> tuple[PlacedImage, ...]:
    """Lists the images among `ids`, whose first token has the position `offset`."""
    if ImageToken not in set(map(type, ids)):
        return ()
    placed = [(at, token) for at, token in enumerate(ids, offset) if isinstance(token, ImageToken)]
    images = []
    while placed:
        token = placed[0][1]
        own, placed = placed[: token.count], placed[token.count :]
        require(
            len(own) == token.count and own[-1][1] == token, "An image was cut in two. Allow more tokens."
        )
        images.append(PlacedImage(token, tuple(at for at, _ in own)))
    return tuple(images)


class ImageFormat:
    """Writes images into a chat's text and ids, as the model's processor does."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._settings = processor.settings_of(tokenizer)
        require(
            self._settings,
            f"It holds an image, but {tokenizer.name_or_path or 'the tokenizer'} is a text model, or has no "
            "processor. Give `tokenizer` a vision-language model's name, folder or processor.",
        )
        self._processor = processor.load_processor(tokenizer, self._settings)
        # An image's text and its number of placeholders follow from its size alone.
        self._by_size: dict[tuple[int, int], tuple[str, int]] = {}

    def expand(self, rendered: str, images: Sequence[Image]) -> str:
        """Replaces the template's mark of each image by the processor's text for it."""
        first, *others = rendered.split(self._processor.image_token)
        require(
            len(others) == len(images), f"The chat template shows {len(others)} of its {len(images)} images."
        )
        return first + "".join(
            self._text(image)[0] + text for image, text in zip(images, others, strict=True)
        )

    def attach(self, ids: Sequence[int], images: Sequence[Image]) -> tuple[int, ...]:
        """Gives the placeholders among `ids` their images. Some of the first may have had images before."""
        placeholder = self._processor.image_token_ids[0]
        tokens = [ImageToken(placeholder, image, self._text(image)[1], self._settings) for image in images]
        wanted = [token for token in tokens for _ in range(token.count)]
        kept = [at for at, token in enumerate(ids) if isinstance(token, ImageToken)]
        bare = [at for at, token in enumerate(ids) if token == placeholder]
        # Any that the model sampled stand before the new ones.
        places = kept + bare[len(kept) + len(bare) - len(wanted) :]
        attached = list(ids)
        for at, token in zip(places, wanted, strict=True):
            attached[at] = token
        return tuple(attached)

    def _text(self, image: Image) -> tuple[str, int]:
        if image.size not in self._by_size:
            inputs = processor.process(self._processor, image, return_text_replacement_offsets=True)
            [[found]] = inputs["text_replacement_offsets"]
            count = list(inputs["input_ids"][0]).count(self._processor.image_token_ids[0])
            self._by_size[image.size] = found["replacement"], count
        return self._by_size[image.size]
