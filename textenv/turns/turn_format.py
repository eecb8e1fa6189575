"""Reads a sampled turn as a chat message, and renders the context of the next one."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from textenv.core.answers import REASONING_KEYS, AnswerFormat
from textenv.core.chat_template import ANSWER, CALL, FIRST, QUESTION, RESULT, SECOND, Message, calling
from textenv.core.prompt_format import PromptFormat
from textenv.core.stop_rules import StopRules, cut_at_stop
from textenv.core.transcript import Ids
from textenv.data import Prompt
from textenv.data.messages import Content, Messages
from textenv.errors import require
from textenv.turns.call_parsers import CALL_FORMS, CallForm, checked_call, reasoning_form_of
from textenv.turns.returned import encodable

# Enough to hold the generation prompt, which may have opened the reasoning.
PREFIX_TOKENS = 64


@dataclass(frozen=True)
class Turn:
    """What the policy wrote.

    :param malformed: why its tool call cannot be read. The call is then part of the message's content.
    :param answer: what an environment gets, where that is less than the content
    :param error_role: who tells the model of a malformed call
    """

    message: dict[str, Any]
    malformed: str = ""
    answer: str | None = None
    error_role: str = "tool"

    @property
    def text(self) -> str:
        return self.message["content"] if self.answer is None else self.answer

    @property
    def calls(self) -> list[dict[str, Any]]:
        return self.message.get("tool_calls", [])

    def result_messages(self, contents: Sequence[Content]) -> Messages:
        return [
            {"role": "tool", "name": encodable(call["function"]["name"]), "content": content}
            | ({"tool_call_id": call["id"]} if "id" in call else {})
            for call, content in zip(self.calls, contents, strict=True)
        ]

    def error_message(self) -> dict[str, Any]:
        sender = RESULT | {"name": "error"} if self.error_role == "tool" else {"role": self.error_role}
        return sender | {"content": f"Error: the call cannot be read: {self.malformed}."}


class TurnFormat:
    """A message holds all that the model wrote, so that a template which keeps history renders it as sampled."""

    def __init__(self, prompt_format: PromptFormat, rules: StopRules, has_tools: bool) -> None:
        self.prompt_format = prompt_format
        self.rules = rules
        self._has_tools = has_tools
        self._template = prompt_format.template.with_tools if has_tools else prompt_format.template
        self._reasoning_form = reasoning_form_of(self._template.source)
        self._call_form = next(filter(self._writes, CALL_FORMS), None) if has_tools else None
        is_known = self._call_form if has_tools else self._reasoning_form
        self._response_template = None if is_known else getattr(rules.tokenizer, "response_template", None)
        probe = self._template.probe
        keys = (key for key in REASONING_KEYS if re.search(rf"[.'\"]{key}\b", self._template.source))
        self._reasoning_key = next(keys, REASONING_KEYS[0])
        # Some templates refuse an empty answer, or a result that follows no call. A model must not stop a run so.
        self._empty = "" if probe([QUESTION, ANSWER | {"content": ""}, QUESTION]) else " "
        after_text = probe([QUESTION, ANSWER, RESULT | {"content": SECOND}])
        self._error_role = "tool" if SECOND in after_text else "user"
        # An environment may look for the special tokens of a stop string.
        stops = "\n".join(rules.stop_strings)
        self._hidden = {token: name for token, name in rules.hidden_tokens.items() if name not in stops}

    def opening(self, prompt: Prompt, tools: Sequence[Message]) -> Prompt:
        """Returns the first messages as a chat, with the schemas of the tools that the model is offered."""
        prompt = self.prompt_format.as_chat(prompt)
        require(
            not self.prompt_format.is_continued(prompt),
            f"{prompt.origin}: the chat ends with the start of an answer, but the model writes each turn whole.",
        )
        require(
            not tools or self._call_form or self._response_template,
            "The chat template writes tool calls in a form of its own, and the tokenizer does not say how to read "
            "them. Set tokenizer.response_template, as transformers describes under 'Response parsing'.",
        )
        return replace(prompt, fields=prompt.fields | {"tools": list(tools)}) if tools else prompt

    def next_context(self, conversation: Prompt, ids: Ids) -> Ids:
        """Returns the context of the model's next turn: what the template renders of `conversation`.

        :param conversation: the opening, the model's turns as `read` gave them, and the replies
        :param ids: the last context and the turn that was sampled. The result begins with them, unless the
            template writes that part of the conversation differently now.
        """
        context = self._template.encode_after(ids, self.prompt_format.render(conversation))
        return self._template.with_images(context, conversation.messages or [])

    def in_own_terms(self, messages: Messages) -> Messages:
        """Gives a client's messages the template's own names for reasoning, and for the role `developer`."""
        keys = {"reasoning_content": self._reasoning_key}
        roles = {} if self._template.knows_developer else {"developer": "system"}
        return [
            {keys.get(key, key): value for key, value in each.items()}
            | {"role": roles.get(each["role"], each["role"])}
            for each in messages
        ]

    def read(
        self, ids: Ids, before: Ids, opening: Prompt, earlier_calls: int = 0, stops: Sequence[str] = ()
    ) -> Turn:
        """Reads the turn that was sampled as `ids`, after the ids `before`, up to the first of `stops`."""
        stops = [*stops, *filter(self._follows_answer, self.rules.stop_strings)]  # The template writes those.
        tools = opening.fields.get("tools", ()) if self._has_tools else ()
        before = before[-PREFIX_TOKENS:]
        written = ids[:-1] if self._is_end_of_turn(ids[-1]) else ids
        whole = cut_at_stop(self._template.decode(written), stops)
        reasoning, rest = "", whole
        if self._reasoning_form:
            reasoning, rest = self._reasoning_form.read(whole, self._template.decode(before))
        content, malformed = rest, ""
        calls: list[dict[str, Any]] = []
        try:
            if self._response_template:
                reasoning, content, calls = self._parse_response(ids, before, tools)
            elif self._call_form and tools:
                content, calls = self._call_form.read(rest, tools)
            calls = calls and self._checked(calls, earlier_calls)
        except Exception as error:  # A model can write anything, and each parser has its own errors.
            content, calls = rest, []
            malformed = encodable(str(error).partition("\n")[0][:200] or type(error).__name__)
        if self._reasoning_form:
            content = self._reasoning_form.without_header(content)
        if malformed and tools:  # The model is to see its own mistake, with its tags.
            reasoning = self._without_hidden(reasoning, ids)
        elif content == whole:  # Some decoders put spaces around special tokens.
            shown = [token for token in written if token not in self._hidden]
            content = cut_at_stop(self._template.decode(shown), stops)
        else:
            reasoning, content = (self._without_hidden(each, ids) for each in (reasoning, content))
        before_answer, after_answer, before_call = self._template.gaps
        content = content.removeprefix(before_answer).removesuffix(before_call if calls else after_answer)
        message: dict[str, Any] = {"role": "assistant", "content": content or ("" if calls else self._empty)}
        if reasoning:
            message[self._reasoning_key] = reasoning
        if calls:
            message["tool_calls"] = calls
        return Turn(message, malformed if tools else "", self._answer(content, written), self._error_role)

    def _answer(self, content: str, written: Ids) -> str:
        """Cuts the content after its stop string, whose last token may hold more. A blank stop is left out."""
        ends = [content.index(stop) + len(stop) for stop in self.rules.stop_strings if stop in content]
        answer = content[: min(ends, default=None)]
        if self._reasoning_form:
            return answer.strip()
        return answer.rstrip() if ends or not self.rules.stop_ids.isdisjoint(written[-1:]) else answer

    def _checked(self, calls: list[dict[str, Any]], earlier: int) -> list[dict[str, Any]]:
        """Gives the calls ids if the template reads those, and raises if it cannot write the calls."""
        named = with_ids(calls, earlier)
        identified, without = (
            self._template.probe([QUESTION, turn.message, *turn.result_messages(["?"] * len(calls))])
            for turn in (Turn({**CALL, "tool_calls": named}), Turn({**CALL, "tool_calls": calls}))
        )
        if not identified or identified != encodable(identified):
            raise ValueError("write one call at a time, with valid arguments")
        return calls if identified == without else named

    def _parse_response(self, ids: Ids, before: Ids, tools: Sequence[Message]) -> tuple[str, str, list[Any]]:
        tokenizer: Any = self.rules.tokenizer
        message = tokenizer.parse_response(list(ids), prefix=list(before), tools=list(tools) or None)
        calls = list(map(checked_call, message.get("tool_calls") or ())) if tools else []
        if calls and self.rules.finish_reason(ids) in ("length", None):
            raise ValueError("it is unfinished")
        stop = self._template.decode(ids[-1:]) if self._is_end_of_turn(ids[-1]) else ""
        reasoning = next(filter(None, map(message.get, REASONING_KEYS)), "")
        return reasoning, (message.get("content") or "").removesuffix(stop), calls

    def _is_end_of_turn(self, token: int) -> bool:
        """Whether it is a stop token that belongs to the template. Others are part of what the model says."""
        if token not in self.rules.stop_ids:
            return False
        name = self._template.decode([token])
        closes_call = self._call_form and re.escape(name) in self._call_form.call
        return self._follows_answer(name) or (name in self._template.control_tokens and not closes_call)

    def _follows_answer(self, stop: str) -> bool:
        following = self._template.between_turns
        return following.lstrip().startswith(stop.strip()) if stop.strip() else following.startswith(stop)

    def _without_hidden(self, text: str, ids: Ids) -> str:
        for token in sorted(self._hidden.keys() & set(ids)):
            text = text.replace(self._hidden[token], "")
        return text

    def _writes(self, form: CallForm) -> bool:
        """Whether the template writes calls in this form. The backslash shows whether it escapes strings."""
        call = calling({"a": "b\\n\nc"})
        try:
            _, calls = form.read(
                self._template.probe([QUESTION | {"content": FIRST}, call]).partition(FIRST)[2], ()
            )
        except (ValueError, SyntaxError):
            return False
        return calls == [checked_call(call["tool_calls"][0])]


def with_ids(calls: Messages, earlier: int) -> Messages:
    """Numbers the calls that follow an episode's `earlier` ones. Mistral's templates want nine characters."""
    return [call | {"id": f"call{number:05}"} for number, call in enumerate(calls, earlier + 1)]


def answer_format(prompt_format: PromptFormat, rules: StopRules) -> AnswerFormat:
    """Returns the format with the template's end of turn, which a blank stop token never is."""
    marks = [token for token in rules.stop_ids if prompt_format.template.decode([token]).strip()]
    return AnswerFormat(prompt_format, marks).with_end_of_turn()
