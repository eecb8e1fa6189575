"""Spreads the blocks of a model over the processes, with torch's `fully_shard`.

Embeddings and heads stay whole in every process, because they are used outside the model's forward pass.
"""

import copy
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal, TypeGuard

import torch
from torch import nn
from transformers import PreTrainedConfig

from textenv import distributed

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

Sharding = Literal["none", "full", "offload"]


class Shards:
    """Shards the blocks of `stacks` in place, and remembers their shape so as to make them whole again."""

    def __init__(
        self, stacks: Sequence[nn.ModuleList], config: PreTrainedConfig, device: torch.device, kind: Sharding
    ) -> None:
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

        self.kind = kind
        self._stacks = stacks
        self._config = config
        self._outlines: dict[nn.Module, nn.Module] = {}
        mesh = DeviceMesh.from_group(torch.distributed.group.WORLD, device.type)  # type: ignore[arg-type]
        offload = CPUOffloadPolicy(pin_memory=device.type == "cuda") if kind == "offload" else OffloadPolicy()
        for stack in stacks:
            for block in stack:
                shapes = [weight.to("meta") for weight in block.parameters()]
                self._outlines[block] = self._copy(block, shapes)
                fully_shard(block, mesh=mesh, reshard_after_forward=True, offload_policy=offload)
            _take_turns(stack)

    def unsharded_blocks(self, device: torch.device | str) -> dict[int, nn.Module]:
        """For `deepcopy`'s memo: a plain copy of each block. Every process must call it."""
        distributed.barrier()
        return {
            id(block): self._copy(outline, [unsharded(weight).to(device) for weight in block.parameters()])
            for block, outline in self._outlines.items()
        }

    @contextmanager
    def left_out(self) -> Iterator[None]:
        """For a forward pass that needs no block, and so no other process."""
        blocks = [stack._modules for stack in self._stacks]
        for stack in self._stacks:
            stack._modules = {}
        try:
            yield
        finally:
            for stack, own in zip(self._stacks, blocks, strict=True):
                stack._modules = own

    def _copy(self, block: nn.Module, weights: Sequence[torch.Tensor]) -> nn.Module:
        pairs = zip(block.parameters(), weights, strict=True)
        memo = {id(old): nn.Parameter(new.detach(), requires_grad=False) for old, new in pairs}
        return copy.deepcopy(block, {id(self._config): self._config, **memo})


def is_sharded(tensor: torch.Tensor) -> TypeGuard["DTensor"]:
    # Importing it takes a second, and only a sharded run has.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The part that this process holds."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def unsharded(tensor: torch.Tensor) -> torch.Tensor:
    """Every process must call it."""
    detached = tensor.detach()
    return detached.full_tensor() if is_sharded(detached) else tensor


def laid_out_like(weight: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """A copy of `tensor`, sharded as `weight` is if it has that shape."""
    if not is_sharded(weight) or is_sharded(tensor) or tensor.shape != weight.shape:
        return tensor.to(weight.device, copy=True)
    from torch.distributed.tensor import distribute_tensor

    sharded = distribute_tensor(tensor, weight.device_mesh, weight.placements, src_data_rank=None)
    return sharded.to(weight.device, copy=True)


def _take_turns(stack: nn.ModuleList) -> None:
    """Without gradients, processes run different numbers of passes. One that has none to run lends its shards."""
    blocks: list[Any] = [weakref.proxy(block) for block in stack]

    def lend() -> None:
        for block in blocks:
            block.unshard()
            block.reshard()

    ask = distributed.offer(lend)
    stack[0].register_forward_pre_hook(lambda *_: None if torch.is_grad_enabled() else ask(), prepend=True)
