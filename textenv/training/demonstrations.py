"""Texts to imitate, as the ids that an episode with that text would have, and their loss."""

import warnings
from collections.abc import Collection, Sequence

import torch

from textenv.core.prompt_format import PromptFormat, chat_ids
from textenv.core.transcript import Transcript
from textenv.data import Demonstration, Prompt
from textenv.errors import require
from textenv.lm.log_probs import token_log_probs
from textenv.lm.model import LanguageModel
from textenv.training.learner import LossTerm


def encode_demonstrations(
    prompt_format: PromptFormat, stop_ids: Collection[int], examples: Sequence[Demonstration], limit: int
) -> list[Transcript]:
    """Each answer ends with a stop token, unless it had to be cut to fit `limit` tokens with its prompt."""
    examples = [Demonstration(prompt_format.as_chat(example.prompt), example.answer) for example in examples]
    prompts = prompt_format.encode([example.prompt for example in examples])
    tokenizer = prompt_format.tokenizer
    answers = tokenizer([example.answer for example in examples], add_special_tokens=False, verbose=False)
    chats = any(example.prompt.messages for example in examples)
    turn_end = end_of_turn(prompt_format, stop_ids) if chats else None
    encoded = []
    cut = 0
    for example, prompt, ids in zip(examples, prompts, answers["input_ids"], strict=True):
        stop = turn_end if example.prompt.messages and turn_end is not None else tokenizer.eos_token_id
        require(stop is not None, "The tokenizer has no end-of-text token, so an answer cannot be ended.")
        answer = (*ids, stop)
        if len(prompt) + len(answer) > limit:
            cut += 1
            prompt = prompt_format.shorten(example.prompt, prompt, max(limit // 2, limit - len(answer)))
        encoded.append(Transcript.of(prompt, answer[: limit - len(prompt)]))
    if cut:
        warnings.warn(f"Cut {cut} of {len(examples)} demonstrations to {limit} tokens.", stacklevel=2)
    return encoded


def encode_texts(
    lm: LanguageModel,
    prompt_format: PromptFormat,
    stop_ids: Collection[int],
    texts: Sequence[str | Demonstration],
    limit: int,
) -> list[Transcript]:
    """For a loss on every token but the first. A long text becomes several pieces."""
    require(not lm.is_encoder_decoder, "An encoder-decoder does not predict its prompts. Use the kind 'sft'.")
    end = () if prompt_format.tokenizer.eos_token_id is None else (prompt_format.tokenizer.eos_token_id,)
    plain = [Prompt(text) for text in texts if isinstance(text, str)]
    answered = [text for text in texts if isinstance(text, Demonstration)]
    rows = [ids + end for ids in prompt_format.encode(plain)]
    if answered:
        rows += [each.ids for each in encode_demonstrations(prompt_format, stop_ids, answered, 2**31)]
    return [
        Transcript.of(ids[start : start + 1], ids[start + 1 : start + limit])
        for ids in rows
        for start in range(0, len(ids) - 1, limit - 1)
    ]


def token_nll(lm: LanguageModel, examples: Sequence[Transcript]) -> torch.Tensor:
    """The negative log-likelihood of each completion token, example after example: [tokens]."""
    return -token_log_probs(lm, lm.hidden(examples), examples)[0]


def cross_entropy(lm: LanguageModel, examples: Sequence[Transcript]) -> LossTerm:
    """The mean over the completion tokens of all `examples`."""
    tokens = sum(len(example.completion) for example in examples)
    return LossTerm(len(examples), lambda rows: token_nll(lm, [examples[row] for row in rows]).sum() / tokens)


def end_of_turn(prompt_format: PromptFormat, stop_ids: Collection[int]) -> int | None:
    """The stop token that the chat template puts after an answer, if it puts one."""
    question = [{"role": "user", "content": "?"}]
    [asked] = prompt_format.encode([Prompt(messages=question)])
    whole = chat_ids(prompt_format.tokenizer, [*question, {"role": "assistant", "content": "!"}])
    return next((token for token in whole[len(asked) :] if token in stop_ids), None)
