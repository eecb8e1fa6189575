"""Token ids as the models take them, and as observations hold them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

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
