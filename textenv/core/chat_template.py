"""A conversation as the text and the ids that a tokenizer's chat template makes of it.

transformers' `sanitize_control_tokens` is not used: it also takes an assistant's `<think>` for text, misses a
token that is split over two parts, and gives no text in which to find an answer.
"""

import bisect
import contextlib
import copy
import itertools
import json
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from textenv.core.encoding import continuation_ids, text_ids
from textenv.core.image_tokens import ImageFormat
from textenv.core.transcript import Ids, shared_length
from textenv.data.images import images_of, is_image_part
from textenv.data.messages import content_text
from textenv.errors import InputError, require

if TYPE_CHECKING:  # It imports torch.
    from transformers import PreTrainedTokenizerBase

Message = Mapping[str, Any]

# Stands inside a control token that is only text, and the rendering is tokenised in pieces around it.
# These are digits, which no filter of a template escapes or changes.
BREAK = "904417263580137759216648"
# Contents that show where a template puts a message.
FIRST, SECOND = "718830529461", "365092718445"
# Stands for an image in a tool's result, which few templates can show.
IMAGE_MARK = "583190274466021938857302"

PLAIN_TOOLS = Path(__file__).with_name("plain_tools.jinja")

QUESTION = {"role": "user", "content": "?"}
SYSTEM = {"role": "system", "content": FIRST}
ANSWER = {"role": "assistant", "content": FIRST}
_WITH_IMAGE = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": FIRST}]}
_CALL = {"type": "function", "id": "call00001", "function": {"name": "f", "arguments": {}}}
CALL: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
RESULT = {"role": "tool", "name": "f", "tool_call_id": "call00001", "content": "?"}
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "?"}}}
TOOL = {"type": "function", "function": {"name": "f", "description": SECOND, "parameters": _PARAMETERS}}


