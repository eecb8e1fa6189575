"""Lays a batch of episodes out as the inputs of one forward pass."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from textenv.core.transcript import Ids, Transcript, shared_length
from textenv.lm.cpu.sparse_attention import skipping_hidden_keys
from textenv.lm.transfers import upload

# Attention costs the square of a row's width, so packed rows stay about this short.
PACKED_WIDTH = 320
# In a small model, attention over a row this wide costs as much as the linear layers.
WIDTH_THAT_DOUBLES_COST = 2500


@dataclass(frozen=True)
class Layout:
    inputs: dict[str, torch.Tensor]
    # For each episode, where its input tokens lie in the flattened [rows, width] grid.
    places: list[np.ndarray]


def one_per_row(episodes: Sequence[Transcript], device: torch.device) -> Layout:
    """Right-padded, which every causal model gets right."""
    texts = [episode.inputs for episode in episodes]
    ids, mask = pad(texts, device)
    inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions(mask)}
    return Layout(inputs, _places(texts))


def encoder_decoder(episodes: Sequence[Transcript], start_id: int, device: torch.device) -> Layout:
    ids, mask = pad([episode.prompt for episode in episodes], device)
    answers = [(start_id, *episode.inputs[len(episode.prompt) :]) for episode in episodes]
    decoder_ids, _ = pad(answers, device)
    inputs = {"input_ids": ids, "attention_mask": mask, "decoder_input_ids": decoder_ids}
    return Layout(inputs, _places(answers))


def pack_sequences(episodes: Sequence[Transcript], max_width: int, device: torch.device) -> Layout | None:
    """Several episodes per row, kept apart by the mask; those with one prompt share a single copy of it.
    So does a start that every prompt has, such as a chat's system turn.

    None if that needs rows wider than `max_width`.
    """
    groups: dict[Ids, list[int]] = {}
    for index, episode in enumerate(episodes):
        groups.setdefault(episode.prompt, []).append(index)
    stem = _common_start(list(groups))
    groups = {prompt[stem:]: members for prompt, members in groups.items()}
    room = max(1, max_width - stem)
    trees = _trees(episodes, groups, min(room, 4 * PACKED_WIDTH))
    rows = _balance(trees, min(room, PACKED_WIDTH), stem)
    width = stem + max(map(_fill, rows))
    if width > max_width:
        return None

    ids, position_ids = np.zeros((2, len(rows), width), dtype=np.int64)
    # A token is seen from its own column up to this one: the end of its episode, its tree or its row.
    seen_until = np.tile(np.arange(1, width + 1), (len(rows), 1))
    seen_until[:, :stem] = width
    places = [np.empty(0)] * len(episodes)
    for row, trees in enumerate(rows):
        end = stem
        for size, members in trees:
            own = len(episodes[members[0]].prompt) - stem
            prompt = np.concatenate([np.arange(stem), np.arange(end, end + own)])
            seen_until[row, end : end + own] = end + size
            end += own
            for index in members:
                text = episodes[index].inputs
                start = end
                end += len(text) - len(prompt)
                columns = np.concatenate([prompt, np.arange(start, end)])
                ids[row, columns] = text
                position_ids[row, columns] = np.arange(len(text))
                seen_until[row, start:end] = end
                places[index] = row * width + columns
    inputs = {
        "input_ids": upload(ids, device),
        "attention_mask": skipping_hidden_keys(_tree_mask(upload(seen_until, device))),
        "position_ids": upload(position_ids, device),
    }
    return Layout(inputs, places)


def _tree_mask(seen_until: torch.Tensor) -> torch.Tensor:
    """[rows, 1, queries, keys]. It is made on the device, because it has the square of the inputs' size."""
    keys = torch.arange(seen_until.shape[1], device=seen_until.device)
    queries = keys[:, None]
    return _additive((keys <= queries) & (queries < seen_until[:, None, None]))


