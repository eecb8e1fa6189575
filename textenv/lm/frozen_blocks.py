"""Runs frozen lower blocks once. Their output, kept from decoding, serves the reference and every epoch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import nn

from textenv.core.transcript import Transcript
from textenv.lm.layout import Layout
from textenv.lm.patching import forwards_replaced


@dataclass
class Recording:
    """One text as it is decoded: its ids, and the frozen blocks' output for each, in pieces of [tokens, width]."""

    ids: list[int]
    pieces: list[torch.Tensor]


@dataclass
class FrozenBlockCache:
    """Shared by a policy and its reference, whose first `depth` blocks are the same."""

    depth: int
    recordings: list[Recording] = field(default_factory=list)

    def outputs(self, episodes: Sequence[Transcript], layout: Layout) -> torch.Tensor | None:
        """The frozen blocks' output on `layout`, or None unless every episode was recorded."""
        known = {tuple(recording.ids): recording for recording in self.recordings}
        if not all(episode.inputs in known for episode in episodes):
            return None
        shape = layout.inputs["input_ids"].shape
        first = self.recordings[0].pieces[0]
        grid = first.new_zeros(shape.numel(), first.shape[-1])
        for episode, places in zip(episodes, layout.places, strict=True):
            grid[places] = torch.cat(known[episode.inputs].pieces)
        return grid.view(*shape, -1)

    @contextmanager
    def skipped(self, blocks: nn.ModuleList, outputs: torch.Tensor) -> Iterator[None]:
        with forwards_replaced(dict.fromkeys(blocks[: self.depth], lambda *_, **__: outputs)):
            yield

    @contextmanager
    def capture(self, blocks: nn.ModuleList) -> Iterator[list[torch.Tensor]]:
        seen: list[torch.Tensor] = []
        with blocks[self.depth - 1].register_forward_hook(lambda _, __, output: seen.append(output)):
            yield seen
