"""Direct preference optimisation (Rafailov et al., 2023)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.nn.functional import logsigmoid

from textenv.config.options import option
from textenv.core.estimates import Estimate
from textenv.core.prompt_format import PromptFormat
from textenv.core.transcript import Transcript, shared_length
from textenv.data import Demonstration, Pair, Prompt, PromptSource, load_pairs
from textenv.data.messages import text_of
from textenv.errors import require
from textenv.lm.devices import upload
from textenv.lm.loading import ModelSource, TokenizerSource
from textenv.supervised.trainer import LanguageModelTrainer, digest_of, preference_measures, split_key
from textenv.training.demonstrations import cut_to_fit, encode_answers, token_nll
from textenv.training.learner import LossTerm


class EncodedPair(NamedTuple):
    """Each side has a transcript for each assistant message. `key` is a digest of both."""

    chosen: list[Transcript]
    rejected: list[Transcript]
    key: str


class DPO(LanguageModelTrainer[EncodedPair]):
    """Minimises -log sigmoid(beta * margin). The reference is the model that training starts from.

    A pair's margin is how much more the chosen answer's log-prob has risen above the reference's than the rejected
    answer's has.

    :param beta: the higher it is, the closer the model stays to the reference
    :param eval_every: optimiser steps between the held-out measures in the log; by default an epoch's
    """

    beta: float = option(0.1, frozen=True, gt=0, lt=math.inf)
    eval_every: int | None = option(None, ge=1)
    learning_rate: float | Callable[[float], float] = option(1e-6, ge=0, lt=math.inf)

    def evaluate(self) -> dict[str, Estimate | None]:
        """Measures the accuracy, the loss, the margin and each side's log-prob on the held-out pairs."""
        self._add_reference(self.held_out)
        log_probs = torch.tensor(self._measured(lambda pairs: self._log_probs(pairs).tolist(), self.held_out))
        margins = self._margins(log_probs, self.held_out)
        chosen, rejected = log_probs.unbind(1)
        return preference_measures(
            self.beta * margins, margin=margins, chosen_log_prob=chosen, rejected_log_prob=rejected
        )

    def _load(
        self, model: ModelSource, data: PromptSource, tokenizer: TokenizerSource | None, seed: int
    ) -> None:
        loaded = load_pairs(data, self.prompt_column)
        answer_format = self._load_model(
            model, tokenizer, [pair.prompt for pair in loaded.items if pair.prompt]
        )
        prompt_format, limit = answer_format.prompt_format, self._limit
        turns = [self._turns(pair, prompt_format) for pair in loaded.items]
        all_turns = [turn for chosen, rejected in turns for turn in chosen + rejected]
        answers = iter(encode_answers(self.network, answer_format, all_turns))
        examples, keys = [], []
        cut = 0
        for pair, (chosen, rejected) in zip(loaded.items, turns, strict=True):
            whole = [(turn.prompt, next(answers)) for turn in chosen + rejected]
            cut += any(answer.start + len(answer.ids) > limit for _, answer in whole)
            # Both prompts make room for the longer answer, so that the two are compared in one context.
            longest = max(len(answer.ids) for _, answer in whole)
            texts = [cut_to_fit(prompt_format, prompt, answer, limit, longest) for prompt, answer in whole]
            better, worse = texts[: len(chosen)], texts[len(chosen) :]
            if better != worse:
                examples.append(EncodedPair(better, worse, digest_of([better, worse])))
                keys.append(split_key(pair))
        require(examples, f"No pair's answers differ within {limit} tokens. Raise max_tokens.")
        self.data_summary = loaded.summary()
        if cut:
            self.data_summary += f"; cut {cut} to {limit} tokens"
        if same := len(turns) - len(examples):
            self.data_summary += f"; left out {same} whose answers have the same tokens"
        self._split(examples, keys)

    def _turns(
        self, pair: Pair, prompt_format: PromptFormat
    ) -> tuple[list[Demonstration], list[Demonstration]]:
        """Returns the assistant's messages on each side. Two texts with no prompt follow the words they share."""
        if pair.prompt:
            prompt = prompt_format.as_chat(pair.prompt)
            return (
                _assistant_turns(Demonstration(prompt, pair.chosen, pair.chosen_messages)),
                _assistant_turns(Demonstration(prompt, pair.rejected, pair.rejected_messages)),
            )
        require(not self.network.is_encoder_decoder, f"{pair.origin}: an encoder-decoder needs a prompt.")
        shared = pair.chosen[: shared_length(pair.chosen, pair.rejected)].rpartition(" ")[0].rstrip()
        start = prompt_format.tokenizer.bos_token or prompt_format.tokenizer.eos_token or ""
        prompt = Prompt(shared or str(start), origin=pair.origin)
        chosen, rejected = (text.removeprefix(shared) for text in (pair.chosen, pair.rejected))
        return [Demonstration(prompt, chosen)], [Demonstration(prompt, rejected)]

    def _loss(self, examples: Sequence[EncodedPair]) -> LossTerm:
        def loss(rows: list[int]) -> torch.Tensor:
            pairs = [examples[row] for row in rows]
            margins = self._margins(self._log_probs(pairs), pairs)
            return -logsigmoid(self.beta * margins).sum() / len(examples)

        texts = [pair.chosen + pair.rejected for pair in examples]
        return LossTerm(len(examples), loss, self.network.micro_batcher(texts))

    def _log_probs(self, pairs: Sequence[EncodedPair]) -> torch.Tensor:
        """Returns the log-probs of the chosen and the rejected answers: [pairs, 2]. A prompt is read once."""
        sides = [side for pair in pairs for side in (pair.chosen, pair.rejected)]
        losses = token_nll(self.network, [turn for side in sides for turn in side])
        lengths = [sum(len(turn.actions) for turn in side) for side in sides]
        return -torch.stack([part.sum() for part in losses.split(lengths)]).view(-1, 2)

    def _margins(self, log_probs: torch.Tensor, pairs: Sequence[EncodedPair]) -> torch.Tensor:
        reference = upload([self._cache[pair.key] for pair in pairs], log_probs.device)
        chosen, rejected = (log_probs - reference).unbind(1)
        return chosen - rejected

    def _add_reference(self, pairs: Sequence[EncodedPair], bar_title: str = "") -> None:
        """Caches the log-probs under the starting weights, so that no second model is needed."""
        if missing := [pair for pair in pairs if pair.key not in self._cache]:
            found = self._measured(lambda batch: self._log_probs(batch).tolist(), missing, bar_title)
            self._cache.update(zip((pair.key for pair in missing), found, strict=True))

    def _before_weights_change(self, progress_bar: bool = False) -> None:
        self._add_reference(self.held_out)
        self._add_reference(self.examples, "Reference" if progress_bar else "")

    def _is_evaluation_due(self) -> bool:
        return self.steps % (self.eval_every or math.ceil(len(self.examples) / self.batch_size)) == 0


def _assistant_turns(answer: Demonstration) -> list[Demonstration]:
    """Splits an answer that calls tools, so that their results are read but not scored."""
    prompt, messages = answer.prompt, answer.messages
    if not (messages and prompt.messages):
        return [answer]
    return [
        Demonstration(replace(prompt, messages=prompt.messages + messages[:at]), text_of([said]), [said])
        for at, said in enumerate(messages)
        if said["role"] == "assistant"
    ]
