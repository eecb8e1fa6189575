"""A demonstration's answer as ids: what the model must write after the prompt's ids, up to its stop token."""

import itertools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

from textenv.core.chat_template import ANSWER, BREAK, CALL, FIRST, QUESTION, RESULT, Message
from textenv.core.encoding import continuation_ids, text_ids
from textenv.core.prompt_format import PromptFormat
from textenv.core.transcript import Ids, shared_length
from textenv.data import Demonstration, Prompt
from textenv.data.messages import content_text
from textenv.errors import InputError, require

# The keys under which templates look for what an assistant wrote.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
SAID = ("content", *REASONING_KEYS)
# Characters at a plain prompt's end that can bear on how its answer is tokenised.
CONTEXT = 64


@dataclass(frozen=True)
class Answer:
    """An answer, and the prompt that it follows.

    :param asked: the prompt, as an env gives it
    :param start: how much of `asked` stands before the answer. The template may leave out the end, such as a
        `<think>` that only a prompt has.
    :param ids: the answer as it is rendered, up to its stop token
    :param is_whole: false if the template leaves out some of it, such as the reasoning
    :param spells_turn: true if it spells a token that ends or begins a turn, which stays text
    """

    asked: Ids
    start: int
    ids: Ids
    is_whole: bool = True
    spells_turn: bool = False


