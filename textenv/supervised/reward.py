"""Trains a reward model on preference pairs."""

import copy
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from textenv.config.options import option
from textenv.core.estimates import Estimate
from textenv.core.prompt_format import as_conversation, template_options
from textenv.core.transcript import Ids, Transcript, shared_length
from textenv.data import Pair, PromptSource, load_pairs
from textenv.data.images import image_parts
from textenv.errors import require
from textenv.lm.export.model import round_to
from textenv.lm.load.dtypes import kept_in_fp32
from textenv.lm.loading import ModelSource, TokenizerSource, load_config
from textenv.lm.log_probs import token_log_probs
from textenv.lm.modules import light_copy
from textenv.lm.reward_models import ClassifierReward, DecoderReward, is_decoder_only
from textenv.scorers.classifier import encode_text, shortened, token_limit
from textenv.scorers.text import Text
from textenv.supervised.trainer import Trainer, preference_measures, split_key
from textenv.training.learner import LossTerm


class EncodedPair(NamedTuple):
    chosen: Transcript
    rejected: Transcript


class RewardTrainer(Trainer[EncodedPair]):
    """Minimises -log sigmoid(score of the chosen answer - score of the rejected one).

    :param model: a language model, an encoder such as BERT, or a reward model to go on with
    :param lm_coef: weight of the language-model loss on the chosen answers
    """

    network: DecoderReward | ClassifierReward
    exports_adapter = False

    lm_coef: float = option(0.0, frozen=True, ge=0, lt=math.inf)

    def evaluate(self) -> dict[str, Estimate | None]:
        """Measures the loss, and the share of pairs whose chosen answer scores higher. A tie counts as half."""
        margins = self._measured(lambda pairs: self._read(pairs)[0].tolist(), self.held_out)
        return preference_measures(torch.tensor(margins))

    def _write_model(self, folder: Path, dtype: torch.dtype) -> None:
        """Writes what `AutoModelForSequenceClassification` and `Classifier` load."""
        with self.network.writing_to(folder, dtype) as network:
            classifier = light_copy(network.as_classifier(dtype))
            round_to(classifier, dtype, kept_in_fp32(classifier))
            tokenizer = copy.deepcopy(self.network.tokenizer)
            # So that `Classifier` gives it text as training did.
            classifier.config.reads_prompt = self._reads_prompt
            tokenizer.model_max_length = self._limit
            if self.chat_template_kwargs:
                classifier.config.chat_template_kwargs = self.chat_template_kwargs
            pad_id = getattr(classifier.config.get_text_config(), "pad_token_id", None)
            if tokenizer.pad_token is None and pad_id is not None and pad_id >= 0:
                tokenizer.pad_token_id = pad_id
            classifier.save_pretrained(folder)
            tokenizer.save_pretrained(folder)

    def _load(
        self, model: ModelSource, data: PromptSource, tokenizer: TokenizerSource | None, seed: int
    ) -> None:
        loaded = load_pairs(data, self.prompt_column)
        if is_decoder_only(load_config(model)):
            self.network = DecoderReward(model, tokenizer, self.device, self.weights)
        else:
            self.network = ClassifierReward(model, tokenizer, self.device, seed, self.weights)
        require(
            self.network.can_write or not self.lm_coef,
            "lm_coef needs a decoder-only language model to start from. Set it to 0 for this model.",
        )
        self._limit = int(min(self.max_tokens, token_limit(self.network.model, self.network.tokenizer)))
        self._reads_prompt = any(pair.prompt for pair in loaded.items)
        self._cut = 0
        encoded = [self._encode(pair) for pair in loaded.items]
        self.data_summary = loaded.summary()
        if self._cut:
            self.data_summary += f"; cut {self._cut} to {self._limit} tokens"
        self._split(encoded, [split_key(pair) for pair in loaded.items])

    def _encode(self, pair: Pair) -> EncodedPair:
        prompt = pair.prompt and (as_conversation(pair.prompt) if self.as_chat else pair.prompt)
        chats = (prompt and prompt.messages, pair.chosen_messages, pair.rejected_messages)
        has_images = any(image_parts(chat) for chat in chats if chat)
        require(not has_images, f"{pair.origin}: a reward model cannot read images. DPO can.")
        options = template_options(pair.fields, self.chat_template_kwargs, pair.origin)

        def ids(answer: str, messages: Text | None = None) -> Ids:
            is_chat = prompt and prompt.messages
            turn = (messages or [{"role": "assistant", "content": answer}]) if is_chat else answer
            found = encode_text(self.network.tokenizer, prompt.content if prompt else "", turn, **options)
            self.network.check_readable(found, f"The pair at {pair.origin}")
            return found

        texts = [ids(pair.chosen, pair.chosen_messages), ids(pair.rejected, pair.rejected_messages)]
        unanswered = ids("")
        self._cut += max(map(len, texts)) > self._limit
        split = []
        for text in texts:
            kept = shortened(text, self._limit)
            start = max(1, shared_length(text, unanswered) - (len(text) - len(kept)))
            split.append(Transcript.of(kept[:start], kept[start:]))
        return EncodedPair(*split)

    def _read(self, pairs: Sequence[EncodedPair]) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Returns each pair's margin, and the states that predict its chosen answer."""
        scores, states = self.network.read([text for pair in pairs for text in pair])
        return scores[::2] - scores[1::2], states[::2]

    def _loss(self, examples: Sequence[EncodedPair]) -> LossTerm:
        tokens = sum(len(pair.chosen.completion) for pair in examples)

        def loss(rows: list[int]) -> torch.Tensor:
            margins, states = self._read([examples[row] for row in rows])
            total = -torch.nn.functional.logsigmoid(margins).sum() / len(examples)
            chosen = [examples[row].chosen for row in rows]
            if self.lm_coef and isinstance(self.network, DecoderReward) and any(map(len, states)):
                log_probs, _ = token_log_probs(self.network, torch.cat(states), chosen)
                total = total - self.lm_coef * log_probs.sum() / tokens
            return total

        split = self.network.micro_batcher(examples) if isinstance(self.network, DecoderReward) else None
        return LossTerm(len(examples), loss, split)
