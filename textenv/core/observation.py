"""Turns contexts into the arrays of an observation, and back."""

from collections import UserDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from textenv.core.episode import Observation, Segment
from textenv.errors import require

_SPOILED = (
    "The observation does not hold one text's token ids. Remove the wrapper that changes observations, such as "
    "VecFrameStack, or give VecNormalize norm_obs=False."
)


@dataclass(frozen=True)
class Columns:
    """Where a context stands in an observation.

    With a `prompt_width`, the prompt is left-padded to it and the completion follows. Without one, the context
    begins at the first column, and `is_action` marks the sampled tokens.
    """

    width: int
    pad_id: int
    prompt_width: int | None

    def fill(self, segments: Sequence[Segment], lengths: Sequence[int]) -> Observation:
        """Builds the arrays, [rows, width], of the first `lengths` tokens of each segment."""
        ids = np.full((len(segments), self.width), self.pad_id, dtype=np.int64)
        observation = {"input_ids": ids, "attention_mask": np.zeros_like(ids)}
        if self.prompt_width is None:
            observation["is_action"] = np.zeros_like(ids)
        for row, (segment, length) in enumerate(zip(segments, lengths, strict=True)):
            start = 0
            if self.prompt_width is None:
                actions = np.array(segment.actions, dtype=np.int64)
                observation["is_action"][row, actions[actions < length]] = 1
            else:
                start = self.prompt_width - (segment.actions[0] if segment.actions else length)
            ids[row, start : start + length] = segment.ids[:length]
            observation["attention_mask"][row, start : start + length] = 1
        return observation


class LazyObservation(UserDict[str, np.ndarray], dict[str, np.ndarray]):  # type: ignore[misc]
    """A dict whose arrays are built when first read, since that takes time in proportion to their width."""

    def __init__(self, columns: Columns, segments: Sequence[Segment]) -> None:
        self._columns = columns
        self._segments = list(segments)
        self._lengths = [len(segment.ids) for segment in segments]

    @cached_property
    def data(self) -> Observation:  # type: ignore[override]
        return self._columns.fill(self._segments, self._lengths)

    def segments(self) -> list[Segment] | None:
        """The env's own segments, unless they have grown since, or a reader may have changed the arrays."""
        is_current = self._lengths == [len(segment.ids) for segment in self._segments]
        return self._segments if is_current and "data" not in vars(self) else None

    def copy(self) -> Any:
        return dict(self.data)

    def __or__(self, other: Any) -> Any:
        return self.data | other

    def __ror__(self, other: Any) -> Any:
        return other | self.data

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (self.data,)


def read_segments(
    observation: Mapping[str, np.ndarray], max_new_tokens: int, info: Mapping[str, Any] | None = None
) -> list[Segment]:
    """Reads the context of each row of an observation. The caller must not change them.

    Where there is no `is_action`, the sampled tokens are those in the last `max_new_tokens` columns.

    :param info: that which came with the observation. Only it says which images the placeholders stand for.
    """
    if isinstance(observation, LazyObservation) and (segments := observation.segments()) is not None:
        return segments
    ids, mask = (np.atleast_2d(observation[key]) for key in ("input_ids", "attention_mask"))
    real = mask == 1
    require(
        ids.ndim == 2 and (real | (mask == 0)).all() and (ids.dtype.kind != "f" or not (ids % 1).any()),
        _SPOILED,
    )
    starts, lengths = real.argmax(1).tolist(), real.sum(1).tolist()
    marks = np.atleast_2d(observation["is_action"]) if "is_action" in observation else None
    segments = []
    for row, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        text = slice(start, start + length)
        require(length and real[row, text].all(), _SPOILED)
        if marks is None:
            actions = np.arange(max(1, ids.shape[1] - max_new_tokens - start), length)
        else:
            actions = np.flatnonzero(marks[row, text])
        segments.append(
            Segment(ids[row, text].astype(np.int64).tobytes(), actions.astype(np.int64).tobytes())
        )
    images = (info or {}).get("images", ())
    for segment, own in zip(segments, [images] if isinstance(images, tuple) else images, strict=False):
        segment.images = own or ()
    return segments
