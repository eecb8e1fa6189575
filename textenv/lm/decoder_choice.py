"""Picks the fastest decoder that agrees with the plain one.

They are compared when a model first decodes, since an adapter is added to it after it is loaded.
"""

import collections
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch

from textenv.core.transcript import Ids, Transcript
from textenv.lm.cpu.group_decoding import GroupDecoder
from textenv.lm.cpu.shared_keys import SharedKeysDecoder, shares_keys
from textenv.lm.decoding import Decoder, SplitDecoder
from textenv.lm.graph_decoding import GraphDecoder
from textenv.lm.model import LanguageModel, is_same

# With fewer tokens of prompt in copies than this, putting the rows in groups costs more than it saves.
MIN_COPIED_TOKENS = 1024

_PROMPTS = [Transcript((1, 2, 1)), Transcript((2,)), Transcript((1, 2, 1))]
# The rows that stay, and their new ids: a plain step, a pause, replies of two lengths, and a row that ends.
_STEPS: list[tuple[list[int], list[Ids]]] = [
    ([0, 1, 2], [(2,), (1,), (0,)]),
    ([0, 1, 2], [(1,), (), (2,)]),
    ([0, 1, 2], [(0,), (2, 1), (1,)]),
    ([1, 2], [(0,), (2,)]),
]
_PROBE_WIDTH = 8

_faults: WeakKeyDictionary[LanguageModel, dict[type[Decoder], str | None]] = WeakKeyDictionary()


def start_decoder(
    lm: LanguageModel, transcripts: Sequence[Transcript], record: bool, prepack: bool
) -> Decoder | SplitDecoder:
    """:param prepack: many steps will follow, so preparing for them pays off"""
    kind = _fastest(lm, transcripts) if prepack and not lm.shards else Decoder
    return (SplitDecoder if lm.rope_switch else kind)(lm, transcripts, record, prepack)


def has_graphs(device: torch.device) -> bool:
    return hasattr(torch.get_device_module(device), "CUDAGraph")


def why_no_graphs(lm: LanguageModel) -> str | None:
    """None if a step of this model can be a CUDA graph. Its device must have them."""
    return _fault(lm, GraphDecoder)


def _fastest(lm: LanguageModel, transcripts: Sequence[Transcript]) -> type[Decoder]:
    if has_graphs(lm.device):
        fits = len(lm.prefix) + max(len(each.ids) for each in transcripts) < lm.widest_row
        return GraphDecoder if fits and not why_no_graphs(lm) else Decoder
    # In bf16, torch's attention keeps its scores in fp32, and plain products would not.
    if lm.device.type != "cpu" or lm.precision != "fp32":
        return Decoder
    if _gains_from_groups(transcripts) and not _fault(lm, GroupDecoder):
        return GroupDecoder
    return SharedKeysDecoder if shares_keys(lm) and not _fault(lm, SharedKeysDecoder) else Decoder


def _gains_from_groups(transcripts: Sequence[Transcript]) -> bool:
    sizes = collections.Counter(each.ids for each in transcripts)
    copied = (len(transcripts) - len(sizes)) * max(map(len, sizes))
    # Every group costs as much as the largest.
    return copied >= MIN_COPIED_TOKENS and len(sizes) * max(sizes.values()) <= 2 * len(transcripts)


def _fault(lm: LanguageModel, kind: type[Decoder]) -> str | None:
    known = _faults.setdefault(lm, {})
    if kind not in known:
        known[kind] = _compare(lm, kind)
        if known[kind] and kind is GraphDecoder:
            name = type(lm.model).__name__
            warnings.warn(f"{name} decodes without CUDA graphs, which is slower: {known[kind]}", stacklevel=2)
    return known[kind]


def _compare(lm: LanguageModel, kind: type[Decoder]) -> str | None:
    if not lm.can_pack or not lm.can_cache or lm.widest_row < _PROBE_WIDTH:
        return "it cannot be given a mask with gaps in it."
    if lm.rope_switch:
        return "LongRoPE chooses its table in Python."
    if kind is not GraphDecoder and lm.model.config.get_text_config()._attn_implementation != "sdpa":
        return "its attention may do more than torch's."
    with lm.probing():
        expected = _decoded(Decoder(lm, _PROMPTS, prepack=False))
        try:
            if kind is GraphDecoder:
                _check_capturable(GraphDecoder(lm, _PROMPTS, prepack=False))
            found = _decoded(kind(lm, _PROMPTS, prepack=False))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A model may refuse another cache in any way.
            return f"a step raised {type(error).__name__}: {error!s:.200}"
    return None if is_same(expected, found) else "its results differ from those of plain decoding."


def _decoded(decoder: Decoder) -> torch.Tensor:
    states = []
    for rows, new_ids in _STEPS:
        decoder.advance(rows, new_ids)
        states.append(decoder.hidden)
    return torch.cat(states)


def _check_capturable(decoder: GraphDecoder) -> None:
    """Raises if a step waits for the device. A capture that fails for that reason can leave the GPU unusable."""
    device = decoder.lm.device
    inputs = torch.ones(2, len(_PROMPTS), 1, dtype=torch.long, device=device)
    with _refusing_waits(torch.get_device_module(device)):
        decoder.step(inputs)


@contextmanager
def _refusing_waits(backend: Any) -> Iterator[None]:
    mode = backend.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        backend.set_sync_debug_mode("error")
    try:
        yield
    finally:
        backend.set_sync_debug_mode(mode)
