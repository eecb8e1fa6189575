"""The options and the export that reinforcement learning and the supervised trainers share."""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch.optim import AdamW, Optimizer

from textenv import distributed
from textenv.config.options import Configurable, Group, option
from textenv.errors import require
from textenv.lm.adapters import LoRA, is_adapter_weight
from textenv.lm.devices import pick_device
from textenv.lm.export.model import ExportDtype, dtype_of
from textenv.lm.load.dtypes import WeightDtype
from textenv.lm.network import Network, Precision
from textenv.lm.sharding import Sharding, is_sharded
from textenv.training.files import PathLike, write_folder

Decay = Literal["none", "linear", "cosine", "inverse_sqrt"]


@dataclass(frozen=True)
class Schedule(Group):
    """Multiplies `learning_rate`. Unlike a function, it can be written in YAML and kept in a checkpoint.

    :param warmup_steps: optimiser steps over which the rate rises evenly to its full value
    :param decay: "linear" and "cosine" fall to 0 at the end of training. After the warm-up, "inverse_sqrt" is
        the root of warmup_steps / step.
    :param warmup_floor: the least share of the rate during the warm-up
    """

    warmup_steps: int = option(0, ge=0)
    decay: Decay = "none"
    warmup_floor: float = option(0.0, ge=0, le=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.warmup_steps or not self.warmup_floor, "warmup_floor needs warmup_steps.")

    def factor(self, steps_taken: int, progress_remaining: float) -> float:
        """The share of the learning rate to use for the next step."""
        warmup_share = (steps_taken + 1) / max(1, self.warmup_steps)
        decays = {
            "none": 1.0,
            "linear": progress_remaining,
            "cosine": (1 - math.cos(math.pi * progress_remaining)) / 2,
            "inverse_sqrt": max(1.0, warmup_share) ** -0.5,
        }
        return min(1.0, max(self.warmup_floor, warmup_share)) * decays[self.decay]


@dataclass(frozen=True)
class Adam(Group):
    """The settings of AdamW.

    :param beta1: decay of the gradient's average
    :param beta2: decay of its square's
    :param eps: added to the root of that
    :param weight_decay: each step shrinks the weights by this times the learning rate
    """

    beta1: float = option(0.9, ge=0, lt=1)
    beta2: float = option(0.999, ge=0, lt=1)
    eps: float = option(1e-8, gt=0)
    weight_decay: float = option(0.0, ge=0)

    def optimizer(self, groups: Sequence[dict[str, Any]]) -> AdamW:
        # The fused kernel takes sharded weights or unsharded ones, never both.
        parts = []
        for group, sharded in itertools.product(groups, (False, True)):
            if weights := [weight for weight in group["params"] if is_sharded(weight) == sharded]:
                parts.append(group | {"params": weights})
        betas = self.beta1, self.beta2
        return AdamW(parts, betas=betas, eps=self.eps, weight_decay=self.weight_decay, fused=True)


def _as_lora(value: Any) -> LoRA | None:
    return value if isinstance(value, LoRA | None) else LoRA.of(value)


class Trainable(Configurable, ABC):
    """The base of every agent and trainer. A `Learner` reads these at each step.

    :param learning_rate: a number, or a function of the share of training that remains
    :param schedule: warm-up and decay of the learning rate
    :param adam: the optimiser's other settings
    :param micro_batch_size: texts in a forward pass; by default as many as fit a budget of tokens. It
        changes the memory needed, never the gradient.
    :param trainable_blocks: train only this many top blocks, instead of all weights
    :param train_vision: train a vision-language model's vision tower too. It then runs in every pass.
    :param lora: train a low-rank adapter, instead of the weights. A reference then shares them. In Python
        it may be a `peft.LoraConfig`.
    :param weights: how frozen weights and the reference are held. What trains is always in fp32. "nf4" is
        QLoRA, and needs `lora` and bitsandbytes.
    :param precision: of the arithmetic in the blocks, and of the KV cache. It is never finer than `weights`:
        with "bf16" or "nf4" there, "fp32" stands for "bf16". "auto" is bf16 on a GPU that has it, else
        fp32. Logits and log-probs stay in fp32.
    :param activation_checkpointing: run each block again in the backward pass, to save memory
    :param sharding: under torchrun, "full" spreads the weights over the processes, and "offload" also keeps
        the blocks' shards on the CPU. With "none", each process has the whole model.
    :param max_grad_norm: the gradient is scaled down to this norm
    :param seed: the same seed gives the same run
    :param device: "auto" takes a GPU if there is one
    :param tensorboard_log: a folder for TensorBoard's files
    """

    learning_rate: float | Callable[[float], float] = option(2e-5, ge=0, lt=math.inf)
    schedule: Schedule = option(Schedule())
    adam: Adam = option(Adam(), frozen=True)
    micro_batch_size: int | None = option(None, ge=1)
    trainable_blocks: int | None = option(None, frozen=True)
    train_vision: bool = option(False, frozen=True)
    lora: LoRA | None = option(None, frozen=True, convert=_as_lora)
    weights: WeightDtype = option("fp32", frozen=True)
    precision: Precision = option("auto", frozen=True)
    activation_checkpointing: bool = option(False, frozen=True)
    sharding: Sharding = option("none", frozen=True)
    max_grad_norm: float = option(1.0, gt=0)
    seed: int | None = option(None, ge=0, frozen=True)
    device: torch.device = option("auto", frozen=True, convert=pick_device)
    tensorboard_log: PathLike | None = option(
        None, convert=lambda folder: folder and str(Path(folder).absolute())
    )

    network: Network
    optimizer: Optimizer

    def __init__(self, **options: Any) -> None:
        distributed.start()
        # JSON values that are kept with each checkpoint.
        self.notes: dict[str, Any] = {}
        super().__init__(**options)

    @property
    def exports_adapter(self) -> bool:
        """Whether all that is trained is in an adapter."""
        trained = [name for name, weight in self.network.named_parameters() if weight.requires_grad]
        return self.network.has_adapter and all(map(is_adapter_weight, trained))

    def export(self, path: PathLike, adapter: bool = False, dtype: ExportDtype = "fp32") -> None:
        """Writes the trained model and its tokenizer to a new folder that plain transformers loads.

        :param adapter: write only the LoRA weights, for peft to load
        :param dtype: of a whole model's weights. "base" is the one that the starting model was stored in.
        """
        write_whole = functools.partial(self._write_model, dtype=self.check_export(adapter, dtype))
        write_folder(path, self.network.save_adapter if adapter else write_whole)

    def check_export(self, adapter: bool, dtype: ExportDtype) -> torch.dtype:
        """Refuses an export that cannot be written, and returns the dtype of its weights."""
        require(
            not adapter or self.exports_adapter,
            "Only a language model that trains nothing but a LoRA can export an adapter. Export it merged.",
        )
        return dtype_of(dtype, self.network.base_dtype, adapter)

    @abstractmethod
    def _write_model(self, folder: Path, dtype: torch.dtype) -> None: ...

    def _make_trainable(self, network: Network, adapter_seed: int) -> None:
        if self.lora is not None:
            network.add_adapter(self.lora, self.trainable_blocks, adapter_seed)
        network.train_only(self.trainable_blocks, self.train_vision)
        network.run_with(self.precision, self.activation_checkpointing)
        network.shard(self.sharding)