class ChatTemplate:
    """Renders as `apply_chat_template` does, but control tokens that a message spells stay text.

    An assistant keeps its own tags, such as `<think>`, but cannot end its turn or begin another's.
    Content is passed as text or as a list of parts, whichever the template reads. A template that cannot write
    tool calls gets `tools`, calls and results as plain text.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self.tokenizer = tokenizer
        self._forms: dict[str, list[type]] = {}
        self._left_out: set[str] = set()

    def render(self, messages: Sequence[Message], **options: Any) -> str:
        """Returns text for `encode`. `options` are those of `apply_chat_template`, and the template's variables."""
        if options.get("tools") and "chat_template" not in options and self.with_tools is not self:
            return self.with_tools.render(messages, **options)
        for name in options.keys() & {"tools", "documents"}:
            options[name] = _escaped(options[name], self._control_pattern)
        chat = [self._escaped_message(self._readable(each)) for each in messages]
        for role in self._left_out.intersection(each["role"] for each in chat):
            warnings.warn(f"The chat template leaves out messages of the role {role!r}.", stacklevel=1)
        text = str(self.tokenizer.apply_chat_template(cast(Any, chat), tokenize=False, **options))
        if images := images_of(messages):
            return self._image_format.expand(text.replace(IMAGE_MARK, self._image_text), images)
        return text

    def with_images(self, ids: Ids, messages: Sequence[Message]) -> Ids:
        """Gives the placeholders in the encoded `messages` their images."""
        images = images_of(messages)
        return self._image_format.attach(ids, images) if images else ids

    def encode(self, rendered: str, is_start: bool = True) -> Ids:
        """Encodes what `render` gave or, without `is_start`, a later part of it."""
        first, *others = rendered.split(BREAK)
        ids = list((text_ids if is_start else continuation_ids)(self.tokenizer, first))
        for piece in others:
            ids += continuation_ids(self.tokenizer, piece)
        return tuple(ids)

    def encode_after(self, ids: Ids, rendered: str) -> Ids:
        """Encodes `rendered`. If its text extends that of `ids`, the result begins with those very ids."""
        written = self.decode(ids)
        if rendered.replace(BREAK, "").startswith(written):
            while 0 <= rendered.find(BREAK) < len(written):
                rendered = rendered.replace(BREAK, "", 1)
            return ids + self.encode(rendered[len(written) :], is_start=False)
        fresh = self.encode(rendered)
        # Some tokenizers change spaces or accents, so only decoded texts can be compared.
        if not self.decode(fresh).startswith(written):
            return fresh
        end = bisect.bisect(range(len(fresh)), len(written), key=lambda at: len(self.decode(fresh[:at]))) - 1
        return ids + fresh[end:] if self.decode(fresh[:end]) == written else fresh

    def decode(self, ids: Sequence[int]) -> str:
        """Decodes `ids` with their special tokens."""
        return cast(str, self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def probe(self, messages: Sequence[Message], **options: Any) -> str:
        """Renders a made-up conversation. The text is empty if the template refuses it."""
        return self._try([self._readable(message) for message in messages], **options)

    @cached_property
    def source(self) -> str:
        """The template's text. Of several named templates, that of them all."""
        template = self.tokenizer.chat_template or ""
        return "\n".join(template.values()) if isinstance(template, Mapping) else template

    @property
    def is_plain_form(self) -> bool:
        """Whether this is a template that `with_tools` made, now or for an export."""
        return self.source.startswith("{%- set own = ")

    @cached_property
    def with_tools(self) -> "ChatTemplate":
        """This template if it can show tools, calls and results, and otherwise one that adds the plain form."""
        lists_tools = self.probe([QUESTION], tools=[TOOL]) not in ("", self.probe([QUESTION]))
        result = RESULT | {"content": f"R{SECOND}"}
        exchange = self.probe([QUESTION, calling({"a": FIRST}), result], tools=[TOOL])
        shows_results = f"R{SECOND}" in exchange
        writes_calls = FIRST in exchange and shows_results
        if (lists_tools and writes_calls) or self.is_plain_form:
            return self
        own = {
            "lists_tools": lists_tools,
            "writes_calls": writes_calls,
            "shows_results": shows_results and (lists_tools or writes_calls),
            "has_system_role": FIRST in self.probe([SYSTEM, QUESTION]),
            "parts_roles": [
                each for each in ("system", "user", "assistant") if self._forms_of(each) == [list]
            ],
        }
        plain_form = f"{{%- set own = {json.dumps(own)} %}}\n{PLAIN_TOOLS.read_text(encoding='utf-8')}"
        tokenizer = copy.copy(self.tokenizer)
        tokenizer.chat_template = plain_form + self.tokenizer.get_chat_template(tools=[TOOL])
        return ChatTemplate(tokenizer)

    @cached_property
    def knows_developer(self) -> bool:
        """Whether the model's own template names the role that OpenAI's clients send in place of `system`."""
        return "developer" in self.source.replace(PLAIN_TOOLS.read_text(encoding="utf-8"), "")

    @cached_property
    def between_turns(self) -> str:
        """What the template writes from an answer to the next question."""
        text = self.probe([QUESTION, ANSWER, QUESTION | {"content": SECOND}])
        return text.partition(FIRST)[2].partition(SECOND)[0]

    @cached_property
    def gaps(self) -> list[str]:
        """The white space that the template writes itself: before an answer, after it, and before a call."""
        before = self.probe([QUESTION, ANSWER]).partition(FIRST)[0]
        lead = before.removeprefix(self.probe([QUESTION], add_generation_prompt=True))
        to_call = self.probe([QUESTION, {**CALL, "content": FIRST}]).partition(FIRST)[2]
        ends = [text.removesuffix(text.lstrip()) for text in (self.between_turns, to_call)]
        return [lead if lead.isspace() else "", *ends]

    @cached_property
    def control_tokens(self) -> frozenset[str]:
        """The special tokens, and the added tags that the template writes: not all models mark those."""
        declared = getattr(self.tokenizer, "chat_control_tokens", None) or ()
        return frozenset(
            token.content
            for token in self.tokenizer.added_tokens_decoder.values()
            if token.special
            or token.content in declared
            or (re.fullmatch(r"[^\w\s].*\w.*[^\w\s]", token.content) and token.content in self.source)
        )

    @cached_property
    def _image_format(self) -> ImageFormat:
        return ImageFormat(self.tokenizer)

    @cached_property
    def _image_text(self) -> str:
        """What the template writes for an image."""
        without = self.probe([QUESTION | {"content": FIRST}])
        text = self.probe([_WITH_IMAGE]).partition(FIRST)[0]
        return text[shared_length(text, without) :]

    @cached_property
    def _turn_pattern(self) -> re.Pattern[str]:
        """Finds the control tokens that end an answer, begin another role's message, or stand for an image."""
        answered = self.probe([QUESTION, ANSWER])
        ends = answered.partition(FIRST)[2] + self.between_turns
        ends += f"{self.tokenizer.bos_token} {self.tokenizer.eos_token}"
        own = answered + self.probe([QUESTION, calling({"a": FIRST})])
        others = self.probe([SYSTEM, QUESTION]) + self.probe([QUESTION, CALL, RESULT])
        others += self._image_text + str(getattr(self.tokenizer, "image_token", ""))
        tokens = self.control_tokens
        return _any_of([token for token in tokens if token in ends or (token in others and token not in own)])

    @cached_property
    def _takes_json_arguments(self) -> bool:
        """Whether a call's arguments must be JSON text, as in OpenAI's API, and not a dict."""
        as_json = {**CALL, "tool_calls": [with_arguments(_CALL, as_text=True)]}
        return not self._try([QUESTION, CALL]) and bool(self._try([QUESTION, as_json]))

    @cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        return _any_of(self.control_tokens)

    def _try(self, messages: Sequence[Message], **options: Any) -> str:
        try:
            return str(self.tokenizer.apply_chat_template(cast(Any, messages), tokenize=False, **options))
        except Exception:  # A template raises what it likes.
            return ""

    def _escaped_message(self, message: Message) -> Message:
        pattern = self._turn_pattern if message["role"] == "assistant" else self._control_pattern
        escaped = _escaped(message, pattern)
        if isinstance(content := escaped.get("content"), list):
            _break_between([part for part in content if _is_text_parts([part])], pattern)
        return escaped

    def _readable(self, message: Message) -> Message:
        """Converts content and arguments to the forms that the template reads. It would misprint the others."""
        if calls := message.get("tool_calls"):
            calls = [with_arguments(call, self._takes_json_arguments) for call in calls]
            message = {**message, "tool_calls": calls}
        content = message.get("content")
        if isinstance(content, list) and any(map(is_image_part, content)):
            mark = _as_parts(IMAGE_MARK)[0] if message["role"] == "tool" else {"type": "image"}
            content = [mark if is_image_part(part) else part for part in content]
            message = {**message, "content": content}
        if not isinstance(content, str) and not _is_text_parts(content):
            return message
        forms = self._forms_of(message["role"])
        if isinstance(content, str):
            return {**message, "content": _as_parts(content)} if forms == [list] else message
        return message if list in forms else {**message, "content": content_text(content)}

    def _forms_of(self, role: str) -> list[type]:
        """Returns which of `str` and `list` the template reads as the content of this role's messages."""
        if role in self._forms:
            return self._forms[role]
        message = RESULT if role == "tool" else {"role": role}
        is_instruction = role in ("system", "developer")
        earlier: list[Message] = [QUESTION, CALL] if role == "tool" else [QUESTION]
        before = [] if is_instruction or role == "user" else list(map(self._readable, earlier))
        after = [self._readable(QUESTION)] if is_instruction else []
        texts = {
            type(content): self._try([*before, {**message, "content": content}, *after])
            for content in (FIRST, _as_parts(FIRST))
        }
        printed = re.compile(rf"""text['"]: ['"]{FIRST}""")
        self._forms[role] = [
            form for form, text in texts.items() if FIRST in text and not printed.search(text)
        ]
        if not self._forms[role] and all(texts.values()):
            self._left_out.add(role)
        return self._forms[role]


def calling(arguments: Mapping[str, Any]) -> Message:
    """Returns a made-up message that calls a tool."""
    return {**CALL, "tool_calls": [_CALL | {"function": {"name": "f", "arguments": arguments}}]}


def check_template_kwargs(kwargs: object, origin: str) -> dict[str, Any]:
    """Refuses what is no variable of a template, but would change how its text is tokenised."""
    if kwargs is None:
        return {}
    if not isinstance(kwargs, Mapping) or not all(isinstance(name, str) for name in kwargs):
        raise InputError(f"{origin} is a dict, such as {{'enable_thinking': False}}, not {kwargs!r}.")
    ours = r"add_generation_prompt|conversation|messages|max_length|padding|truncation|tokenize(r_kwargs)?"
    for name in kwargs:
        is_ours = re.fullmatch(
            rf"{ours}|return_(dict|tensors|assistant_tokens_mask)|sanitize_control_tokens", name
        )
        require(not is_ours, f"{origin} cannot set {name!r}, which is no variable of the template.")
    # A table gives None for what only other rows set.
    return {name: value for name, value in kwargs.items() if value is not None}


def with_arguments(call: Message, as_text: bool) -> Message:
    """Returns the call with its arguments as JSON text, or as a dict."""
    arguments = call.get("function", {}).get("arguments")
    if not isinstance(arguments, Mapping if as_text else str):
        return call
    with contextlib.suppress(ValueError):  # Text that is no JSON stays as it was written.
        arguments = (
            json.dumps(arguments, ensure_ascii=False) if as_text else json.loads(str(arguments) or "{}")
        )
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def _is_text_parts(content: object) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, Mapping) and part.get("type") == "text" and "text" in part for part in content
    )


