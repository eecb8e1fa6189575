"""Gets the probability of the answer A to a judge's question, from a model's logits or from what it writes."""

import re
from collections.abc import Sequence

import torch

from textenv.core.batching import map_by_length
from textenv.core.prompt_format import PromptFormat
from textenv.core.transcript import Ids, Transcript
from textenv.data import Prompt
from textenv.errors import ScorerError, require
from textenv.lm.model import LanguageModel
from textenv.scorers.reasoning import THOUGHT_TAGS, after_thoughts, skipped_thoughts
from textenv.scorers.writers import Cached, CutOff, LocalModel, OutOfTokens, TextGenerator, write

LETTERS = ("A", "B")
# How a question ends, for a model that continues it and for one that replies to it.
CUE = "Answer:"
SET_FORM = 'End your reply with the line "Answer: A" or "Answer: B".'
# Not 12: under that budget, earlier releases cached answers without noting which were cut off.
CONTINUATION_TOKENS = (16,)
# The smaller comes first, because servers refuse a budget beyond the model's context.
REPLY_TOKENS = (1024, 8192)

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
        self._special = _special_tokens(lm)

    def defuse(self, text: str) -> str:
        return _broken_up(text, self._special)

    def fits(self, question: str) -> bool:
        return len(self._encode(question)) <= self._room

    def read(self, questions: Sequence[str]) -> list[float]:
        self.lm.follow_agent()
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
    """1 for a written A, and 0 for a B. An answer that is empty or cut off is never a verdict."""

    def __init__(self, writer: TextGenerator, unclear: str, max_tokens: int | None) -> None:
        self.writer = writer
        self.unclear = unclear
        source = writer.writer if isinstance(writer, Cached) else writer
        self._is_chat = bool(getattr(source, "chat", False))
        self.ending = SET_FORM if self._is_chat else CUE
        budgets = REPLY_TOKENS if self._is_chat else CONTINUATION_TOKENS
        self._budgets = list(budgets)
        self._special: list[str] = []
        if isinstance(source, LocalModel):
            self._special = _special_tokens(source.lm)
            # The question needs the other half of the context.
            self._budgets = sorted({int(min(each, source.lm.room_for_prompt(1) / 2)) for each in budgets})
        if max_tokens is not None:
            self._budgets = [max_tokens]

    def defuse(self, text: str) -> str:
        """A server's tokenizer is not known, so the usual forms of control token are broken up."""
        return _broken_up(text, sorted({*self._special, *_CONTROL_TOKEN.findall(text)}))

    def fits(self, question: str) -> bool:
        return True

    def read(self, questions: Sequence[str]) -> list[float]:
        while True:
            try:
                answers = write(self.writer, questions, self._budgets[0], keep=self._is_verdict)
                return [self._share(answer) for answer in answers]
            except OutOfTokens as error:
                if len(self._budgets) == 1:
                    raise ScorerError(
                        f"The judge gave no verdict. {error} Raise the judge's max_answer_tokens."
                    ) from None
                del self._budgets[0]

    def _is_verdict(self, answer: str) -> bool:
        try:
            self._share(answer)
        except ScorerError:
            return False
        return True

    def _share(self, answer: str) -> float:
        lines = [line for line in after_thoughts(answer).splitlines() if line.strip()]
        # A model that continues the question may answer in one line, and then run on until it is stopped.
        runs_on = not self._is_chat and "\n" in answer.lstrip() and bool(lines and _bare_letter(lines[0]))
        is_unfinished = isinstance(answer, CutOff) or (answer.strip() and not lines)
        if is_unfinished and not runs_on:
            raise OutOfTokens(
                f"Its answer, ending {answer[-80:]!r}, was cut off within {self._budgets[0]} tokens."
            )
        if not lines:
            raise ScorerError("The judge's answer is empty, which is no verdict. Use another model.")
        named = _bare_letter(lines[0]) if runs_on else self._named(lines)
        if len(named) == 1:
            return float(named == {"A"})
        if self.unclear == "draw":
            return 0.5
        raise ScorerError(
            f"The judge answered {answer[-80:]!r}, which is neither A nor B. "
            "Give it examples, use another model, or set unclear='draw'."
        )

    def _named(self, lines: list[str]) -> set[str]:
        """By the last line in the set form; or else by a line that is only a letter; or else by any mention."""
        stated = next(filter(None, map(_STATED.findall, reversed(lines))), ())
        bare = _bare_letter(lines[0]) | _bare_letter(lines[-1])
        return set(stated) or bare or set(_LETTER.findall("\n".join(lines) if self._is_chat else lines[0]))


def _bare_letter(line: str) -> set[str]:
    return {line.strip(" .*()").upper().removeprefix("TEXT ")} & set(LETTERS)


def _special_tokens(lm: LanguageModel) -> list[str]:
    added = [token.content for token in lm.tokenizer.added_tokens_decoder.values() if token.special]
    return sorted(token for token in {*lm.tokenizer.all_special_tokens, *added} if len(token) > 1)


def _broken_up(text: str, tokens: Sequence[str]) -> str:
    """With the name of a special token, a text could end the question."""
    for token in tokens:
        text = text.replace(token, f"{token[0]} {token[1:]}")
    return text
