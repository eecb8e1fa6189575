"""Supervised fine-tuning (behaviour cloning): the start that reinforcement learning improves on."""

from collections.abc import Sequence

import torch

from textenv.config.options import option
from textenv.core.estimates import Estimate
from textenv.core.transcript import Transcript
from textenv.data import PromptSource, load_demonstrations
from textenv.lm.loading import ModelSource, TokenizerSource
from textenv.lm.log_probs import episode_log_probs
from textenv.supervised.trainer import LanguageModelTrainer, mean_of
from textenv.training.demonstrations import encode_demonstrations, token_nll
from textenv.training.learner import LossTerm


class SFT(LanguageModelTrainer[Transcript]):
    """Minimises the cross-entropy of the answers and their stop tokens. Prompts are read, but not learned.

    :param answer_column: the column that holds the answer, where that is not plain
    """

    answer_column: str | None = option(None, frozen=True)

    def evaluate(self) -> dict[str, Estimate | None]:
        """Measures the loss on the held-out examples, in nats per token."""
        log_probs = self._measured(lambda examples: episode_log_probs(self.network, examples), self.held_out)
        return {"loss": mean_of([(-row).tolist() for row in log_probs])}

    def _load(
        self, model: ModelSource, data: PromptSource, tokenizer: TokenizerSource | None, seed: int
    ) -> None:
        loaded = load_demonstrations(data, self.prompt_column, self.answer_column)
        self.data_summary = loaded.summary()
        answer_format = self._load_model(model, tokenizer, [example.prompt for example in loaded.items])
        self._split(*encode_demonstrations(self.network, answer_format, loaded.items, self._limit))

    def _loss(self, examples: Sequence[Transcript]) -> LossTerm:
        tokens = sum(len(example.completion) for example in examples)

        def loss(rows: list[int]) -> torch.Tensor:
            return token_nll(self.network, [examples[row] for row in rows]).sum() / tokens

        return LossTerm(len(examples), loss, self.network.micro_batcher([[each] for each in examples]))