def _any_of(tokens: Collection[str]) -> re.Pattern[str]:
    longest_first = sorted((token for token in tokens if len(token) > 1), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _escaped(value: Any, tokens: re.Pattern[str]) -> Any:
    """Returns a copy with a break in each of `tokens`, however deep it lies."""
    if isinstance(value, Mapping):
        return {_escaped(key, tokens): _escaped(item, tokens) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(item, tokens) for item in value]
    if not isinstance(value, str):
        return value
    # A second pass finds a token that overlapped another.
    return tokens.sub(_broken, tokens.sub(_broken, value))


def _broken(match: re.Match[str]) -> str:
    # Before the closing marks, tokenizers cut anyway, so the ids are those that such text usually has.
    word = re.match(r".*[^\W_](?=.)", match[0])
    cut = word.end() if word else 1
    return match[0][:cut] + BREAK + match[0][cut:]


def _break_between(parts: list[dict[str, str]], tokens: re.Pattern[str]) -> None:
    """Breaks the tokens that the parts spell together. Templates may strip each part before joining them."""
    texts = [part["text"].strip() for part in parts]
    spans = [match.span() for match in tokens.finditer("".join(texts))]
    for part, text, end in zip(parts, texts, itertools.accumulate(map(len, texts)), strict=True):
        if text and any(start < end < stop for start, stop in spans):
            part["text"] = part["text"].replace(text, text + BREAK, 1)
