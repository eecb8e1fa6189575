"""How a prompt becomes ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

from textenv.core.transcript import Ids
from textenv.data import Prompt
from textenv.errors import InputError, require

if TYPE_CHECKING:  # It imports torch.
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class PromptFormat:
    """With `is_chat`, plain text is a user's turn, and `system_prompt` goes before chats that have none."""

    tokenizer: "PreTrainedTokenizerBase"
    is_chat: bool = False
    system_prompt: str | None = None

    def as_chat(self, prompt: Prompt) -> Prompt:
        """The prompt as it is, unless this format is for chats."""
        return as_conversation(prompt, self.system_prompt) if self.is_chat else prompt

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

    def _encode_chat(self, prompt: Prompt) -> Ids:
        require(
            self.tokenizer.chat_template,
            f"The prompt at {prompt.origin} is a chat, but the tokenizer has no chat template. "
            "Use a chat model, or plain prompts.",
        )
        try:
            return chat_ids(self.tokenizer, prompt.messages or [], add_generation_prompt=True)
        except Exception as error:  # A template raises what it likes.
            raise InputError(f"The chat template refuses the prompt at {prompt.origin}: {error}") from error


def chat_ids(tokenizer: "PreTrainedTokenizerBase", chat: Sequence[Mapping[str, Any]], **options: Any) -> Ids:
    encoded = tokenizer.apply_chat_template(cast(list[dict[str, str]], chat), return_dict=True, **options)
    return tuple(cast(Mapping[str, list[int]], encoded)["input_ids"])


def as_conversation(prompt: Prompt, system_prompt: str | None = None) -> Prompt:
    """Plain text becomes a user's turn, and a chat with no system turn gets `system_prompt`."""
    messages = prompt.messages or [{"role": "user", "content": prompt.text}]
    if system_prompt is not None and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system_prompt}, *messages]
    return replace(prompt, text=None, messages=messages)
