"""When a completion ends, and what its text is."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, cast

from textenv.core.transcript import Ids
from textenv.data import Prompt
from textenv.errors import require

if TYPE_CHECKING:  # It imports torch.
    from transformers import PreTrainedTokenizerBase

FinishReason = Literal["stop_token", "stop_string", "length"]


@dataclass(frozen=True)
class Sample:
    """A finished episode. `completion_ids` are the actions, stop token included; the text has no stop."""

    prompt: Prompt
    completion: str
    completion_ids: Ids
    finish_reason: FinishReason


@dataclass(frozen=True)
class StopRules:
    tokenizer: "PreTrainedTokenizerBase"
    max_new_tokens: int
    stop_ids: frozenset[int]
    stop_strings: tuple[str, ...] = ()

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
        has_stop_token = completion and completion[-1] in self.stop_ids
        return cut_at_stop(self.decode(completion[:-1] if has_stop_token else completion), self.stop_strings)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        text = self.tokenizer.decode(list(ids), skip_special_tokens, clean_up_tokenization_spaces=False)
        return cast(str, text)


def cut_at_stop(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]


def token_ids(tokenizer: "PreTrainedTokenizerBase", tokens: Sequence[int | str], kind: str) -> list[int]:
    """Ids as they are, and for each string the one token that it names or that it is encoded as."""
    vocabulary = tokenizer.get_vocab() if any(isinstance(token, str) for token in tokens) else {}
    ids = []
    for token in tokens:
        if not isinstance(token, str):
            found = [token]
        elif token in vocabulary:
            found = [vocabulary[token]]
        else:
            encoded = tokenizer.encode(token, add_special_tokens=False)
            found = [] if tokenizer.unk_token_id in encoded else encoded
        require(
            len(found) == 1 and 0 <= int(found[0]) < len(tokenizer),
            f"The {kind} token {token!r} is not one of the tokenizer's {len(tokenizer)} tokens.",
        )
        ids.append(int(found[0]))
    return ids
