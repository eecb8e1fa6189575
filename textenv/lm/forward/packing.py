"""Arranges a batch of episodes as the inputs of one forward pass."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from textenv.core.transcript import Ids, Transcript, shared_length
from textenv.lm.devices import upload
from textenv.lm.forward.tree_attention import TreeMask, additive

# Less padding than this is not worth another pass.
MAX_PADDING = 512


@dataclass(frozen=True)
class PassInputs:
    """The inputs of one pass.

    :param inputs: keywords for the model's forward pass
    :param places: for each episode, where its input tokens lie in the flattened [rows, width] grid
    """

    inputs: dict[str, torch.Tensor]
    places: list[np.ndarray]


def one_per_row(episodes: Sequence[Transcript], device: torch.device) -> PassInputs:
    """Pads on the right. A causal model needs no mask for that, and a mask would rule out the flash kernel."""
    texts = [episode.inputs for episode in episodes]
    ids, _ = pad(texts, device)
    mask = torch.ones_like(ids)
    return PassInputs(
        {"input_ids": ids, "attention_mask": mask, "position_ids": positions(mask)}, _places(texts)
    )


def encoder_decoder(episodes: Sequence[Transcript], start_id: int, device: torch.device) -> PassInputs:
    ids, mask = pad([episode.prompt for episode in episodes], device)
    answers = [(start_id, *episode.inputs[len(episode.prompt) :]) for episode in episodes]
    decoder_ids, _ = pad(answers, device)
    inputs = {"input_ids": ids, "attention_mask": mask, "decoder_input_ids": decoder_ids}
    return PassInputs(inputs, _places(answers))


def pack_sequences(episodes: Sequence[Transcript], device: torch.device, lazy: bool = False) -> PassInputs:
    """Packs one row, with no padding, as a prefix tree: a start that several episodes share is read once.

    That covers a group's prompt, a system turn and the segments of one episode. Sorting the episodes puts the
    tree in depth-first order.

    :param lazy: the model's attention is torch's, which can do without the dense mask
    """
    keys = [episode.inputs for episode in episodes]
    ids: list[int] = []
    position_ids: list[int] = []
    # A token is seen from its own column up to this one, where its subtree ends.
    seen_until = np.zeros(sum(map(len, keys)), dtype=np.int64)
    branches = [0]
    places = [np.arange(0)] * len(episodes)
    columns, previous = np.arange(0), keys[0][:0]
    for index in sorted(range(len(keys)), key=keys.__getitem__):
        known, start = shared_length(previous, keys[index]), len(ids)
        if known < len(previous):
            branches.append(start)
        previous = keys[index]
        ids += previous[known:]
        position_ids += range(known, len(previous))
        places[index] = columns = np.concatenate([columns[:known], np.arange(start, len(ids))])
        seen_until[columns] = len(ids)
    mask = TreeMask(seen_until[: len(ids)], branches, device)
    inputs = {"input_ids": upload([ids], device), "position_ids": upload([position_ids], device)}
    # For a single token, transformers turns the heads that share their keys into further queries.
    return PassInputs(inputs | {"attention_mask": mask if lazy and len(ids) > 1 else mask.dense}, places)


def split_by_tokens(
    texts: Sequence[Sequence[Ids]], budget: int, shares: bool = True, largest_first: bool = False
) -> list[range]:
    """Cuts texts, in order, into runs of at most `budget` tokens. A text is the keys of its segments.

    :param shares: a start that a key has in common with the one before it counts once
    :param largest_first: order the runs by size, so that each fits in the memory that the one before it frees
    """
    keys = [(), *itertools.chain.from_iterable(texts)]
    shared = np.array([shared_length(*pair) if shares else 0 for pair in itertools.pairwise(keys)], dtype=int)
    firsts = np.cumsum([0, *map(len, texts)])
    before = np.cumsum([0, *(np.array([len(key) for key in keys[1:]], dtype=int) - shared)])[firsts]
    # What a cut before each text costs, because its start is then read again.
    lost = np.append(shared, 0)[firsts]
    runs = [range(0)]
    while (start := runs[-1].stop) < len(texts):
        fits = max(start + 1, int(before.searchsorted(before[start] + budget - lost[start], "right")) - 1)
        runs.append(range(start, min(range(fits, (start + fits) // 2, -1), key=lambda at: lost[at])))
    if not largest_first:
        return runs[1:]
    return sorted(runs[1:], key=lambda run: before[run.start] - lost[run.start] - before[run.stop])


def split_by_length(lengths: dict[int, int], budget: int) -> list[list[int]]:
    """Groups the keys of `lengths` into padded passes of at most `budget` tokens, with little padding."""
    buckets: list[list[int]] = []
    width = padding = 0
    for index in sorted(lengths, key=lengths.__getitem__, reverse=True):
        padding += width - lengths[index]
        size = width * (len(buckets[-1]) + 1) if buckets else math.inf
        if size > budget or padding > max(MAX_PADDING, size / 8):
            buckets.append([])
            width, padding = lengths[index], 0
        buckets[-1].append(index)
    return buckets


def pad(rows: Sequence[Ids], device: torch.device, left: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the ids and the attention mask, both [rows, longest]. Only the mask says what is padding."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    if left:
        mask = mask[:, ::-1].copy()
    ids = np.zeros(mask.shape, dtype=np.int64)
    ids[mask] = [token for row in rows for token in row]
    return upload(ids, device), upload(mask, device).long()


def positions(mask: torch.Tensor) -> torch.Tensor:
    return (mask.cumsum(1) - 1).clamp(min=0)


def causal_mask(real: torch.Tensor, queries: torch.Tensor) -> torch.Tensor:
    """Returns [rows, 1, queries, keys], for queries in the given columns of `real` [rows, keys]."""
    keys = torch.arange(real.shape[1], device=real.device)
    return additive((keys <= queries[:, None]) & real[:, None, None].bool())


def _places(texts: Sequence[Ids]) -> list[np.ndarray]:
    width = max(map(len, texts))
    return [row * width + np.arange(len(text)) for row, text in enumerate(texts)]
