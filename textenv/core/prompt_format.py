"""How a prompt becomes ids."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from textenv.core.chat_template import ChatTemplate, Message, check_template_kwargs
from textenv.core.encoding import added_around
from textenv.core.image_tokens import find_images
from textenv.core.processor import settings_of, with_settings
from textenv.core.transcript import Ids
from textenv.data import Prompt
from textenv.data.images import images_of
from textenv.data.messages import message_text
from textenv.errors import InputError, require

if TYPE_CHECKING:  # It imports torch.
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class PromptFormat:
    """With `is_chat`, plain text is a user's turn, and `system_prompt` goes before chats that have none.

    :param chat_template_kwargs: variables of the template. Those in a prompt's own column come first.
    :param is_encoder_decoder: a plain prompt is then a whole text, and keeps the EOS that the tokenizer adds
    """

    tokenizer: "PreTrainedTokenizerBase"
    is_chat: bool = False
    system_prompt: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    is_encoder_decoder: bool = False

    def __post_init__(self) -> None:
        check_template_kwargs(self.chat_template_kwargs, "chat_template_kwargs")

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    @cached_property
    def around(self) -> tuple[Ids, Ids]:
        """What stands before and after a plain prompt. To a causal model, an EOS would say that it is over."""
        start, end = added_around(self.tokenizer)
        return start, end if self.is_encoder_decoder else ()

    def with_tools(self) -> "PromptFormat":
        """Returns this format with a tokenizer whose own template shows tools, so that an export can carry it."""
        tokenizer = self.template.with_tools.tokenizer
        return self if tokenizer is self.tokenizer else replace(self, tokenizer=tokenizer)

    def for_prompts(self, prompts: Iterable[Prompt]) -> "PromptFormat":
        """Returns `with_tools()` if a chat among `prompts` is offered tools, and otherwise this format."""
        chats = (prompt for prompt in prompts if self.is_chat or prompt.text is None)
        has_tools = self.tokenizer.chat_template and any(self.options(chat).get("tools") for chat in chats)
        return self.with_tools() if has_tools else self

    def tokenizer_to_save(self, own: "PreTrainedTokenizerBase") -> "PreTrainedTokenizerBase":
        """Returns a model's `own` tokenizer, with the chat template and the processor that it is trained with."""
        known = settings_of(own)
        settings = known and (settings_of(self.tokenizer) or known)
        if self.tokenizer.chat_template in (None, own.chat_template) and settings == known:
            return own
        tokenizer = with_settings(own, settings)
        tokenizer.chat_template = self.tokenizer.chat_template or own.chat_template
        return tokenizer

    def as_chat(self, prompt: Prompt) -> Prompt:
        """Returns the prompt as a conversation if this format is for chats, and otherwise as it is."""
        return as_conversation(prompt, self.system_prompt) if self.is_chat else prompt

    def is_continued(self, prompt: Prompt) -> bool:
        """Whether a completion goes on with the prompt's text, instead of beginning a text of its own."""
        if self.is_encoder_decoder:
            return False
        return prompt.text is not None or bool(self.options(prompt).get("continue_final_message"))

    def options(self, prompt: Prompt) -> dict[str, Any]:
        """Returns what the template gets besides the prompt's messages."""
        return template_options(prompt.fields, self.chat_template_kwargs, prompt.origin)

    def encode(self, prompts: Sequence[Prompt]) -> list[Ids]:
        plain = iter(self._encode_texts([prompt.text for prompt in prompts if prompt.text is not None]))
        encoded = [self._encode_chat(p) if p.text is None else next(plain) for p in prompts]
        if not all(encoded):
            raise InputError(
                f"The prompt at {prompts[encoded.index(())].origin} is empty for this tokenizer."
            )
        return encoded

    def render(self, prompt: Prompt, answer: Sequence[Message] = ()) -> str:
        """Returns text for `template.encode`: a chat up to where its answer begins, or with that answer."""
        require(
            self.tokenizer.chat_template,
            f"The prompt at {prompt.origin} is a chat, but the tokenizer has no chat template. "
            "Use a chat model, or plain prompts. A column such as `system` or `history` makes a row a chat, "
            "unless `prompt_column` names the column of the text.",
        )
        options = self.options(prompt)
        chat = [*(prompt.messages or []), *answer]
        continues = options.get("continue_final_message")
        require(
            not continues or chat[-1]["role"] == "assistant",
            f"The chat at {prompt.origin} has no answer to continue. A closing answer is read as the reference, "
            "unless its column is called `prompt`, or continue_final_message is in the row's chat_template_kwargs.",
        )
        asks = not answer and not continues
        try:
            return self.template.render(chat, add_generation_prompt=asks, **options)
        except InputError as error:
            raise InputError(f"The prompt at {prompt.origin} cannot be read. {error}") from error
        except Exception as error:  # A template raises what it likes.
            raise InputError(f"The chat template refuses the prompt at {prompt.origin}: {error}") from error

    def warn_of_unused(self, prompts: Sequence[Prompt]) -> None:
        """Names the template's options that change nothing for these prompts."""
        chats = [prompt for prompt in prompts if prompt.text is None]
        if not chats and (self.chat_template_kwargs or prompts[0].fields.get("chat_template_kwargs")):
            warnings.warn("chat_template_kwargs has no effect, because no prompt is a chat.", stacklevel=3)
        names = {name for chat in chats for name in self.options(chat)}
        if self.template.source and "chat_template" not in names:
            for name in sorted(names - {"continue_final_message", "tools"}):
                if name not in self.template.source:
                    warnings.warn(f"The chat template does not read {name!r}.", stacklevel=3)

    def shorten(self, prompt: Prompt, ids: Ids, limit: int) -> Ids:
        """Drops a chat's oldest turns, then the oldest tokens. The start token and the end always stay."""
        messages = prompt.messages or []
        shorter = _shorter_chats(messages)
        while len(ids) > limit and (fewer := next(shorter, None)):
            messages = fewer
            ids = self._encode_chat(replace(prompt, messages=messages))
        if len(ids) <= limit:
            return ids
        require(
            not any(message["role"] == "tool" for message in messages),
            f"The chat at {prompt.origin} cannot be cut to {limit} tokens without parting a tool's result from "
            "its call. Allow more tokens.",
        )
        require(
            not find_images(ids),
            f"The chat at {prompt.origin} cannot be cut to {limit} tokens without losing an image. "
            "Allow more tokens, or give the images fewer with processor_kwargs.",
        )
        starts = (self.tokenizer.bos_token_id, *self.around[0][:1])
        start = ids[:1] if ids[0] in starts and limit > 1 else ()
        return start + ids[len(start) - limit :]

    def _encode_texts(self, texts: list[str]) -> list[Ids]:
        if not texts:
            return []
        start, end = self.around
        rows = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        encoded = list(map(tuple, rows["input_ids"]))
        # A text that is already templated has its own.
        if start:
            encoded = [ids if ids[: len(start)] == start else start + ids for ids in encoded]
        if end:
            encoded = [ids if ids[-len(end) :] == end else ids + end for ids in encoded]
        return encoded

    def _encode_chat(self, prompt: Prompt) -> Ids:
        return self.template.with_images(self.template.encode(self.render(prompt)), prompt.messages or [])


