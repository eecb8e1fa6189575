"""Runs a vision tower once for each distinct image, and hands its features to the text model.

The features are whatever the model's own forward pass gives its text model for that image alone.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import nn

from textenv.core import processor
from textenv.core.image_tokens import ImageToken, PlacedImage, find_images
from textenv.core.transcript import Ids
from textenv.errors import require
from textenv.lm.devices import upload
from textenv.lm.modules import Forwards
from textenv.lm.network import Network

# Of main memory. Beyond it, the image that was used longest ago is dropped.
MAX_CACHE_BYTES = 2**31
# With these, a model's own mask lets an image's tokens see each other.
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_DEEPER = "deepstack_visual_embeds"


class Features(NamedTuple):
    """What an image gives the text model.

    :param states: [1 + blocks, tokens, width]: its embeddings, then what is added after each of the first blocks
    :param offsets: for positions in several dimensions, [dimensions, tokens + 1]: how far each is from its column,
        from the first placeholder to the token after the last
    :param token_types: the names under which the model takes the marks of image tokens, if its mask needs them
    """

    states: torch.Tensor
    offsets: np.ndarray | None
    token_types: tuple[str, ...]


class _Captured(Exception):
    """Ends a pass where the text model would begin."""


class Vision:
    """The cache of features. A model and its copies share it, since their frozen towers are the same."""

    def __init__(self) -> None:
        # False if the tower is trained.
        self.caches = True
        self.is_checked = False
        # What the first image has shown of the model.
        self.has_offsets = False
        self._has_own_mask = False
        self._cache: OrderedDict[int, Features] = OrderedDict()
        self._bytes = 0

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def needs_own_mask(self, texts: Sequence[Ids]) -> bool:
        """Whether a pass over `texts` must leave the mask to the model, and so cannot be packed."""
        return self._has_own_mask and any(map(find_images, texts))

    def features(self, network: Network, token: ImageToken) -> Features:
        if token.key in self._cache:
            self._cache.move_to_end(token.key)
            return self._cache[token.key]
        inputs = _inputs(network, token)
        with (
            torch.set_grad_enabled(torch.is_grad_enabled() and not self.caches),
            network.running({}),
            _decoder_inputs(network, goes_on=False) as given,
        ):
            network.model(**inputs, use_cache=False)
        return self._keep(token, _features(token, inputs, given))

    def first_pass(
        self, network: Network, token: ImageToken, run: Callable[[dict[str, Any]], torch.Tensor]
    ) -> tuple[Ids, torch.Tensor]:
        """Calls `run` with the model's own inputs for an image, and keeps the features. Returns the ids too."""
        inputs = _inputs(network, token)
        with _decoder_inputs(network, goes_on=True) as given:
            result = run(inputs | {"use_cache": False})
        found = self._keep(token, _features(token, inputs, given))
        self.has_offsets, self._has_own_mask = found.offsets is not None, bool(found.token_types)
        return tuple(
            token if each == int(token) else each for each in inputs["input_ids"][0].tolist()
        ), result

    def _keep(self, token: ImageToken, found: Features) -> Features:
        if self.caches:
            self._cache[token.key] = found._replace(states=found.states.cpu())
            self._bytes += found.states.nbytes
        while self._bytes > MAX_CACHE_BYTES and self._cache:
            self._bytes -= self._cache.popitem(last=False)[1].states.nbytes
        return found


