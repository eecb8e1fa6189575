"""Token ids as the models take them, and as observations hold them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

Ids = tuple[int, ...]


class Tokens(NamedTuple):
    """The ids of one episode."""

    prompt: Ids
    completion: Ids

    @property
    def inputs(self) -> Ids:
        """What a causal model reads to predict the whole completion."""
        return (self.prompt + self.completion)[:-1]

    def plus(self, token: int) -> "Tokens":
        return Tokens(self.prompt, (*self.completion, token))


def read_observation(observation: Mapping[str, np.ndarray], max_new_tokens: int) -> list[Tokens]:
    """The episodes in one observation or a batch. The last `max_new_tokens` columns hold the completion."""
    ids = np.atleast_2d(observation["input_ids"]).astype(np.int64)
    real = np.atleast_2d(observation["attention_mask"]).astype(bool)
    episodes = []
    for row, mask in zip(ids, real, strict=True):
        text = tuple(row[mask].tolist())
        prompt_length = max(1, int(mask[:-max_new_tokens].sum()))
        episodes.append(Tokens(text[:prompt_length], text[prompt_length:]))
    return episodes


def pad(rows: Sequence[Ids], device: torch.device, left: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    """Ids and attention mask, [rows, longest]. Only the mask says what is padding."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    if left:
        mask = mask[:, ::-1].copy()
    ids = np.zeros(mask.shape, dtype=np.int64)
    ids[mask] = [token for row in rows for token in row]
    return torch.from_numpy(ids).to(device), torch.from_numpy(mask).to(device, torch.long)
