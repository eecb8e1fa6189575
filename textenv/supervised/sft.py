"""Supervised fine-tuning (behaviour cloning): the start that reinforcement learning improves on."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from textenv.core.estimates import ByPrompt, Estimate, estimate
from textenv.core.transcript import Transcript
from textenv.data import PromptSource, load_demonstrations
from textenv.lm.loading import ModelSource, TokenizerSource
from textenv.lm.log_probs import episode_log_probs
from textenv.lm.model import LanguageModel
from textenv.supervised.trainer import Trainer
from textenv.training.demonstrations import answer_format_for, cross_entropy, encode_demonstrations
from textenv.training.learner import LossTerm


class SFT(Trainer[Transcript]):
    """Minimises the cross-entropy of the answers and their stop tokens. Prompts are read, but not learned.

    :param model: a hub name, a folder or a loaded model, which is then trained in place
    :param data: demonstrations: a file, a list of rows or a `datasets.Dataset`
    :param prompt_column: the column that holds the prompt, where that is not plain
    :param answer_column: and the one that holds the answer
    """

    network: LanguageModel

    def __init__(
        self,
        model: ModelSource,
        data: PromptSource,
        *,
        prompt_column: str | None = None,
        answer_column: str | None = None,
        **options: Any,
    ) -> None:
        self._model = model
        self._data = (data, prompt_column, answer_column)
        super().__init__(**options)

    def evaluate(self) -> dict[str, Estimate | None]:
        """Measures the loss on the held-out examples, in nats per token."""
        log_probs = self._measured(lambda examples: episode_log_probs(self.network, examples))
        losses = ByPrompt.of([np.negative(row).tolist() for row in log_probs])
        return {"loss": estimate(losses.resampled_means())}

    def _load(self, tokenizer: TokenizerSource | None, seed: int) -> None:
        loaded = load_demonstrations(*self._data)
        examples = loaded.items
        self.data_summary = loaded.summary()
        self.network = lm = LanguageModel(self._model, tokenizer, self.device, self.weights)
        prompts = [example.prompt for example in examples]
        answer_format = answer_format_for(lm, prompts, self.as_chat, self.chat_template_kwargs)
        limit = int(min(self.max_tokens, lm.room_for_prompt(0)))
        self._split(*encode_demonstrations(lm, answer_format, examples, limit))

    def _loss(self, examples: Sequence[Transcript]) -> LossTerm:
        return cross_entropy(self.network, examples)
