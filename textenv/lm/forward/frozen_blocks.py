"""Runs frozen lower blocks once. Their output, kept from decoding, serves the reference and every epoch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import nn

from textenv.core.transcript import Transcript
from textenv.lm.forward.packing import PassInputs
from textenv.lm.modules import forwards_replaced


@dataclass
class Recording:
    """One text as it is decoded: its ids, and the frozen blocks' output, in pieces of [tokens, width]."""

    ids: list[int]
    pieces: list[torch.Tensor]


@dataclass
class FrozenBlockCache:
    """Shared by a policy and its reference, whose first `depth` blocks are the same."""

    depth: int
    recordings: list[Recording] = field(default_factory=list)

    def outputs(self, episodes: Sequence[Transcript], packed: PassInputs) -> torch.Tensor | None:
        """Returns the frozen blocks' output on `packed`, or None unless every episode was recorded."""
        known = {tuple(recording.ids): recording for recording in self.recordings}
        keys = [episode.inputs for episode in episodes]
        if not all(key in known for key in keys):
            return None
        shape = packed.inputs["input_ids"].shape
        first = self.recordings[0].pieces[0]
        grid = first.new_zeros(shape.numel(), first.shape[-1])
        for key, places in zip(keys, packed.places, strict=True):
            grid[places] = torch.cat(known[key].pieces)
        return grid.view(*shape, -1)

    @contextmanager
    def skipped(self, blocks: nn.ModuleList, outputs: torch.Tensor) -> Iterator[None]:
        """Makes the frozen blocks return `outputs` instead of running."""
        with forwards_replaced(dict.fromkeys(blocks[: self.depth], lambda *_, **__: outputs)):
            yield

    @contextmanager
    def capture(self, blocks: nn.ModuleList) -> Iterator[list[torch.Tensor]]:
        """Yields a list that receives the last frozen block's output in each pass."""
        seen: list[torch.Tensor] = []
        with blocks[self.depth - 1].register_forward_hook(lambda _, __, output: seen.append(output)):
            yield seen
