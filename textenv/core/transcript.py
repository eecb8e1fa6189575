"""The ids of one context, and which of them the policy chose."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from textenv.core.image_tokens import PlacedImage, find_images
from textenv.errors import require

Ids = tuple[int, ...]


@dataclass(frozen=True)
class Transcript:
    """Everything that a model reads in one context. A transcript of one turn unpacks as `prompt, completion`.

    What the env writes is read, but is no action, so no loss, reward or KL term belongs to it.

    :param ids: the prompt, the sampled tokens and whatever the env added between them
    :param actions: the positions in `ids` that the policy sampled
    """

    ids: Ids
    actions: tuple[int, ...] = ()

    @classmethod
    def of(cls, prompt: Sequence[int], completion: Sequence[int] = ()) -> "Transcript":
        """Makes the transcript of one turn."""
        ids = (*prompt, *completion)
        return cls(ids, tuple(range(len(prompt), len(ids))))

    @cached_property
    def prompt(self) -> Ids:
        """What stands before the first action."""
        return self.ids[: self.actions[0]] if self.actions else self.ids

    @cached_property
    def completion(self) -> Ids:
        """The sampled tokens."""
        if self.is_one_turn:
            return self.ids[len(self.prompt) :]
        return tuple(self.ids[position] for position in self.actions)

    @cached_property
    def images(self) -> tuple[PlacedImage, ...]:
        return find_images(self.ids)

    @property
    def turn(self) -> Ids:
        """The tokens sampled since the env last wrote."""
        return self.ids[turn_start(len(self.ids), self.actions) :]

    @property
    def inputs(self) -> Ids:
        """What a causal model reads to predict every action."""
        return self.ids[: self.actions[-1]] if self.actions else self.ids

    @property
    def is_one_turn(self) -> bool:
        return len(self.prompt) + len(self.actions) == len(self.ids)

    def with_action(self, token: int) -> "Transcript":
        return Transcript((*self.ids, token), (*self.actions, len(self.ids)))

    def with_reply(self, ids: Sequence[int]) -> "Transcript":
        """Appends tokens that the policy did not choose."""
        return Transcript((*self.ids, *ids), self.actions) if ids else self

    def with_prefix(self, ids: Ids) -> "Transcript":
        return Transcript(ids + self.ids, tuple(position + len(ids) for position in self.actions))

    def __iter__(self) -> Iterator[Ids]:
        message = "An episode of several turns is no (prompt, completion) pair. Read its `ids`."
        require(self.is_one_turn, message)
        return iter((self.prompt, self.completion))


def turn_start(length: int, actions: Sequence[int]) -> int:
    """Finds the position after the last token that is no action, in a context of `length` tokens."""
    written = length - len(actions)
    return written + bisect.bisect_left(range(len(actions)), written, key=lambda at: actions[at] - at)


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Counts the items that both begin with."""
    shortest = min(len(first), len(second))
    return next((index for index in range(shortest) if first[index] != second[index]), shortest)
