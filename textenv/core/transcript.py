"""The ids of an episode, and which of them the policy chose."""

import bisect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from textenv.errors import require

Ids = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Transcript:
    """Everything that a model reads in an episode. It only grows, and is never tokenised again.

    What the env writes is read, but is no action, so no loss, reward or KL term belongs to it.
    A transcript of one turn also unpacks and compares as the pair `(prompt, completion)`.

    :param ids: the prompt, the sampled tokens and whatever the env added between them
    :param actions: the positions in `ids` that the policy sampled
    """

    ids: Ids
    actions: tuple[int, ...] = ()

    @classmethod
    def of(cls, prompt: Sequence[int], completion: Sequence[int] = ()) -> "Transcript":
        """One turn."""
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

    @property
    def turn(self) -> Ids:
        """The tokens sampled since the env last wrote."""
        written = len(self.ids) - len(self.actions)
        earlier = bisect.bisect_left(range(len(self.actions)), written, key=lambda at: self.actions[at] - at)
        return self.ids[written + earlier :]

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

    def __getitem__(self, index: int) -> Ids:
        return tuple(self)[index]

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Transcript):
            return self.ids == other.ids and self.actions == other.actions
        return self.is_one_turn and tuple(self) == other

    def __hash__(self) -> int:
        return hash((self.prompt, self.completion))


def shared_length(first: Ids, second: Ids) -> int:
    """How many tokens both begin with."""
    shortest = min(len(first), len(second))
    return next((index for index in range(shortest) if first[index] != second[index]), shortest)


def as_transcripts(episodes: Sequence[Transcript | tuple[Ids, Ids]]) -> list[Transcript]:
    return [each if isinstance(each, Transcript) else Transcript.of(*each) for each in episodes]


def read_observation(observation: Mapping[str, np.ndarray], max_new_tokens: int) -> list[Transcript]:
    """The transcripts in one observation or a batch.

    An env that adds tokens of its own marks the sampled ones in `is_action`. In one that does not, they fill
    the last `max_new_tokens` columns.
    """
    ids = np.atleast_2d(observation["input_ids"]).astype(np.int64)
    real = np.atleast_2d(observation["attention_mask"]).astype(bool)
    if "is_action" in observation:
        is_action = np.atleast_2d(observation["is_action"])
    else:
        is_action = real & (real.cumsum(1) > 1)
        is_action[:, :-max_new_tokens] = False
    return [
        Transcript(tuple(row[mask].tolist()), tuple(np.flatnonzero(marks[mask]).tolist()))
        for row, mask, marks in zip(ids, real, is_action, strict=True)
    ]
