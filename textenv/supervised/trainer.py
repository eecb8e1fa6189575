"""The base of the trainers that learn from a fixed data set: options, the held-out split and the loop."""

import dataclasses
import hashlib
import json
from abc import abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import numpy as np
import torch
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.utils import configure_logger
from torch.nn.functional import logsigmoid
from tqdm.auto import tqdm

from textenv import distributed
from textenv.config.options import option
from textenv.core import processor
from textenv.core.answers import AnswerFormat
from textenv.core.batching import batched
from textenv.core.estimates import ByPrompt, Estimate, estimate
from textenv.core.prompt_format import PromptFormat
from textenv.data import Pair, Prompt, PromptSource
from textenv.data.images import image_parts
from textenv.data.splits import split_labels
from textenv.errors import require
from textenv.lm.loading import ModelSource, TokenizerSource, stop_ids_of
from textenv.lm.model import LanguageModel
from textenv.lm.sharding import loading_for
from textenv.training import checkpoint
from textenv.training.files import PathLike
from textenv.training.learner import Learner, LossTerm
from textenv.training.options import Trainable

Example = TypeVar("Example")
FORMAT_VERSION = 1


class Trainer(Trainable, Generic[Example]):
    """Passes over fixed examples in shuffled minibatches.

    :param model: a hub name, a folder or a loaded model, which is then trained in place
    :param data: a file, a list of rows or a `datasets.Dataset`
    :param tokenizer: by default the model's own
    :param prompt_column: the column that holds the prompt, where that is not plain
    :param as_chat: take a plain prompt for a user's turn, as `TextGen-Chat-v0` does
    :param max_tokens: longer examples are cut, and counted. The model's context is a limit too.
    :param test_share: of data with no `split` column, the share of prompts that is held out
    :param n_epochs: passes over the examples
    :param batch_size: examples in an optimiser step
    :param chat_template_kwargs: variables of the chat template, such as `enable_thinking`. A column of this
        name sets them for its row.
    """

    examples: list[Example]
    held_out: list[Example]
    # How many examples were read, and how many left out and why.
    data_summary: str

    prompt_column: str | None = option(None, frozen=True)
    as_chat: bool = option(False, frozen=True)
    max_tokens: int = option(1024, frozen=True, ge=4)
    test_share: float = option(0.1, frozen=True, ge=0, lt=1)
    n_epochs: int = option(1, ge=1)
    batch_size: int = option(8, frozen=True, ge=1)
    chat_template_kwargs: dict[str, Any] | None = option(None, frozen=True)

    def __init__(
        self,
        model: ModelSource,
        data: PromptSource,
        *,
        tokenizer: TokenizerSource | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.random = np.random.default_rng(distributed.broadcast(np.random.SeedSequence(self.seed)))
        self.logger: Logger | None = None
        with loading_for(self.sharding, self.weights):
            self._load(model, data, tokenizer, self._new_seed())
        self._make_trainable(self.network, self._new_seed() if self.lora else 0)
        self.learner = Learner(self.network, self)
        # The place in the data: the random state that the passes were shuffled from, and the minibatches done.
        self._shuffled_from = self.random.bit_generator.state
        self.steps = 0
        self._restored = False
        # What a subclass has computed from the starting weights, as JSON. Checkpoints keep it.
        self._cache: dict[str, Any] = {}

    @property
    def updates(self) -> int:
        return self.learner.updates

    @distributed.failing_together()
    def learn(self, progress_bar: bool = False, should_stop: Callable[[], bool] = lambda: False) -> Self:
        """Runs `n_epochs` passes, or after `restore`, the rest of them. `should_stop` is asked after each step."""
        is_first = distributed.rank() == 0
        logger = self.logger or Logger(None, [])
        if self.logger is None and self.tensorboard_log and is_first:
            logger = configure_logger(0, str(self.tensorboard_log), type(self).__name__)
        self._before_weights_change(progress_bar)
        batches = self._minibatches()
        hidden = not (progress_bar and is_first)
        left = batches[self.steps :]
        with tqdm(left, initial=self.steps, total=len(batches), unit="step", disable=hidden) as bar:
            for rows in bar:
                term = self._loss([self.examples[row] for row in rows])
                update = self.learner.step([term], 1 - self.steps / len(batches))
                self.steps += 1
                if update:
                    bar.set_postfix(loss=f"{update.loss:.3f}", refresh=False)
                    logger.record("train/loss", update.loss)
                    logger.record("train/grad_norm", update.grad_norm)
                    logger.record("train/learning_rate", self.optimizer.param_groups[0]["lr"])
                    logger.record("train/n_updates", self.updates, exclude="tensorboard")
                    if self.held_out and self._is_evaluation_due():
                        for name, measure in self.evaluate().items():
                            logger.record(f"eval/{name}", measure and measure["mean"])
                    logger.dump(self.updates)
                if any(distributed.all_gather([should_stop()])):
                    break
        if self.logger is None:
            logger.close()
        return self

    def save(self, path: PathLike) -> None:
        """Writes the trained weights, the optimiser and the place in the data, but not the starting model."""
        values, tensors = self.learner.training_state()
        values |= {"steps": self.steps, "random": self._shuffled_from, "notes": self.notes}
        values |= {"weights": self.weights, "base_sha256": self._base_digest(), "cache": self._cache}
        checkpoint.write(path, {"trainer_format": FORMAT_VERSION, "work": self._work(), **values}, tensors)

    def restore(self, path: PathLike, new_data: bool = False) -> Self:
        """Goes back to where `save` was called. Build this trainer with the same arguments as that one.

        :param new_data: accept other examples, or a starting model that has changed. The steps that were taken
            count towards `n_epochs`.
        """
        with checkpoint.read(path) as (values, tensors, _):
            known = values.get("trainer_format") == FORMAT_VERSION
            require(known, f"{path} is an agent's checkpoint, or one of a newer textenv.")
            for name, value in self._work().items():
                is_same = values["work"][name] == value or (new_data and name == "data set")
                require(is_same, f"{path} was trained with a different {name}.")
            held = values["weights"]
            require(held == self.weights, f"{path} was trained with weights={held!r}.")
            digests = {values["base_sha256"], self._base_digest()} - {None}
            require(
                new_data or len(digests) < 2, f"{path} was trained on another starting model than this one."
            )
            if not new_data:
                self._cache |= values.get("cache", {})
            self._before_weights_change()
            self.learner.load_training_state(values, tensors)
        self._shuffled_from = values["random"]
        self.steps = values["steps"]
        self.notes = values["notes"]
        self._restored = True
        return self

    @abstractmethod
    def evaluate(self) -> dict[str, Estimate | None]:
        """Measures on the held-out examples, with 95% intervals."""

    @abstractmethod
    def _load(
        self, model: ModelSource, data: PromptSource, tokenizer: TokenizerSource | None, seed: int
    ) -> None:
        """Sets `network`, `examples`, `held_out` and `data_summary`. The data first, since it fails fastest."""

    @abstractmethod
    def _loss(self, examples: Sequence[Example]) -> LossTerm: ...

    def _before_weights_change(self, progress_bar: bool = False) -> None:
        """Fills `_cache` with whatever needs the starting weights."""

    def _is_evaluation_due(self) -> bool:
        """Returns whether to log the held-out measures after this step."""
        return False

    def _minibatches(self) -> list[list[int]]:
        if self._restored:
            self.random.bit_generator.state = self._shuffled_from
        else:
            self._shuffled_from = self.random.bit_generator.state
            self.steps = 0
        self._restored = False
        orders = [self.random.permutation(len(self.examples)) for _ in range(self.n_epochs)]
        return [rows for order in orders for rows in batched(order.tolist(), self.batch_size)]

    def _base_digest(self) -> str | None:
        """Returns the digest of the starting model's files, if they are known and any weight is frozen."""
        origin = self.network.origin
        is_needed = not all(weight.requires_grad for weight in self.network.parameters())
        return origin.digest() if is_needed and origin and origin.is_matched else None

    def _work(self) -> dict[str, Any]:
        """Returns what must stay the same for the place in the data to keep its meaning."""
        return {"trainer": type(self).__name__, "batch_size": self.batch_size, "data set": self._digest}

    def _split(self, examples: Sequence[Example], prompts: Sequence[Prompt]) -> None:
        labelled = list(zip(examples, split_labels(prompts, self.test_share), strict=True))
        self.examples = [example for example, label in labelled if label == "train"]
        self.held_out = [example for example, label in labelled if label == "test"]
        require(self.examples, "No example is left to train on. Lower test_share, or check the split column.")
        self.has_only_chats = all(prompt.messages for prompt in prompts)
        self._digest = digest_of(self.examples)
        self.data_summary += f". {len(self.examples):,} to train on, {len(self.held_out):,} held out."

    @torch.no_grad()
    def _measured(
        self, measure: Callable[[list[Example]], list[Any]], examples: Sequence[Example], bar_title: str = ""
    ) -> list[Any]:
        """Applies `measure` to batches, which the processes share, and returns a value for each example."""
        require(examples, "No example is held out to measure on. Raise test_share.")
        batches = batched(distributed.own_share(examples), self.micro_batch_size or self.batch_size)
        bar = tqdm(batches, bar_title, disable=not bar_title or distributed.rank() > 0)
        return distributed.all_gather([value for batch in bar for value in measure(batch)])

    def _new_seed(self) -> int:
        return int(self.random.integers(2**63))


class LanguageModelTrainer(Trainer[Example]):
    """Trains a language model on given answers.

    :param processor_kwargs: settings of a vision-language model's processor, such as `do_image_splitting`
    """

    network: LanguageModel

    processor_kwargs: dict[str, Any] | None = option(None, frozen=True)

    def _load_model(
        self, model: ModelSource, tokenizer: TokenizerSource | None, prompts: Sequence[Prompt]
    ) -> AnswerFormat:
        """Sets `network`, with the template and stop tokens to export, and returns the format of its answers."""
        has_images = any(image_parts(prompt.messages or ()) for prompt in prompts)
        self.network = lm = LanguageModel(model, tokenizer, self.device, self.weights, has_images)
        self._limit = int(min(self.max_tokens, lm.room_for_prompt(0)))
        lm.tokenizer = processor.with_options(lm.tokenizer, self.processor_kwargs)
        prompt_format = PromptFormat(lm.tokenizer, self.as_chat, None, self.chat_template_kwargs)
        prompt_format = prompt_format.for_prompts(prompts)
        lm.tokenizer = prompt_format.tokenizer_to_save(lm.tokenizer)
        answer_format = AnswerFormat(prompt_format, stop_ids_of(lm.model, lm.tokenizer))
        if self.as_chat or any(prompt.messages for prompt in prompts):
            answer_format = answer_format.with_end_of_turn()
        lm.stop_ids = answer_format.stop_ids
        return answer_format

    def _write_model(self, folder: Path, dtype: torch.dtype) -> None:
        self.network.save_pretrained(folder, dtype)


def digest_of(examples: Sequence[object]) -> str:
    """Hashes transcripts, or lists of them. Checkpoints store the result, so it must not change."""
    digest = hashlib.sha256()
    for example in examples:
        text = json.dumps(example, default=lambda each: [each.ids, each.actions, *map(repr, each.images)])
        digest.update(text.encode())
    return digest.hexdigest()


def split_key(pair: Pair) -> Prompt:
    """Returns the prompt by which a pair is put in a split."""
    return dataclasses.replace(pair.prompt or Prompt(pair.chosen), fields=pair.fields)


def preference_measures(logits: torch.Tensor, **others: torch.Tensor) -> dict[str, Estimate | None]:
    """Estimates accuracy, loss and the means of `others`. `logits` are the log-odds that the chosen answers win."""
    measures = {"accuracy": (logits.sign() + 1) / 2, "loss": -logsigmoid(logits), **others}
    return {name: mean_of(values[:, None].tolist()) for name, values in measures.items()}


def mean_of(rows: Sequence[Sequence[float]]) -> Estimate | None:
    return estimate(ByPrompt.of(rows).resampled_means())
