"""What supervised fine-tuning and reward-model training share: options, the held-out split and the loop."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, Self, TypeVar

import numpy as np
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.utils import configure_logger
from tqdm.auto import tqdm

from textenv import distributed
from textenv.config.options import as_group, check_options
from textenv.core.estimates import Estimate
from textenv.data import Prompt
from textenv.data.splits import split_labels
from textenv.errors import require
from textenv.lm.adapters import LoRA
from textenv.lm.loading import ModelSource, pick_device
from textenv.lm.network import Network, Precision
from textenv.lm.sharding import Sharding
from textenv.training.learner import Adam, LossTerm, Stepper
from textenv.training.schedule import Schedule
from textenv.training.state import trained_weights

Example = TypeVar("Example")


class Trainer(ABC, Generic[Example]):
    """Passes over fixed examples in shuffled minibatches.

    :param tokenizer: by default the model's own
    :param as_chat: take a plain prompt for a user's turn, as `TextGen-Chat-v0` does
    :param max_tokens: longer examples are cut, and counted. The model's context is a limit too.
    :param test_share: of data with no `split` column, the share of prompts that is held out
    :param learning_rate: AdamW's
    :param schedule: warm-up and decay of the learning rate
    :param n_epochs: passes over the examples
    :param batch_size: examples in an optimiser step
    :param micro_batch_size: examples in a forward pass. It changes the memory needed, never the gradient.
    :param trainable_blocks: train only this many top blocks, instead of all weights
    :param lora: train a low-rank adapter, instead of the weights
    :param precision: of the arithmetic in the blocks. Weights stay in fp32.
    :param activation_checkpointing: run each block again in the backward pass, to save memory
    :param sharding: under torchrun, "full" spreads the blocks over the processes, and "offload" also keeps
        the shards on the CPU
    :param max_grad_norm: the gradient is scaled down to this norm
    :param seed: the same seed gives the same run
    :param device: "auto" takes a GPU if there is one
    :param tensorboard_log: a folder for TensorBoard's curves
    """

    network: Network
    examples: list[Example]
    held_out: list[Example]
    # How many examples were read, and how many left out and why.
    data_summary: str

    def __init__(
        self,
        *,
        tokenizer: ModelSource | None = None,
        as_chat: bool = False,
        max_tokens: int = 1024,
        test_share: float = 0.1,
        learning_rate: float = 2e-5,
        schedule: Schedule = Schedule(),
        adam: Adam = Adam(),
        n_epochs: int = 1,
        batch_size: int = 8,
        micro_batch_size: int | None = None,
        trainable_blocks: int | None = None,
        lora: LoRA | None = None,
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
        counts = {"n_epochs": n_epochs, "batch_size": batch_size, "micro_batch_size": micro_batch_size}
        for name, count in counts.items():
            require(count is None or count >= 1, f"{name} must be at least 1, not {count}.")
        require(max_tokens >= 4, f"max_tokens must be at least 4, not {max_tokens}.")
        require(0 <= test_share < 1, f"test_share must be from 0 to below 1, not {test_share}.")
        require(0 <= learning_rate < math.inf, "learning_rate must be at least 0.")
        require(max_grad_norm > 0, f"max_grad_norm must be above 0, not {max_grad_norm}.")
        require(seed is None or seed >= 0, f"seed must be at least 0, not {seed}.")
        distributed.start()
        self.as_chat, self.max_tokens, self.test_share = as_chat, max_tokens, test_share
        self.learning_rate, self.schedule = learning_rate, as_group(Schedule, schedule)
        self.n_epochs, self.batch_size, self.micro_batch_size = n_epochs, batch_size, micro_batch_size
        self.max_grad_norm, self.tensorboard_log = max_grad_norm, tensorboard_log
        self.device = pick_device(device)
        self.random = np.random.default_rng(distributed.broadcast(np.random.SeedSequence(seed)))
        self.logger: Logger | None = None
        self.updates = 0

        self._load(tokenizer, self._new_seed())
        if lora is not None:
            self.network.add_adapter(as_group(LoRA, lora), trainable_blocks, self._new_seed())
        self.network.train_only(trainable_blocks)
        self.network.run_with(precision, activation_checkpointing)
        self.network.shard(sharding)
        self.optimizer = as_group(Adam, adam).optimizer(
            [{"params": list(trained_weights(self.network).values())}]
        )
        self._stepper = Stepper(precision)

    @distributed.failing_together()
    def learn(self, progress_bar: bool = False, should_stop: Callable[[], bool] = lambda: False) -> Self:
        """Runs `n_epochs` passes. `should_stop` is asked after each step."""
        own_log = self.tensorboard_log if distributed.rank() == 0 else None
        logger = self.logger or (
            configure_logger(0, own_log, type(self).__name__) if own_log else Logger(None, [])
        )
        orders = [self.random.permutation(len(self.examples)) for _ in range(self.n_epochs)]
        starts = range(0, len(self.examples), self.batch_size)
        batches = [order[start : start + self.batch_size] for order in orders for start in starts]
        with tqdm(batches, unit="step", disable=not progress_bar or distributed.rank() > 0) as bar:
            for step, rows in enumerate(bar):
                rate = self.learning_rate * self.schedule.factor(step, 1 - step / len(batches))
                for group in self.optimizer.param_groups:
                    group["lr"] = rate
                terms = [self._loss([self.examples[row] for row in rows])]
                if taken := self._stepper.step(
                    self.optimizer, terms, self.micro_batch_size, self.max_grad_norm
                ):
                    self.updates += 1
                    bar.set_postfix(loss=f"{taken[0]:.3f}", refresh=False)
                    for name, value in zip(
                        ("loss", "grad_norm", "learning_rate"), (*taken, rate), strict=True
                    ):
                        logger.record(f"train/{name}", value)
                    logger.dump(self.updates)
                if any(distributed.all_gather([should_stop()])):
                    break
        if self.logger is None:
            logger.close()
        return self

    @abstractmethod
    def evaluate(self) -> dict[str, Estimate | None]:
        """Measures on the held-out examples, with 95% intervals."""

    @abstractmethod
    def _load(self, tokenizer: ModelSource | None, seed: int) -> None:
        """Sets `network`, `examples`, `held_out` and `data_summary`. The data first, since it fails fastest."""

    @abstractmethod
    def _loss(self, examples: Sequence[Example]) -> LossTerm: ...

    def _split(self, examples: Sequence[Example], prompts: Sequence[Prompt]) -> None:
        labels = split_labels(prompts, self.test_share)
        self.examples, self.held_out = (
            [example for example, label in zip(examples, labels, strict=True) if label == wanted]
            for wanted in ("train", "test")
        )
        require(self.examples, "No example is left to train on. Lower test_share, or check the split column.")
        self.data_summary += f". {len(self.examples):,} to train on, {len(self.held_out):,} held out."

    def _measured(self, measure: Callable[[Sequence[Example]], list[Any]]) -> list[Any]:
        """`measure` of each held-out example."""
        require(self.held_out, "No example is held out to measure on. Raise test_share.")
        own, size = distributed.own_share(self.held_out), self.micro_batch_size or self.batch_size
        found = [value for start in range(0, len(own), size) for value in measure(own[start : start + size])]
        return distributed.all_gather(found)

    def _new_seed(self) -> int:
        return int(self.random.integers(2**63))
