"""Texts to imitate, as the ids that an episode with that text would have, and their loss."""

import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import torch

from textenv.core.answers import Answer, AnswerFormat
from textenv.core.prompt_format import PromptFormat
from textenv.core.transcript import Transcript
from textenv.data import Demonstration, Prompt
from textenv.errors import require
from textenv.lm.log_probs import token_log_probs
from textenv.lm.model import LanguageModel

AS_RENDERED = "They are learned as rendered. To change that, set chat_template_kwargs or another template."


def encode_answers(
    lm: LanguageModel, answer_format: AnswerFormat, examples: Sequence[Demonstration]
) -> list[Answer]:
    """Encodes each example whole, and warns of what the chat template does to it."""
    prompt_format = replace(answer_format.prompt_format, is_encoder_decoder=lm.is_encoder_decoder)
    prompt_format.warn_of_unused([example.prompt for example in examples])
    answers = replace(answer_format, prompt_format=prompt_format).encode(examples)
    _warn_of_template(examples, answers)
    for example, answer in zip(examples, answers, strict=True):
        lm.check_readable(answer.asked + answer.ids, f"The example at {example.prompt.origin}")
        lm.check_images([Transcript.of(answer.asked, answer.ids)])
    return answers


def cut_to_fit(
    prompt_format: PromptFormat, prompt: Prompt, answer: Answer, limit: int, room: int = 0
) -> Transcript:
    """Cuts an example to `limit` tokens: first its prompt, down to half of them, and then its answer's end.

    :param room: shorten the prompt as if the answer had at least this many tokens
    """
    room = max(room, len(answer.ids))
    ids = answer.asked[: answer.start]
    if len(ids) + room > limit:
        left_out = min(len(answer.asked) - answer.start, limit // 4)
        ids = prompt_format.shorten(prompt, answer.asked, max(limit // 2, limit - room))
        ids = ids[: max(1, len(ids) - left_out)]
    return Transcript.of(ids, answer.ids[: limit - len(ids)])


def encode_demonstrations(
    lm: LanguageModel, answer_format: AnswerFormat, examples: Sequence[Demonstration], limit: int
) -> tuple[list[Transcript], list[Prompt]]:
    """Returns the examples to train on, and for each the first prompt of its conversation.

    An answer joins the example before it if the model would read just that example and then more. Each ends with a
    stop token, unless it had to be cut to fit `limit` tokens with its prompt.
    """
    prompt_format = answer_format.prompt_format
    examples = [replace(example, prompt=prompt_format.as_chat(example.prompt)) for example in examples]
    encoded: list[Transcript] = []
    firsts: list[Prompt] = []
    earlier = None
    cut = 0
    for example, answer in zip(examples, encode_answers(lm, answer_format, examples), strict=True):
        goes_on = earlier is not None and _goes_on(earlier, example.prompt)
        first = firsts[-1] if goes_on else example.prompt
        earlier = example.prompt
        fits = answer.start + len(answer.ids) <= limit
        cut += not fits
        transcript = cut_to_fit(prompt_format, example.prompt, answer, limit)
        history = encoded[-1] if goes_on and fits and not lm.is_encoder_decoder else None
        if history is not None and transcript.prompt[: len(history.ids)] == history.ids:
            encoded[-1] = Transcript(transcript.ids, history.actions + transcript.actions)
        else:
            encoded.append(transcript)
            firsts.append(first)
    if cut:
        warnings.warn(f"Cut {cut} of {len(examples)} demonstrations to {limit} tokens.", stacklevel=2)
    return encoded, firsts


def _goes_on(earlier: Prompt, later: Prompt) -> bool:
    before, after = earlier.messages or [], later.messages or []
    return earlier.origin == later.origin and 0 < len(before) < len(after) and after[: len(before)] == before


def _warn_of_template(examples: Sequence[Demonstration], answers: Sequence[Answer]) -> None:
    def warn(is_faulty: Callable[[Answer], bool], fault: str, advice: str = AS_RENDERED) -> None:
        found = [example for example, answer in zip(examples, answers, strict=True) if is_faulty(answer)]
        if found:
            share = f"{len(found)} of {len(examples)} answers"
            warnings.warn(f"{share} {fault}, first at {found[0].prompt.origin}. {advice}", stacklevel=4)

    as_text = "Those are learned as plain text. Give each message its own fields."
    lacks_start = "are rendered without the end of the generation prompt, such as its <think>"
    warn(lambda answer: answer.spells_turn, "spell tokens that end or begin a turn", as_text)
    warn(lambda answer: not answer.is_whole, "lose their reasoning, tool calls or other text")
    warn(lambda answer: answer.start < len(answer.asked), lacks_start)


def encode_texts(
    lm: LanguageModel,
    prompt_format: PromptFormat,
    stop_ids: Collection[int],
    texts: Sequence[str | Demonstration],
    limit: int,
) -> list[Transcript]:
    """Encodes texts for a loss on every token but the first. A long text becomes several pieces."""
    require(not lm.is_encoder_decoder, "An encoder-decoder does not predict its prompts. Use the kind 'sft'.")
    end = () if prompt_format.tokenizer.eos_token_id is None else (prompt_format.tokenizer.eos_token_id,)
    plain = [Prompt(text) for text in texts if isinstance(text, str)]
    answered = [text for text in texts if isinstance(text, Demonstration)]
    rows = [ids if ids[-1:] == end else ids + end for ids in prompt_format.encode(plain)]
    for number, ids in enumerate(rows, 1):
        lm.check_readable(ids, f"Text {number}")
    if answered:
        encoded, _ = encode_demonstrations(lm, AnswerFormat(prompt_format, stop_ids), answered, 2**31)
        rows += [each.ids for each in encoded]
    return [
        Transcript.of(ids[start : start + 1], ids[start + 1 : start + limit])
        for ids in rows
        for start in range(0, len(ids) - 1, limit - 1)
    ]


def token_nll(lm: LanguageModel, examples: Sequence[Transcript]) -> torch.Tensor:
    """Returns the negative log-likelihood of each completion token, example after example: [tokens]."""
    return -token_log_probs(lm, lm.hidden(examples), examples)[0]