def chat_ids(tokenizer: "PreTrainedTokenizerBase", chat: Sequence[Message], **options: Any) -> Ids:
    """Returns the ids of `apply_chat_template(chat, **options)`, in which what the messages spell stays text."""
    template = _template_of(tokenizer, str(tokenizer.chat_template))
    require(not images_of(chat), "This model reads only text, and the chat holds an image.")
    return template.encode(template.render(chat, **options))


@lru_cache(maxsize=8)
def _template_of(tokenizer: "PreTrainedTokenizerBase", source: str) -> ChatTemplate:
    """Caches by `source` too, because a tokenizer can be given another template."""
    return ChatTemplate(tokenizer)


def template_options(
    fields: Mapping[str, Any], defaults: Mapping[str, Any] | None = None, origin: str = "A row"
) -> dict[str, Any]:
    """Returns a row's `tools`, `documents` and `chat_template_kwargs`, as keywords of `chat_ids`."""
    columns = {name: fields[name] for name in ("tools", "documents") if fields.get(name)}
    own = check_template_kwargs(fields.get("chat_template_kwargs"), f"{origin}: chat_template_kwargs")
    return check_template_kwargs(defaults, "chat_template_kwargs") | columns | own


def as_conversation(prompt: Prompt, system_prompt: str | None = None) -> Prompt:
    """Makes plain text a user's turn, and gives a chat with no system turn `system_prompt`."""
    messages = prompt.messages or [{"role": "user", "content": prompt.text}]
    if system_prompt is not None and messages[0]["role"] not in ("system", "developer"):
        messages = [{"role": "system", "content": system_prompt}, *messages]
    return replace(prompt, text=None, messages=messages)


def _shorter_chats(messages: list[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    """Yields ever shorter chats. Each has the instructions, the last question, and a call for each result."""
    roles = [message["role"] for message in messages]
    first = next((index for index, role in enumerate(roles) if role not in ("system", "developer")), 0)
    kept = messages
    for index in range(first + 1, len(messages)):
        if roles[index] == "user" and roles[index + 1 : index + 2] != ["tool"]:
            kept = messages[:first] + messages[index:]
            yield kept
    calls = [index for index, message in enumerate(kept) if message.get("tool_calls")]
    whole = kept
    for index in calls[1:]:
        kept = whole[: calls[0]] + whole[index:]
        yield kept
    # Cutting tokens from the start would take the call, so the texts lose their ends instead.
    while any(message["role"] == "tool" for message in kept):
        texts = list(map(message_text, kept))
        longest = texts.index(max(texts, key=len))
        if len(texts[longest]) < 2 or images_of(kept[longest : longest + 1]):
            return
        cut = kept[longest] | {"content": texts[longest][: len(texts[longest]) * 9 // 10]}
        kept = [*kept[:longest], cut, *kept[longest + 1 :]]
        yield kept