def add_images(
    decoder: nn.Module,
    inputs: dict[str, Any],
    texts: Sequence[tuple[Sequence[PlacedImage], np.ndarray]],
    features: Callable[[ImageToken], Features],
) -> tuple[dict[str, Any], Forwards]:
    """Returns the inputs of a pass over whole texts, and a forward for `decoder` that puts in their images.

    :param texts: each one's images, and where its tokens lie in the flattened grid
    """
    ids = inputs["input_ids"]
    features = functools.cache(features)
    # By its first cell, since texts with one start share it.
    placed = {}
    offsets = None
    for images, cells in texts:
        own = position_offsets(images, len(cells), features)
        if own is not None:
            offsets = np.zeros((len(own), ids.numel()), dtype=np.int64) if offsets is None else offsets
            offsets[:, cells] = own
        for token, positions in images:
            if positions[0] < len(cells):  # A reply after the last action is not read.
                placed[cells[positions[0]]] = cells[list(positions)], features(token)
    if not placed:
        return inputs, {}
    all_cells, found = zip(*(placed[first] for first in sorted(placed)), strict=True)
    index = upload(np.concatenate(all_cells), ids.device)
    states = torch.cat([each.states.to(ids.device) for each in found], dim=1)
    is_image = torch.zeros_like(ids).flatten().index_fill(0, index, 1).view(ids.shape)
    inputs = inputs | dict.fromkeys(found[0].token_types, is_image)
    if offsets is not None:
        inputs["position_ids"] = inputs["position_ids"] + upload(offsets, ids.device).view(-1, *ids.shape)
    forward = decoder.forward

    def with_features(*args: Any, inputs_embeds: torch.Tensor, **kwargs: Any) -> Any:
        embeddings, *deeper = states.to(inputs_embeds.dtype)
        merged = inputs_embeds.flatten(0, 1).index_copy(0, index, embeddings).view(inputs_embeds.shape)
        if deeper:
            kwargs |= {_DEEPER: deeper, "visual_pos_masks": is_image.bool()}
        return forward(*args, inputs_embeds=merged, **kwargs)

    return inputs, {decoder: with_features}


def position_offsets(
    images: Sequence[PlacedImage], length: int, features: Callable[[ImageToken], Features]
) -> np.ndarray | None:
    """Returns how far each position of a text is from its column, [dimensions, length], or None if none is."""
    total = None
    for token, positions in images:
        first, end = positions[0], positions[-1] + 1
        if first < length and (offsets := features(token).offsets) is not None:
            total = np.zeros((len(offsets), length), dtype=np.int64) if total is None else total
            total[:, first:end] += offsets[:, :-1]
            total[:, end:] += offsets[:, -1:]
    return total


def _inputs(network: Network, token: ImageToken) -> dict[str, Any]:
    """Returns the model's own inputs for a text of this image and one word."""
    loaded = processor.load_processor(network.tokenizer, token.settings)
    inputs = dict(processor.process(loaded, token.image, "a", return_tensors="pt").to(network.device))
    count = int((inputs["input_ids"] == int(token)).sum())
    require(count == token.count, f"The processor gave {token.image} {token.count} tokens, and now {count}.")
    return inputs


@contextmanager
def _decoder_inputs(network: Network, goes_on: bool) -> Iterator[dict[str, Any]]:
    """Yields a dict that receives what the text model is called with."""
    given: dict[str, Any] = {}

    def capture(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        require(
            kwargs.get("inputs_embeds") is not None,
            f"textenv cannot give images to {type(network.model).__name__}, which does not read them as tokens.",
        )
        given.update(kwargs)
        if not goes_on:
            raise _Captured

    with (
        suppress(_Captured),
        network.model.get_decoder().register_forward_pre_hook(capture, with_kwargs=True),
    ):
        yield given


def _features(token: ImageToken, inputs: dict[str, Any], given: dict[str, Any]) -> Features:
    columns = (inputs["input_ids"][0] == int(token)).nonzero()[:, 0]
    states = torch.stack([given["inputs_embeds"][0, columns], *(given.get(_DEEPER) or ())])
    offsets = None
    if (positions := given.get("position_ids")) is not None and positions.ndim == 3:
        first, end = int(columns[0]), int(columns[-1]) + 2
        offsets = positions[:, 0, first:end].cpu().numpy() - np.arange(first, end)
    mask = given.get("attention_mask")
    has_own_mask = isinstance(mask, dict) or (mask is not None and mask.ndim > 2)
    return Features(states, offsets, tuple(name for name in _TOKEN_TYPES if has_own_mask and name in inputs))
