"""The options that reinforcement learning, `sft` and `train-reward` all take."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.optim import AdamW, Optimizer

from textenv import distributed
from textenv.config.options import as_group, check_options
from textenv.errors import require, require_count, require_positive
from textenv.lm.adapters import LoRA
from textenv.lm.loading import pick_device
from textenv.lm.network import Network, Precision
from textenv.lm.sharding import Sharding, is_sharded
from textenv.lm.storage import Weights
from textenv.training.schedule import Schedule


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
        betas = self.beta1, self.beta2
        require(all(0 <= beta < 1 for beta in betas), "adam.beta1 and beta2 must be from 0 to below 1.")
        require_positive(**{"adam.eps": self.eps})
        require(self.weight_decay >= 0, f"adam.weight_decay must be at least 0, not {self.weight_decay}.")

    def optimizer(self, groups: Sequence[dict[str, Any]]) -> AdamW:
        # The fused kernel takes sharded weights or unsharded ones, never both.
        parts = []
        for group, sharded in itertools.product(groups, (False, True)):
            if weights := [weight for weight in group["params"] if is_sharded(weight) == sharded]:
                parts.append(group | {"params": weights})
        betas = self.beta1, self.beta2
        return AdamW(parts, betas=betas, eps=self.eps, weight_decay=self.weight_decay, fused=True)


class TrainingOptions:
    """The base of every agent and trainer. A `Learner` reads these at each step.

    :param learning_rate: a number, or a function of the share of training that remains
    :param schedule: warm-up and decay of the learning rate
    :param adam: the optimiser's other settings
    :param micro_batch_size: texts in a forward pass. It changes the memory needed, never the gradient.
    :param trainable_blocks: train only this many top blocks, instead of all weights
    :param lora: train a low-rank adapter, instead of the weights. A reference then shares them. In Python
        it may be a `peft.LoraConfig`.
    :param weights: how frozen weights and the reference are held. What trains is always in fp32. "nf4" is
        QLoRA, and needs `lora` and bitsandbytes.
    :param precision: of the arithmetic in the blocks, and of the KV cache. It is never finer than `weights`:
        with "bf16" or "nf4" there, "fp32" stands for "bf16". Heads and log-probs stay in fp32.
    :param activation_checkpointing: run each block again in the backward pass, to save memory
    :param sharding: under torchrun, "full" spreads the weights over the processes, and "offload" also keeps
        the blocks' shards on the CPU. With "none", each process has the whole model.
    :param max_grad_norm: the gradient is scaled down to this norm
    :param seed: the same seed gives the same run
    :param device: "auto" takes a GPU if there is one
    :param tensorboard_log: a folder for TensorBoard's files
    """

    optimizer: Optimizer

    def __init__(
        self,
        *,
        learning_rate: float | Callable[[float], float] = 2e-5,
        schedule: Schedule = Schedule(),
        adam: Adam = Adam(),
        micro_batch_size: int | None = None,
        trainable_blocks: int | None = None,
        lora: LoRA | None = None,
        weights: Weights = "fp32",
        precision: Precision = "fp32",
        activation_checkpointing: bool = False,
        sharding: Sharding = "none",
        max_grad_norm: float = 1.0,
        seed: int | None = None,
        device: str = "auto",
        tensorboard_log: str | None = None,
        **unknown_options: Any,
    ) -> None:
        check_options(type(self), unknown_options)
        require_count(micro_batch_size=micro_batch_size)
        require_positive(max_grad_norm=max_grad_norm)
        require(callable(learning_rate) or 0 <= learning_rate < math.inf, "learning_rate must be at least 0.")
        require(seed is None or seed >= 0, f"seed must be at least 0, not {seed}.")
        distributed.start()
        self.learning_rate = learning_rate
        self.schedule = as_group(Schedule, schedule)
        self.adam = as_group(Adam, adam)
        self.micro_batch_size = micro_batch_size
        self.trainable_blocks = trainable_blocks
        self.lora = as_group(LoRA, lora) if isinstance(lora, LoRA | dict | None) else LoRA.of(lora)
        self.weights = weights
        self.precision = precision
        self.activation_checkpointing = activation_checkpointing
        self.sharding = sharding
        self.max_grad_norm = max_grad_norm
        self.seed = seed
        self.device = pick_device(device)
        self.tensorboard_log = tensorboard_log

    def _make_trainable(self, network: Network, adapter_seed: int) -> None:
        if self.lora is not None:
            network.add_adapter(self.lora, self.trainable_blocks, adapter_seed)
        network.train_only(self.trainable_blocks)
        network.run_with(self.precision, self.activation_checkpointing)
        network.shard(self.sharding)
