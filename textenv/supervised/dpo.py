"""Direct preference optimisation (Rafailov et al., 2023)."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.nn.functional import logsigmoid

from textenv.config.options import option
from textenv.core.answers import Answer, AnswerFormat
from textenv.core.estimates import Estimate
from textenv.core.prompt_format import PromptFormat, as_conversation
from textenv.core.transcript import Transcript, shared_length
from textenv.data import Demonstration, Pair, Prompt, PromptSource, load_pairs
from textenv.data.messages import text_of
from textenv.errors import require
from textenv.lm.devices import upload
from textenv.lm.loading import ModelSource, TokenizerSource
from textenv.lm.model import LanguageModel
from textenv.supervised.trainer import Trainer, preference_measures, split_key
from textenv.training.demonstrations import answer_format_for, cut_to_fit, encode_answers, token_nll
from textenv.training.learner import LossTerm


class EncodedPair(NamedTuple):
    """Each side has a transcript for each assistant message. `key` is a digest of both."""

    chosen: list[Transcript]
    rejected: list[Transcript]
    key: str


class DPO(Trainer[EncodedPair]):
    """Minimises -log sigmoid(beta * margin). The reference is the model that training starts from.

    A pair's margin is how much more the chosen answer's log-prob has risen above the reference's than the rejected
    answer's has.

    :param model: a hub name, a folder or a loaded model, which is then trained in place
    :param data: preference pairs: a file, a list of rows or a `datasets.Dataset`
    :param prompt_column: the column that holds the prompt, where that is not plain
    :param beta: the higher it is, the closer the model stays to the reference
    :param eval_every: optimiser steps between the held-out measures in the log; by default an epoch's
    """

    network: LanguageModel

    beta: float = option(0.1, frozen=True, gt=0, lt=math.inf)
    eval_every: int | None = option(None, ge=1)
    learning_rate: float | Callable[[float], float] = option(1e-6, ge=0, lt=math.inf)

    def __init__(
        self,
        model: ModelSource,
        data: PromptSource,
        *,
        prompt_column: str | None = None,
        **options: Any,
    ) -> None:
        self._model = model
        self._data = (data, prompt_column)
        super().__init__(**options)

    def evaluate(self) -> dict[str, Estimate | None]:
        """Measures the accuracy, the loss, the margin and each side's log-prob on the held-out pairs."""
        log_probs = torch.tensor(self._measured(self._log_prob_rows))
        self._add_reference(self.held_out)
        chosen, rejected = log_probs.unbind(1)
        margins = _margins(log_probs, torch.tensor(self._reference_of(self.held_out)))
        return preference_measures(
            self.beta * margins, margin=margins, chosen_log_prob=chosen, rejected_log_prob=rejected
        )

    def _load(self, tokenizer: TokenizerSource | None, seed: int) -> None:
        loaded = load_pairs(*self._data)
        pairs = loaded.items
        if self.as_chat:
            pairs = [replace(pair, prompt=pair.prompt and as_conversation(pair.prompt)) for pair in pairs]
        self.network = lm = LanguageModel(self._model, tokenizer, self.device, self.weights)
        prompts = [pair.prompt for pair in pairs if pair.prompt]
        answer_format = answer_format_for(lm, prompts, self.as_chat, self.chat_template_kwargs)
        limit = int(min(self.max_tokens, lm.room_for_prompt(0)))
        examples, keys = [], []
        cut = 0
        for pair, sides in zip(loaded.items, self._answers(pairs, answer_format), strict=True):
            answers = [answer for side in sides for _, answer in side]
            cut += any(answer.start + len(answer.ids) > limit for answer in answers)
            # Both prompts make room for the longer answer, so that the two are compared in one context.
            longest = max(len(answer.ids) for answer in answers)
            chosen, rejected = (
                [cut_to_fit(answer_format.prompt_format, *turn, limit, longest) for turn in side]
                for side in sides
            )
            if chosen != rejected:
                examples.append(EncodedPair(chosen, rejected, _key(chosen, rejected)))
                keys.append(split_key(pair))
        require(examples, f"No pair's answers differ within {limit} tokens. Raise max_tokens.")
        self.data_summary = loaded.summary()
        if cut:
            self.data_summary += f"; cut {cut} to {limit} tokens"
        if same := len(pairs) - len(examples):
            self.data_summary += f"; left out {same} whose answers have the same tokens"
        self._split(examples, keys)

    def _answers(
        self, pairs: Sequence[Pair], answer_format: AnswerFormat
    ) -> list[list[list[tuple[Prompt, Answer]]]]:
        """Encodes, for each side of each pair, the assistant's messages with the prompts that they follow."""
        turns = [_turns(pair) for pair in pairs]
        flat = [turn for sides in turns for side in sides for turn in side]
        answers = iter(encode_answers(self.network, answer_format, flat) if flat else ())
        return [
            [[(turn.prompt, next(answers)) for turn in side] for side in sides]
            or self._without_prompt(pair, answer_format.prompt_format)
            for pair, sides in zip(pairs, turns, strict=True)
        ]

    def _without_prompt(self, pair: Pair, prompt_format: PromptFormat) -> list[list[tuple[Prompt, Answer]]]:
        """Takes the start that two plain texts share for their prompt."""
        lm, end = self.network, prompt_format.tokenizer.eos_token_id
        require(
            end is not None and not lm.is_encoder_decoder,
            f"{pair.origin}: this model needs a prompt in each pair.",
        )
        texts = [Prompt(text, origin=pair.origin) for text in (pair.chosen, pair.rejected)]
        rows = prompt_format.encode(texts)
        if not shared_length(*rows):  # The first token is predicted as the start of a document.
            start = prompt_format.tokenizer.bos_token_id
            rows = [(end if start is None else start, *ids) for ids in rows]
        rows = [ids[:-1] if ids[-1] == end else ids for ids in rows]
        lm.check_readable(rows[0] + rows[1], f"The pair at {pair.origin}")
        shared = shared_length(*rows)
        return [[(texts[0], Answer(ids[:shared], shared, (*ids[shared:], end)))] for ids in rows]

    def _log_probs(self, pairs: Sequence[EncodedPair]) -> torch.Tensor:
        """Returns the log-probs of the chosen and the rejected answers: [pairs, 2]. A prompt is read once."""
        sides = [side for pair in pairs for side in (pair.chosen, pair.rejected)]
        losses = token_nll(self.network, [turn for side in sides for turn in side])
        lengths = [sum(len(turn.actions) for turn in side) for side in sides]
        return -torch.stack([part.sum() for part in losses.split(lengths)]).view(-1, 2)

    def _log_prob_rows(self, pairs: Sequence[EncodedPair]) -> list[list[float]]:
        return self._log_probs(pairs).tolist()

    def _loss(self, examples: Sequence[EncodedPair]) -> LossTerm:
        def loss(rows: list[int]) -> torch.Tensor:
            pairs = [examples[row] for row in rows]
            reference = upload(torch.tensor(self._reference_of(pairs)), self.network.device)
            margins = _margins(self._log_probs(pairs), reference)
            return -logsigmoid(self.beta * margins).sum() / len(examples)

        texts = [pair.chosen + pair.rejected for pair in examples]
        return LossTerm(len(examples), loss, self.network.micro_batcher(texts))

    def _reference_of(self, pairs: Sequence[EncodedPair]) -> list[list[float]]:
        return [self._cache[pair.key] for pair in pairs]

    def _add_reference(self, pairs: Sequence[EncodedPair], progress_bar: bool = False) -> None:
        """Caches the log-probs under the starting weights, so that no second model is needed."""
        if missing := [pair for pair in pairs if pair.key not in self._cache]:
            found = self._map(self._log_prob_rows, missing, "Reference" if progress_bar else None)
            self._cache.update(zip((pair.key for pair in missing), found, strict=True))

    def _before_weights_change(self, progress_bar: bool = False) -> None:
        self._add_reference(self.held_out)
        self._add_reference(self.examples, progress_bar)

    def _is_evaluation_due(self) -> bool:
        return self.steps % (self.eval_every or math.ceil(len(self.examples) / self.batch_size)) == 0


def _margins(log_probs: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    chosen, rejected = (log_probs - reference).unbind(1)
    return chosen - rejected


def _key(*sides: list[Transcript]) -> str:
    return hashlib.sha256(repr(sides).encode()).hexdigest()[:24]


def _turns(pair: Pair) -> list[list[Demonstration]]:
    """Splits each side into the assistant's messages, so that a tool's result is read but not scored."""
    if (prompt := pair.prompt) is None:
        return []
    sides = []
    for answer, messages in ((pair.chosen, pair.chosen_messages), (pair.rejected, pair.rejected_messages)):
        if not (messages and prompt.messages):
            sides.append([Demonstration(prompt, answer, messages)])
            continue
        sides.append(
            [
                Demonstration(
                    replace(prompt, messages=prompt.messages + messages[:at]), text_of([said]), [said]
                )
                for at, said in enumerate(messages)
                if said["role"] == "assistant"
            ]
        )
    return sides
