"""Gets the probability of the answer A to a judge's question, from a model's logits or from what it writes."""

import copy
import math
import re
import warnings
from collections.abc import Sequence

import torch

from textenv.core.batching import map_by_length
from textenv.core.chat_template import ChatTemplate
from textenv.core.prompt_format import PromptFormat
from textenv.core.transcript import Ids, Transcript
from textenv.data import Prompt
from textenv.errors import ScorerError, TrainingWarning, require
from textenv.lm.model import LanguageModel
from textenv.scorers.text import MODEL_LOCK
from textenv.scorers.writers import Cached, CutOff, Declined, LocalModel, OutOfTokens, TextGenerator, write

LETTERS = ("A", "B")
# How a question ends, for a model that continues it and for one that replies to it.
CUE = "Answer:"
SET_FORM = 'End your reply with the line "Answer: A" or "Answer: B".'
# Not 12: old caches hold answers of that budget, with no note of which were cut off.
CONTINUATION_TOKENS = (16,)
# The smaller comes first, because servers refuse a budget beyond the model's context.
REPLY_TOKENS = (1024, 8192)

# Why an answer is no verdict.
_CUT_OFF = "was cut off. Raise the judge's max_answer_tokens."
_DECLINED = "was declined or filtered by its server."
_EMPTY = "is empty. Use another model."
_NO_LETTER = "is neither A nor B. Give it examples, use another model, or set unclear='draw'."

# What opens a block of thought, and what closes it.
THOUGHT_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|channel>": "<channel|>",
    "<|channel|>analysis": "<|channel|>final<|message|>",
}
# Not the article of "A good one".
_LETTER = re.compile(r"\bB\b|\bA\b(?! (?!is\b|was\b|has\b|or\b|and\b|seems\b|sounds\b)[a-z])")
_STATED = re.compile(r"\b(?i:answer|verdict)\W*:\W*(?:\w+ )?([AB])\b(?! \w|/)")
_CONTROL_TOKEN = re.compile(r"<[|\uff5c][^\s<>]+>|</?(?:s|start_of_turn|end_of_turn)>|\[/?INST\]")


class LogitReader:
    """P(A) among the two letters, from a local model's next-token logits.

    A reasoning model's reply is begun for it, with no thoughts and up to where the letter is due.
    """

    def __init__(self, lm: LanguageModel, batch_size: int) -> None:
        self.lm = lm
        self.batch_size = batch_size
        tokenizer = lm.tokenizer
        is_chat = bool(tokenizer.chat_template) and not lm.is_encoder_decoder
        self._format = PromptFormat(tokenizer, is_chat, is_encoder_decoder=lm.is_encoder_decoder)
        self._reply = ""
        if is_chat and (skipped := self._skipped_thoughts()) is not None:
            self._reply = skipped + CUE
        self.ending = SET_FORM if self._reply else CUE
        space = "" if (is_chat and not self._reply) or lm.is_encoder_decoder else " "
        spellings = [tokenizer.encode(space + letter, add_special_tokens=False) for letter in LETTERS]
        # Some tokenizers write the space as a token of its own.
        self._lead: Ids = tuple(spellings[0][:-1])
        self._letters = [ids[-1] for ids in spellings if ids and tuple(ids[:-1]) == self._lead]
        require(
            len(set(self._letters)) == 2 and tokenizer.unk_token_id not in self._letters,
            "The judge's tokenizer cannot write the answers A and B.",
        )
        self._room = min(tokenizer.model_max_length, lm.room_for_prompt(len(self._lead) + 1))
        self.special_tokens = _special_tokens(lm)

    def fits(self, question: str) -> bool:
        return len(self._encode(question)) <= self._room

    def read(self, questions: Sequence[str]) -> list[float]:
        with MODEL_LOCK:
            return map_by_length(self._shares, list(map(self._encode, questions)), self.batch_size)

    @torch.no_grad()
    def _logits(self, questions: list[Ids], lead: Ids = ()) -> torch.Tensor:
        return self.lm.logits(self.lm.next_hidden([Transcript.of(ids, lead) for ids in questions]))

    def _shares(self, questions: list[Ids]) -> list[float]:
        shares = self._logits(questions, self._lead)[:, self._letters].cpu().double().softmax(1)[:, 0]
        if not shares.isfinite().all():
            raise ScorerError("The judge's logits are not finite.")
        return shares.tolist()

    def _encode(self, question: str) -> Ids:
        prompt = self._format.as_chat(Prompt(question))
        if not self._format.is_chat:
            return self._format.encode([prompt])[0]
        return self._format.template.encode(self._format.render(prompt) + self._reply)

    def _skipped_thoughts(self) -> str | None:
        if (skipped := skipped_thoughts(self._format.template)) is not None:
            return skipped
        # Some models open the block themselves, with no sign of it in their template.
        probe = self._encode(f"Which is better, A or B?\n{CUE}")
        first = self.lm.tokenizer.decode([int(self._logits([probe]).argmax())])
        return f"{first}\n\n{THOUGHT_TAGS[first]}\n\n" if first in THOUGHT_TAGS else None