def causal_mask(real: torch.Tensor, queries: torch.Tensor) -> torch.Tensor:
    """[rows, 1, queries, keys], for queries in the given columns of `real` [rows, keys]."""
    keys = torch.arange(real.shape[1], device=real.device)
    return _additive((keys <= queries[:, None]) & real[:, None, None].bool())


def _additive(visible: torch.Tensor) -> torch.Tensor:
    return torch.full_like(visible, -math.inf, dtype=torch.float32).masked_fill_(visible, 0)


def positions(mask: torch.Tensor) -> torch.Tensor:
    return (mask.cumsum(1) - 1).clamp(min=0)


def _common_start(prompts: list[Ids]) -> int:
    """How many tokens several prompts begin with alike. Each keeps its last to itself."""
    if len(prompts) == 1:
        return 0
    return min(shared_length(min(prompts), max(prompts)), min(map(len, prompts)) - 1)


Tree = tuple[int, list[int]]  # its size in tokens, and the episodes that branch from its prompt


def _trees(episodes: Sequence[Transcript], groups: dict[Ids, list[int]], limit: int) -> list[Tree]:
    """A group that is larger than `limit` becomes several trees, of about one size."""
    trees = []
    for prompt, members in groups.items():
        branches = [(episodes[i].actions[-1] + 1 - len(episodes[i].prompt), [i]) for i in members]
        fewest = (_fill(branches) - len(members)) // max(1, limit - len(prompt))
        for count in range(min(max(1, fewest), len(members)), len(members) + 1):
            parts = _dealt(branches, count)
            # The last action is never read.
            sizes = [len(prompt) + _fill(part) - len(part) for part in parts]
            if max(sizes) <= limit:
                break
        trees += [(size, [index for _, [index] in part]) for size, part in zip(sizes, parts, strict=True)]
    return trees


def _balance(trees: list[Tree], width: int, stem: int) -> list[list[Tree]]:
    """The rows, of about `width` at most, that cost the least arithmetic with their padding and attention."""
    largest = max(size for size, _ in trees)
    fewest = min(len(trees), math.ceil(_fill(trees) / max(width * 3 // 4, largest)))

    def cost(rows: list[list[Tree]]) -> float:
        widest = stem + max(map(_fill, rows))
        return len(rows) * widest * (1 + widest / WIDTH_THAT_DOUBLES_COST)

    return min((_dealt(trees, count) for count in range(fewest, min(len(trees), fewest + 3) + 1)), key=cost)


def _dealt(trees: list[Tree], count: int) -> list[list[Tree]]:
    """The largest tree first, each into the emptiest row; then swaps that make the fullest row shorter."""
    rows: list[list[Tree]] = [[] for _ in range(count)]
    for tree in sorted(trees, reverse=True):
        min(rows, key=_fill).append(tree)
    for _ in range(2 * count - 2):
        full, empty = max(rows, key=_fill), min(rows, key=_fill)
        gap = _fill(full) - _fill(empty)
        swaps = itertools.product(full, empty)
        large, small = min(swaps, key=lambda pair: abs(gap - 2 * (pair[0][0] - pair[1][0])))
        if not 0 < large[0] - small[0] < gap:
            break
        full[full.index(large)], empty[empty.index(small)] = small, large
    return rows


def _fill(row: list[Tree]) -> int:
    return sum(size for size, _ in row)


def _places(texts: Sequence[Ids]) -> list[np.ndarray]:
    width = max(map(len, texts))
    return [row * width + np.arange(len(text)) for row, text in enumerate(texts)]


def pad(rows: Sequence[Ids], device: torch.device, left: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    """Ids and attention mask, [rows, longest]. Only the mask says what is padding."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    if left:
        mask = mask[:, ::-1].copy()
    ids = np.zeros(mask.shape, dtype=np.int64)
    ids[mask] = [token for row in rows for token in row]
    return upload(ids, device), upload(mask, device).long()
