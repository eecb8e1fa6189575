"""How a prompt becomes ids, and when a completion ends. No prompts, no scorer and no model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from textenv.core.transcript import Ids
from textenv.data import Prompt
from textenv.errors import InputError, require

Tokenizer: TypeAlias = Any
FinishReason = Literal["stop_token", "stop_string", "length"]


@dataclass(frozen=True)
class Sample:
    """A finished episode. `completion_ids` are the actions, stop token included; the text has no stop."""

    prompt: Prompt
    completion: str
    completion_ids: Ids
    finish_reason: FinishReason


@dataclass(frozen=True)
class Rules:
    tokenizer: Tokenizer
    max_new_tokens: int
    stop_ids: frozenset[int]
    stop_strings: tuple[str, ...]
    as_chat: bool = False
    system_prompt: str | None = None

    def framed(self, prompt: Prompt) -> Prompt:
        return as_conversation(prompt, self.system_prompt) if self.as_chat else prompt

    def encode(self, prompts: Sequence[Prompt]) -> list[Ids]:
        texts = [prompt.text for prompt in prompts if prompt.text is not None]
        plain = iter(self.tokenizer(texts, verbose=False)["input_ids"] if texts else [])
        encoded = [self._encode_chat(p) if p.text is None else tuple(next(plain)) for p in prompts]
        for prompt, ids in zip(prompts, encoded, strict=True):
            require(ids, f"The prompt at {prompt.origin} is empty for this tokenizer.")
        return encoded

    def shorten(self, prompt: Prompt, ids: Ids, limit: int) -> Ids:
        """Drops a chat's oldest turns, then the oldest tokens. The start token and the end always stay."""
        messages = list(prompt.messages or [])
        first = int(bool(messages) and messages[0]["role"] == "system")
        while len(ids) > limit and any(message["role"] == "user" for message in messages[first + 1 :]):
            del messages[first]
            if messages[first]["role"] == "user":
                ids = self._encode_chat(Prompt(messages=messages, origin=prompt.origin))
        if len(ids) <= limit:
            return ids
        start = ids[:1] if ids[0] == self.tokenizer.bos_token_id and limit > 1 else ()
        return start + ids[len(start) - limit :]

    def finish_reason(self, completion: Sequence[int]) -> FinishReason | None:
        if completion[-1] in self.stop_ids:
            return "stop_token"
        if self.stop_strings:
            text = self.decode(completion, skip_special_tokens=False)
            if any(stop in text for stop in self.stop_strings):
                return "stop_string"
        return "length" if len(completion) >= self.max_new_tokens else None

    def text(self, completion: Sequence[int]) -> str:
        """Decoded whole, so that a character split over several tokens stays whole, and cut at its stop."""
        text = self.decode(completion[:-1] if completion and completion[-1] in self.stop_ids else completion)
        return text[: min((text.index(stop) for stop in self.stop_strings if stop in text), default=None)]

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self.tokenizer.decode(
            list(ids), skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
        )

    def _encode_chat(self, prompt: Prompt) -> Ids:
        require(
            self.tokenizer.chat_template,
            f"The prompt at {prompt.origin} is a chat, but the tokenizer has no chat template. "
            "Use a chat model, or plain prompts.",
        )
        try:
            encoded = self.tokenizer.apply_chat_template(
                prompt.messages, add_generation_prompt=True, return_dict=True
            )
        except Exception as error:  # A template raises what it likes.
            raise InputError(f"The chat template refuses the prompt at {prompt.origin}: {error}") from error
        return tuple(encoded["input_ids"])


def as_conversation(prompt: Prompt, system_prompt: str | None = None) -> Prompt:
    """Plain text becomes a user's turn, and a chat with no system turn gets `system_prompt`."""
    messages = prompt.messages or [{"role": "user", "content": prompt.text}]
    if system_prompt is not None and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system_prompt}, *messages]
    return replace(prompt, text=None, messages=messages)


def token_ids(tokenizer: Tokenizer, tokens: Sequence[int | str], kind: str) -> list[int]:
    """Ids as they are, and for each string the one token that it names or that it is encoded as."""
    vocabulary = tokenizer.get_vocab() if any(isinstance(token, str) for token in tokens) else {}
    ids = []
    for token in tokens:
        found = [token]
        if isinstance(token, str):
            found = (
                [vocabulary[token]]
                if token in vocabulary
                else tokenizer.encode(token, add_special_tokens=False)
            )
            found = [] if token not in vocabulary and tokenizer.unk_token_id in found else found
        require(
            len(found) == 1 and 0 <= int(found[0]) < len(tokenizer),
            f"The {kind} token {token!r} is not one of the tokenizer's {len(tokenizer)} tokens.",
        )
        ids.append(int(found[0]))
    return ids
