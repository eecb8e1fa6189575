"""One optimiser step, the same whatever the micro-batches, the precision or the number of processes."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from textenv import distributed
from textenv.errors import require
from textenv.lm.cpu.lean_layers import gradients_in_place
from textenv.lm.network import Precision
from textenv.lm.sharding import is_sharded, local

FIRST_LOSS_SCALE = 2.0**16
STEPS_TO_DOUBLE_SCALE = 2000


@dataclass(frozen=True)
class Adam:
    """The settings of AdamW.

    :param beta1: decay of the gradient's average
    :param beta2: decay of its square's
    :param eps: added to the root of that
    :param weight_decay: each step shrinks the weights by this times the learning rate
    """

    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        require(
            0 <= self.beta1 < 1 and 0 <= self.beta2 < 1, "adam.beta1 and beta2 must be from 0 to below 1."
        )
        require(self.eps > 0, f"adam.eps must be above 0, not {self.eps}.")
        require(self.weight_decay >= 0, f"adam.weight_decay must be at least 0, not {self.weight_decay}.")

    def optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.AdamW:
        betas = self.beta1, self.beta2
        # The fused kernel takes sharded weights or whole ones, never both.
        groups = [
            group | {"params": weights}
            for group in groups
            for sharded in (False, True)
            if (weights := [weight for weight in group["params"] if is_sharded(weight) == sharded])
        ]
        return torch.optim.AdamW(
            groups, betas=betas, eps=self.eps, weight_decay=self.weight_decay, fused=True
        )


class LossTerm(NamedTuple):
    """A part of a loss, over `count` texts. `loss(rows)` is the share of it that those texts add."""

    texts: int
    loss: Callable[[list[int]], torch.Tensor]


class Stepper:
    """Every process holds the whole minibatch, and works on its own share of the rows."""

    def __init__(self, precision: Precision) -> None:
        # Small gradients vanish in fp16, so the loss is scaled up for the backward pass.
        self.scales = precision == "fp16"
        self.loss_scale, self.steps_at_scale = FIRST_LOSS_SCALE if self.scales else 1.0, 0
        # True during a pass that only keeps sharded processes in step. Nothing in it counts.
        self.is_padding_pass = False

    def step(
        self,
        optimizer: torch.optim.Optimizer,
        terms: Sequence[LossTerm],
        micro_batch_size: int | None,
        max_grad_norm: float,
    ) -> tuple[float, float] | None:
        """The loss and its gradient's norm. None if fp16 overflowed: the step is left out, and the scale falls."""
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        sharded = any(map(is_sharded, weights))
        optimizer.zero_grad()
        distributed.barrier()
        with advice_on_memory("micro_batch_size or max_new_tokens, or set activation_checkpointing or lora"):
            total = sum(
                distributed.all_gather([self._backward(term, micro_batch_size, sharded) for term in terms])
            )
            _add_up_gradients(weights)
            gradients = [weight.grad for weight in weights if weight.grad is not None]
            norm = _norm(gradients) / self.loss_scale
            if math.isfinite(total) and not norm.isfinite() and self.loss_scale > 1:
                self.loss_scale, self.steps_at_scale = self.loss_scale / 2, 0
                return None
            if not math.isfinite(total + norm.item()):
                raise FloatingPointError(
                    f"The loss is {total} and its gradient's norm {norm.item()}, so the step was not taken. "
                    "Lower learning_rate, or scale the reward down."
                )
            factor = (max_grad_norm / (norm + 1e-6)).clamp(max=1).item() / self.loss_scale
            for gradient in gradients if factor != 1 else []:
                local(gradient).mul_(factor)
            optimizer.step()
        optimizer.zero_grad()
        self.steps_at_scale += 1
        if self.scales and self.steps_at_scale >= STEPS_TO_DOUBLE_SCALE:
            self.loss_scale, self.steps_at_scale = 2 * self.loss_scale, 0
        return total, norm.item()

    def _backward(self, term: LossTerm, micro_batch_size: int | None, sharded: bool) -> float:
        own, size, total = distributed.own_share(range(term.texts)), micro_batch_size or term.texts, 0.0
        largest_share = math.ceil(term.texts / distributed.size())
        for start in range(0, largest_share if sharded else len(own), size):
            rows = list(own[start : start + size])
            self.is_padding_pass = not rows
            with gradients_in_place():
                part = term.loss(rows or [0]) * bool(rows)
                (part * self.loss_scale).backward()
            total += part.item()
        self.is_padding_pass = False
        return total


def _add_up_gradients(weights: Sequence[torch.Tensor]) -> None:
    if distributed.size() == 1:
        return
    used = set(
        distributed.all_gather([index for index, weight in enumerate(weights) if weight.grad is not None])
    )
    sums = []
    for weight in (weights[index] for index in sorted(used)):
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        if is_sharded(weight):
            local(weight.grad).mul_(distributed.size())  # `fully_shard` has taken the mean.
        else:
            sums.append(torch.distributed.all_reduce(weight.grad, async_op=True))
    for work in sums:
        work.wait()


def _norm(gradients: Sequence[torch.Tensor]) -> torch.Tensor:
    # Row by row: in one fp32 sum, the norm of a whole embedding table comes out 0.3% short on a CPU.
    rows = [each.norm(dim=-1) for each in gradients if not is_sharded(each)]
    replicated = torch.nn.utils.get_total_norm(rows).cpu()
    if not (shards := [local(each) for each in gradients if is_sharded(each)]):
        return replicated
    return torch.stack(
        [replicated, *distributed.all_gather([torch.nn.utils.get_total_norm(shards).cpu()])]
    ).norm()


@contextmanager
def advice_on_memory(settings: str) -> Iterator[None]:
    """Names the `settings` to lower if memory runs out."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # On a CPU, torch raises a plain RuntimeError.
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
            kind = MemoryError if isinstance(error, MemoryError) else torch.OutOfMemoryError
            raise kind(f"Out of memory. Lower {settings}.") from error
        raise