@dataclass(frozen=True)
class AnswerFormat:
    prompt_format: PromptFormat
    stop_ids: Collection[int]

    def encode(self, examples: Sequence[Demonstration]) -> list[Answer]:
        prompts = self.prompt_format.encode([example.prompt for example in examples])
        return [
            self._chat(example, asked) if example.prompt.text is None else self._plain(example, asked)
            for example, asked in zip(examples, prompts, strict=True)
        ]

    @cached_property
    def closing(self) -> Ids:
        """What the template writes after a conversation's last answer."""
        template = self.prompt_format.template
        return template.encode(template.probe([QUESTION, ANSWER]).partition(FIRST)[2], is_start=False)

    @cached_property
    def end_of_turn(self) -> int | None:
        """The stop token that the template puts after an answer, if it puts one."""
        return next(
            (token for token in (*self.closing, *self._openings[False]) if token in self.stop_ids), None
        )

    def with_end_of_turn(self) -> "AnswerFormat":
        """Adds the template's ends of turn to the stop tokens, among which a base model does not have them."""
        template = self.prompt_format.template
        stop_ids = set(self.stop_ids)
        marks = [token for token in self.closing if not self._is_blank(token)]
        controls = [token for token in marks if self._name(token) in template.control_tokens]
        if self.end_of_turn is None:
            # Where there is other text too, the template has gone on to the next turn's header.
            stop_ids.update(controls[-1:] if controls == marks else controls[:1])
        # A call may end in a token of its own. Where answers have no end, that tag would only close one call.
        written = template.probe([QUESTION, CALL]).removeprefix(template.probe([QUESTION]))
        call = template.encode(written.rstrip())
        ends_in_tag = call and self._name(call[-1]) in template.control_tokens
        if controls and ends_in_tag and stop_ids.isdisjoint(call):
            stop_ids.add(call[-1])
        return replace(self, stop_ids=stop_ids)

    def _plain(self, example: Demonstration, asked: Ids) -> Answer:
        tokenizer = self.prompt_format.tokenizer
        if self.prompt_format.is_encoder_decoder:
            ids = text_ids(tokenizer, example.answer)
        else:
            ids = continuation_ids(tokenizer, example.answer, after=(example.prompt.text or "")[-CONTEXT:])
        is_ended = ids and ids[-1] in self.stop_ids
        is_whole = _holds(example.answer, example.messages or ())
        return Answer(asked, len(asked), ids if is_ended else ids + self._eos(), is_whole)

    def _chat(self, example: Demonstration, asked: Ids) -> Answer:
        template = self.prompt_format.template
        prompt = example.prompt
        require(
            not self.prompt_format.is_continued(prompt),
            f"{prompt.origin}: continue_final_message is for prompts. Put the whole answer in one message.",
        )
        *earlier, last = example.messages or [{"role": "assistant", "content": example.answer}]
        messages = [*earlier, self._without_stop(last)]
        question = self.prompt_format.render(prompt)
        whole = self.prompt_format.render(prompt, messages)
        if not whole.startswith(question):
            whole = self._with_served_history(prompt, messages, question)
        ids = template.with_images(template.encode(whole), [*(prompt.messages or []), *messages])
        start = shared_length(asked, ids)
        if start < len(asked) and whole.startswith(question):
            # The two share a token. A model that is served reads the prompt's ids, and must go on from those.
            start = len(asked)
            ids = asked + template.encode(whole[len(question) :], is_start=False)
        answer = self._ended(ids[start:], bool(last.get("tool_calls")))
        require(
            start, f"The chat template renders the prompt at {prompt.origin} differently once it is answered."
        )
        is_whole = _holds(whole.replace(BREAK, ""), messages)
        return Answer(asked, start, answer, is_whole, whole.count(BREAK) > question.count(BREAK))

    def _with_served_history(self, prompt: Prompt, answer: Sequence[Message], question: str) -> str:
        """Renders the answer behind `question`. Some templates drop a system prompt once it is answered."""
        *earlier, last = prompt.messages or []
        marked = replace(prompt, messages=[*earlier, last | {"content": FIRST}])
        header = self.prompt_format.render(marked).rpartition(FIRST)[2]
        rest = self.prompt_format.render(marked, answer).rpartition(FIRST)[2]
        if not question.endswith(header):
            return self.prompt_format.render(prompt, answer)
        return question.removesuffix(header) + rest

    def _without_stop(self, message: Message) -> Message:
        """Removes a stop token that the data spells after an answer, since the template writes its own."""
        content = message.get("content")
        for stop in self.prompt_format.template.control_tokens.intersection(map(self._name, self.stop_ids)):
            if isinstance(content, str) and content.rstrip().endswith(stop):
                return {**message, "content": content.rstrip().removesuffix(stop)}
        return message

    def _ended(self, ids: Ids, calls_tool: bool) -> Ids:
        """Cuts the ids where the model stops, and adds a stop token if the rendering has none."""
        end = max((index + 1 for index, token in enumerate(ids) if token in self.stop_ids), default=0)
        if end:
            # Of an end of turn and an end of text, the first.
            for index in reversed(range(end - 1)):
                if ids[index] in self.stop_ids:
                    end = index + 1
                elif not self._is_blank(ids[index]):
                    break
            return ids[:end]
        opening = self._openings[calls_tool]
        if opening and opening[-1] in self.stop_ids:
            return ids + opening
        # What closes the turn would not stop the model, and would end up in each completion's text.
        closing = shared_length(ids[::-1], self.closing[::-1])
        return ids[: len(ids) - closing] + self._eos()

    @cached_property
    def _openings(self) -> dict[bool, Ids]:
        """How the next message begins, after an answer and after a call. Some models stop by writing that."""
        template = self.prompt_format.template
        openings = {}
        for calls_tool in (False, True):
            answer = {**(CALL if calls_tool else {"role": "assistant"}), "content": FIRST}
            reply = RESULT if calls_tool else QUESTION
            before = template.probe([QUESTION, answer]).rpartition(FIRST)[2]
            after = template.probe([QUESTION, answer, reply]).rpartition(FIRST)[2]
            ids = template.encode(after[len(before) :], is_start=False) if after.startswith(before) else ()
            blanks = len(list(itertools.takewhile(self._is_blank, ids)))
            openings[calls_tool] = ids[: blanks + 1]
        return openings

    def _name(self, token: int) -> str:
        return cast(str, self.prompt_format.tokenizer.convert_ids_to_tokens(token))

    def _is_blank(self, token: int) -> bool:
        return not self.prompt_format.template.decode([token]).strip()

    def _eos(self) -> Ids:
        if (eos := self.prompt_format.tokenizer.eos_token_id) is None:
            raise InputError("The tokenizer has no end-of-text token, so an answer cannot be ended.")
        return (eos,)


def _holds(text: str, messages: Sequence[Message]) -> bool:
    """Whether `text` has all that the messages say, apart from tags, which a template may write its own way."""
    said = [content_text(message.get(key)) for message in messages for key in SAID]
    calls = [call.get("function", call) for message in messages for call in message.get("tool_calls") or ()]
    pieces = [piece.strip() for each in said for piece in re.split(r"<[^<>\s]*>", each)]
    return all(piece in text for piece in [*pieces, *(str(call.get("name", "")) for call in calls)])
