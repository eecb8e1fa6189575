"""Runs a vision tower once for each distinct image, and hands its features to the text model.

The features are whatever the model's own forward pass gives its text model for that image alone.
"""

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import nn

from textenv.core import processor
from textenv.core.image_tokens import ImageToken
from textenv.core.transcript import Transcript
from textenv.errors import require
from textenv.lm.devices import upload
from textenv.lm.modules import Forwards
from textenv.lm.network import Network

# Of main memory. Beyond it, the image that was used longest ago is dropped.
MAX_CACHE_BYTES = 2**31
# With these, a model's own mask lets an image's tokens see each other.
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_DEEPER = "deepstack_visual_embeds"

Inputs = dict[str, Any]


class Features(NamedTuple):
    """What an image gives the text model.

    :param states: [1 + blocks, tokens, width]: its embeddings, then what is added after each of the first blocks
    :param offsets: for positions in several dimensions, [dimensions, tokens + 1]: how far each is from its column,
        from the first placeholder to the token after the last
    """

    states: torch.Tensor
    offsets: np.ndarray | None


class _Captured(Exception):
    """Ends a pass where the text model would begin."""


class Vision:
    """The cache of features. A model and its copies share it, since their frozen towers are the same."""

    def __init__(self) -> None:
        # False if the tower is trained.
        self.caches = True
        self.is_checked = False
        # The inputs that mark image tokens, if the model needs them for a mask of its own.
        self.token_types: list[str] = []
        self._has_offsets = False
        self._cache: OrderedDict[int, Features] = OrderedDict()
        self._bytes = 0

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def add_images(
        self, network: Network, inputs: Inputs, texts: Sequence[Transcript], places: Sequence[np.ndarray]
    ) -> tuple[Inputs, Forwards]:
        """Returns the inputs of a pass over whole texts, and a forward that puts in their images.

        :param places: where each text's tokens lie in the flattened grid
        """
        ids = inputs["input_ids"]
        found = self._features_of(network, texts)
        # By its first cell, since texts with one start share it. A reply after the last action is not read.
        placed = {
            cells[positions[0]]: (cells[list(positions)], found[token].states.to(ids.device))
            for text, cells in zip(texts, places, strict=True)
            for token, positions in text.images
            if positions[0] < len(cells)
        }
        if not placed:
            return inputs, {}
        all_cells, states = zip(*(placed[first] for first in sorted(placed)), strict=True)
        index = upload(np.concatenate(all_cells), ids.device)
        is_image = torch.zeros_like(ids).flatten().index_fill(0, index, 1).view(ids.shape)
        inputs = inputs | dict.fromkeys(self.token_types, is_image)
        if self._has_offsets:
            own = [_offsets(text, found) for text in texts]
            offsets = np.zeros((len(own[0]), ids.numel()), dtype=np.int64)
            for each, cells in zip(own, places, strict=True):
                offsets[:, cells] = each[:, : len(cells)]
            inputs["position_ids"] = inputs["position_ids"] + upload(offsets, ids.device).view(-1, *ids.shape)
        decoder = network.model.get_decoder()
        forward = decoder.forward

        def with_features(*args: Any, inputs_embeds: torch.Tensor, **kwargs: Any) -> Any:
            embeddings, *deeper = torch.cat(states, dim=1).to(inputs_embeds.dtype)
            merged = inputs_embeds.flatten(0, 1).index_copy(0, index, embeddings).view(inputs_embeds.shape)
            if deeper:
                kwargs |= {_DEEPER: deeper, "visual_pos_masks": is_image.bool()}
            return forward(*args, inputs_embeds=merged, **kwargs)

        return inputs, {decoder: with_features}

    def position_offset(self, network: Network, text: Transcript) -> int:
        """Returns how far from its column the position of any token after `text` is."""
        if not (self._has_offsets and text.images):
            return 0
        return int(_offsets(text, self._features_of(network, [text]))[-1, -1])

    @contextmanager
    def reading(
        self, network: Network, token: ImageToken, stops: bool
    ) -> Iterator[tuple[Inputs, list[Features]]]:
        """Yields the model's own inputs for an image and one word, and a list that gets the features from that pass.

        :param stops: end the pass before the text model
        """
        loaded = processor.load_processor(network.tokenizer, token.settings)
        inputs = dict(processor.process(loaded, token.image, "a", return_tensors="pt").to(network.device))
        columns = (inputs["input_ids"][0] == int(token)).nonzero()[:, 0]
        require(
            len(columns) == token.count, f"The processor gives images of the size of {token} unequal lengths."
        )
        found: list[Features] = []

        def capture(module: nn.Module, args: Any, given: Inputs) -> None:
            require(
                given.get("inputs_embeds") is not None,
                f"textenv cannot give images to {type(network.model).__name__}, which does not read them as tokens.",
            )
            found.append(self._read(inputs, given, columns))
            self._keep(token, found[0])
            if stops:
                raise _Captured

        with (
            suppress(_Captured),
            network.model.get_decoder().register_forward_pre_hook(capture, with_kwargs=True),
        ):
            yield inputs | {"use_cache": False}, found

    def _features_of(self, network: Network, texts: Sequence[Transcript]) -> dict[ImageToken, Features]:
        tokens = dict.fromkeys(placed.token for text in texts for placed in text.images)
        return {token: self._features(network, token) for token in tokens}

    def _features(self, network: Network, token: ImageToken) -> Features:
        if self.caches and token.key in self._cache:
            self._cache.move_to_end(token.key)
            return self._cache[token.key]
        with (
            torch.set_grad_enabled(torch.is_grad_enabled() and not self.caches),
            network.running({}),
            self.reading(network, token, stops=True) as (inputs, found),
        ):
            network.model(**inputs)
        return found[0]

    def _read(self, inputs: Inputs, given: Inputs, columns: torch.Tensor) -> Features:
        """Takes the features in `columns` from what the text model was `given`."""
        mask, positions = given.get("attention_mask"), given.get("position_ids")
        if isinstance(mask, dict) or (mask is not None and mask.ndim > 2):
            self.token_types = [name for name in _TOKEN_TYPES if name in inputs]
        states = torch.stack([given["inputs_embeds"][0, columns], *(given.get(_DEEPER) or ())])
        if positions is None or positions.ndim < 3:
            return Features(states, None)
        self._has_offsets = True
        first, end = int(columns[0]), int(columns[-1]) + 2
        return Features(states, positions[:, 0, first:end].cpu().numpy() - np.arange(first, end))

    def _keep(self, token: ImageToken, found: Features) -> None:
        # By its key, since the token would keep the image's bytes alive.
        if self.caches:
            self._cache[token.key] = found._replace(states=found.states.cpu())
            self._bytes += found.states.nbytes
        while self._bytes > MAX_CACHE_BYTES and self._cache:
            self._bytes -= self._cache.popitem(last=False)[1].states.nbytes


def _offsets(text: Transcript, found: Mapping[ImageToken, Any]) -> np.ndarray:
    """Returns how far each position of a text, and the next, is from its column: [dimensions, tokens + 1]."""
    dimensions = len(next(iter(found.values())).offsets)
    total = np.zeros((dimensions, len(text.ids) + 1), dtype=np.int64)
    for token, positions in text.images:
        first, end = positions[0], positions[-1] + 1
        total[:, first:end] += found[token].offsets[:, :-1]
        total[:, end:] += found[token].offsets[:, -1:]
    return total
