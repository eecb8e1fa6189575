"""One optimiser step, the same whatever the micro-batches, the precision or the number of processes."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from textenv import distributed
from textenv.lm.cpu.lean_layers import gradients_in_place
from textenv.lm.sharding import is_sharded, laid_out_like, local
from textenv.training import state
from textenv.training.options import TrainingOptions

FIRST_LOSS_SCALE = 2.0**16
STEPS_TO_DOUBLE_SCALE = 2000


class LossTerm(NamedTuple):
    """A part of a loss, over `count` texts. `loss(rows)` is the share of it that those texts add."""

    texts: int
    loss: Callable[[list[int]], torch.Tensor]


class Update(NamedTuple):
    loss: float
    grad_norm: float


class Learner:
    """Trains the weights of `module`. Every process holds the whole minibatch, and works on its share of it.

    :param groups: the optimiser's; by default one of all that is trainable. A group may have its own `rate`,
        a `first_step` for its schedule, or a `fixed_rate` that has none.
    """

    def __init__(
        self, module: nn.Module, options: TrainingOptions, groups: Sequence[dict[str, Any]] | None = None
    ) -> None:
        self.module = module
        self.options = options
        self.updates = 0
        # Small gradients vanish in fp16, so the loss is scaled up for the backward pass.
        self._scales_loss = options.precision == "fp16"
        self.loss_scale = FIRST_LOSS_SCALE if self._scales_loss else 1.0
        self._steps_at_scale = 0
        # True during a pass that only keeps sharded processes in step. Nothing in it counts.
        self.is_padding_pass = False
        groups = groups or [{"params": state.trained_weights(module).values()}]
        # Kept with the options, where users find it as `agent.optimizer`, and may replace it.
        options.optimizer = options.adam.optimizer(groups)

    def step(self, terms: Sequence[LossTerm], progress_remaining: float) -> Update | None:
        """None if fp16 overflowed: the step is then left out, and the loss scale falls."""
        optimizer = self.options.optimizer
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        sharded = any(map(is_sharded, weights))
        self._set_learning_rates(progress_remaining)
        optimizer.zero_grad()
        distributed.barrier()
        with advice_on_memory("micro_batch_size or max_new_tokens, or set activation_checkpointing or lora"):
            loss = sum(distributed.all_gather([self._backward(term, sharded) for term in terms]))
            _add_up_gradients(weights)
            gradients = [weight.grad for weight in weights if weight.grad is not None]
            norm = _norm(gradients) / self.loss_scale
            if math.isfinite(loss) and not norm.isfinite() and self.loss_scale > 1:
                self._rescale(0.5)
                return None
            if not math.isfinite(loss + norm.item()):
                raise FloatingPointError(
                    f"The loss is {loss} and its gradient's norm {norm.item()}, so the step was not taken. "
                    "Lower learning_rate, or scale the reward down."
                )
            factor = (self.options.max_grad_norm / (norm + 1e-6)).clamp(max=1).item() / self.loss_scale
            if factor != 1:
                for gradient in gradients:
                    local(gradient).mul_(factor)
            optimizer.step()
        optimizer.zero_grad()
        self.updates += 1
        self._steps_at_scale += 1
        if self._scales_loss and self._steps_at_scale >= STEPS_TO_DOUBLE_SCALE:
            self._rescale(2)
        return Update(loss, norm.item())

    def training_state(self) -> tuple[dict[str, Any], state.Tensors]:
        weights = state.trained_weights(self.module)
        tensors = state.under("weights", weights)
        for name, weight in weights.items():
            tensors |= state.under(f"optimizer/{name}", self.options.optimizer.state.get(weight, {}))
        scale = [self.loss_scale, self._steps_at_scale] if self._scales_loss else None
        return {"updates": self.updates, "loss_scale": scale}, tensors

    def load_training_state(self, values: dict[str, Any], tensors: state.Tensors) -> None:
        weights = state.trained_weights(self.module)
        state.copy_into(weights, state.from_under("weights", tensors))
        for label, tensor in state.from_under("optimizer", tensors).items():
            name, _, key = label.rpartition("/")
            self.options.optimizer.state[weights[name]][key] = laid_out_like(weights[name], tensor)
        self.updates = values["updates"]
        if self._scales_loss and values.get("loss_scale"):
            self.loss_scale, self._steps_at_scale = values["loss_scale"]

    def _set_learning_rates(self, remaining: float) -> None:
        common = self.options.learning_rate
        common = common(remaining) if callable(common) else common
        for group in self.options.optimizer.param_groups:
            steps = self.updates - group.get("first_step", 0)
            rate = common if group.get("rate") is None else group["rate"]
            factor = 0.0 if steps < 0 else self.options.schedule.factor(steps, remaining)
            group["lr"] = group.get("fixed_rate", rate * factor)

    def _rescale(self, factor: float) -> None:
        self.loss_scale *= factor
        self._steps_at_scale = 0

    def _backward(self, term: LossTerm, sharded: bool) -> float:
        own = distributed.own_share(range(term.texts))
        size = self.options.micro_batch_size or term.texts
        largest_share = math.ceil(term.texts / distributed.size())
        total = 0.0
        for start in range(0, largest_share if sharded else len(own), size):
            rows = list(own[start : start + size])
            self.is_padding_pass = not rows
            with gradients_in_place() as graph:
                part = term.loss(rows or [0]) * bool(rows)
                graph.backward(part * self.loss_scale)
            total += part.item()
        self.is_padding_pass = False
        return total


def _add_up_gradients(weights: Sequence[torch.Tensor]) -> None:
    if distributed.size() == 1:
        return
    with_gradient = [index for index, weight in enumerate(weights) if weight.grad is not None]
    used = set(distributed.all_gather(with_gradient))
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
    shard_norms = distributed.all_gather([torch.nn.utils.get_total_norm(shards).cpu()])
    return torch.stack([replicated, *shard_norms]).norm()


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