class LetterReader:
    """P(A) from a written answer: 1 for an A, 0 for a B, and a half for one that gives no verdict."""

    def __init__(self, writer: TextGenerator, unclear: str, max_tokens: int | None) -> None:
        self.writer = writer
        self.unclear = unclear
        self._n_answers = 0
        self._n_faults = 0
        if isinstance(writer, Cached):  # It stores only verdicts, so that a fault is asked about again.
            self.writer = cache = copy.copy(writer)
            cache.keep = self._is_verdict
            writer = writer.writer
        self._is_chat = bool(getattr(writer, "chat", False))
        self.ending = SET_FORM if self._is_chat else CUE
        self.special_tokens = _special_tokens(writer.lm) if isinstance(writer, LocalModel) else []
        # The question needs the other half of a local model's context.
        room = writer.lm.room_for_prompt(1) / 2 if isinstance(writer, LocalModel) else math.inf
        budgets = {int(min(each, room)) for each in (REPLY_TOKENS if self._is_chat else CONTINUATION_TOKENS)}
        self._budgets = [max_tokens] if max_tokens else sorted(budgets)

    def fits(self, question: str) -> bool:
        return True

    def read(self, questions: Sequence[str]) -> list[float]:
        answers = self._ask(questions)
        verdicts = [self._verdict(answer) for answer in answers]
        unclear = [pair for pair in zip(verdicts, answers, strict=True) if pair[0] not in LETTERS]
        # Any judge declines some texts, and is sometimes unclear. One that mostly fails is set up wrongly.
        expected = {"raise": (), "auto": (_DECLINED,), "draw": (_DECLINED, _NO_LETTER)}[self.unclear]
        faults = [pair for pair in unclear if pair[0] not in expected]
        self._n_answers += len(answers)
        self._n_faults += len(faults)
        if faults and (self.unclear == "raise" or 2 * self._n_faults >= self._n_answers):
            problem, answer = faults[0]
            raise ScorerError(f"The judge gave no verdict: its answer, ending {answer[-80:]!r}, {problem}")
        if unclear and (faults or self.unclear == "auto"):
            message = f"A verdict counts as a draw, since the judge's answer {unclear[0][0]}"
            warnings.warn(message, TrainingWarning, stacklevel=2)
        return [float(verdict == "A") if verdict in LETTERS else 0.5 for verdict in verdicts]

    def _ask(self, questions: Sequence[str]) -> list[str]:
        """Returns the answers. If one is cut off, it asks again with the next budget, which then stays."""
        while True:
            try:
                answers = write(self.writer, questions, self._budgets[0])
            except OutOfTokens:
                answers = [CutOff()] * len(questions)
            if len(self._budgets) == 1 or _CUT_OFF not in map(self._verdict, answers):
                return answers
            del self._budgets[0]

    def _is_verdict(self, answer: str) -> bool:
        return self._verdict(answer) in LETTERS

    def _verdict(self, answer: str) -> str:
        """Returns the letter that an answer chose, or else why it chose none."""
        lines = [line for line in after_thoughts(answer).splitlines() if line.strip()]
        # A model that continues the question may answer in one line, and then run on until it is stopped.
        runs_on = not self._is_chat and "\n" in answer.lstrip() and bool(lines and _bare_letter(lines[0]))
        is_unfinished = isinstance(answer, CutOff) or (answer.strip() and not lines)
        if is_unfinished and not runs_on:
            return _CUT_OFF
        if not lines:
            return _DECLINED if isinstance(answer, Declined) else _EMPTY
        named = _bare_letter(lines[0]) if runs_on else self._named(lines)
        return named.pop() if len(named) == 1 else _NO_LETTER

    def _named(self, lines: list[str]) -> set[str]:
        """Returns the letters of the last line in the set form, or of a line that is only a letter, or all."""
        stated = next(filter(None, map(_STATED.findall, reversed(lines))), ())
        bare = _bare_letter(lines[0]) | _bare_letter(lines[-1])
        return set(stated) or bare or set(_LETTER.findall("\n".join(lines) if self._is_chat else lines[0]))


def after_thoughts(text: str) -> str:
    """Returns what follows the reasoning: nothing if that never ends. A template may have opened it."""
    for closing in THOUGHT_TAGS.values():
        text = text.rpartition(closing)[2]
    return "" if any(opening in text for opening in THOUGHT_TAGS) else text


def skipped_thoughts(template: ChatTemplate) -> str | None:
    """Returns what leads from the generation prompt to the answer, or None if there is no place for reasoning."""
    question = [{"role": "user", "content": "QUESTION"}]
    asked = template.render(question, add_generation_prompt=True).rpartition("QUESTION")[2]
    answered = template.render([*question, {"role": "assistant", "content": "ANSWER"}])
    answered = answered.rpartition("QUESTION")[2].partition("ANSWER")[0]
    lead = answered.removeprefix(asked) if answered.startswith(asked) else ""
    for opening, closing in THOUGHT_TAGS.items():
        if opening in (asked + lead).rpartition(closing)[2]:
            return f"{lead}\n{closing}\n\n"
    has_empty_block = any(closing in asked for closing in THOUGHT_TAGS.values())
    return lead if lead.strip() or has_empty_block else None


def _bare_letter(line: str) -> set[str]:
    return {line.strip(" .*()").upper().removeprefix("TEXT ")} & set(LETTERS)


def _special_tokens(lm: LanguageModel) -> list[str]:
    added = [token.content for token in lm.tokenizer.added_tokens_decoder.values() if token.special]
    return sorted(token for token in {*lm.tokenizer.all_special_tokens, *added} if len(token) > 1)


def defused(text: str, special_tokens: Sequence[str]) -> str:
    """Puts a space in each special or usual control token, with which a text could end the question."""
    for token in sorted({*special_tokens, *_CONTROL_TOKEN.findall(text)}):
        text = text.replace(token, f"{token[0]} {token[1:]}")
    return text
