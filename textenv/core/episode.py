"""An episode: the contexts in which it was played, and the one definition of its `info`."""

import itertools
import math
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypedDict, cast

import numpy as np

from textenv.core.image_tokens import PlacedImage, find_images
from textenv.core.stop_rules import FinishReason, Sample
from textenv.core.transcript import Ids, Transcript, turn_start
from textenv.errors import require

Observation = dict[str, np.ndarray]


class EpisodeInfo(TypedDict, total=False):
    """One row's `info`. An episode that was cut short from outside has no text and no score."""

    prompt: str | list[dict[str, Any]]
    """At a reset: the text, or the chat messages."""
    task: str
    """In a mix, at a reset and at the last step: the name of the episode's task."""
    images: tuple[PlacedImage, ...]
    """With each observation that holds images' placeholders: those images, and their positions in the context."""
    active: bool
    """At each step of the batched env: whether the row made a real transition."""
    waiting: bool
    """At a step of the batched env: the row has ended a turn, and is held until the replies are read."""
    completion: str
    """At the last step: the text, without its stop. After turns, the model's own words, a line for each."""
    finish_reason: FinishReason
    """At the last step: why the text ended."""
    score: float
    """At the last step: the weighted sum of the scorers, plus each turn's reward. NaN for a skipped episode."""
    scores: dict[str, float]
    """At the last step: each unweighted term, by name. One that its scorer gave as None is absent."""
    sample: Sample
    """At the last step: what the scorers were given."""
    seed: int
    """With turns, at a reset and at the last step: the seed that the environment was given."""
    messages: list[dict[str, Any]]
    """With turns, at the last step: the whole conversation."""
    turns: int
    """With turns, at the last step: how many the model took."""
    capped_turns: int
    """With turns, at the last step: how many ran into a token limit."""
    tool_calls: int
    """With turns, at the last step: the calls that the model made."""
    failed_tool_calls: int
    """With turns, at the last step: those that were malformed, named no tool, raised or timed out."""
    error: str
    """With `on_error="skip"`, at the last step: how the environment failed."""
    kl: float
    """From the KL wrapper: the summed log-ratio of policy to reference, in nats."""
    kl_terms: np.ndarray
    """From the KL wrapper: each action's share of the penalty, then zeros up to the token budget."""
    log_ratios: np.ndarray
    """From the KL wrapper: each action's log-ratio, then zeros up to the token budget. They add up to `kl`."""
    reward_without_kl: float
    """From the KL wrapper: the last reward that it was given."""
    reward_with_kl: float
    """From the KL wrapper: the last reward that it returned."""


def is_skipped(info: EpisodeInfo) -> bool:
    """Whether a scorer gave the episode no score. It then ends as `truncated`, and adds nothing to the reward."""
    return math.isnan(info.get("score", 0.0))


def is_capped(info: EpisodeInfo) -> bool:
    """Whether a token budget cut the episode, or one of its turns, short."""
    return info.get("finish_reason") in ("length", "max_total_tokens") or bool(info.get("capped_turns"))


def row_info(info: dict[str, Any], row: int) -> dict[str, Any]:
    """One row of a vector env's info, as a single env would give it."""
    present = [key for key in info if key[0] != "_" and (f"_{key}" not in info or info[f"_{key}"][row])]
    return {
        key: row_info(info[key], row) if isinstance(info[key], dict) else info[key][row] for key in present
    }


def last_transition(info: dict[str, Any], row: int) -> tuple[Observation | None, EpisodeInfo]:
    """Returns the info with which `row` just ended, and its last observation if the same step has reset it."""
    own = row_info(info, row)
    if "final_obs" not in own:
        return None, cast(EpisodeInfo, own)
    of_reset = ("final_obs", "final_info", "prompt", "images")
    outer = {key: value for key, value in own.items() if key not in of_reset}
    return own["final_obs"], cast(EpisodeInfo, outer | own.get("final_info", {}))


def row_observation(observations: Observation, row: int) -> Observation:
    return {key: values[row] for key, values in observations.items()}


CHANGED_TOKENS = (
    "The env's observation is not the context and the tokens that were sampled. Remove the wrapper that changes "
    "actions or observations. An env that adds tokens of its own must mark the sampled ones in `is_action`."
)


class Segment:
    """One context while it grows. Adding a token takes constant time, and nothing is tokenised again."""

    def __init__(self, ids: Sequence[int] = (), actions: Iterable[int] = ()) -> None:
        self.ids = array("q", ids)
        self.images = () if isinstance(ids, bytes) else find_images(ids)
        self.actions = array("q", actions)
        # The tokens sampled since the env last wrote.
        self.turn = self.ids[turn_start(len(self.ids), self.actions) :]

    @property
    def transcript(self) -> Transcript:
        return Transcript(self.tokens(), tuple(self.actions))

    @property
    def completion(self) -> np.ndarray:
        """The sampled tokens."""
        return np.array(self.ids)[np.array(self.actions)]

    def tokens(self, start: int = 0) -> Ids:
        """Returns the ids from `start` on. Unlike in `ids`, placeholders have their images."""
        if not self.images or self.images[-1].positions[-1] < start:
            return tuple(self.ids[start:])
        placed = {at: token for token, positions in self.images for at in positions}
        return tuple(placed.get(at, token) for at, token in enumerate(self.ids[start:], start))

    def add(self, action: int, reply: Sequence[int] = ()) -> None:
        """Appends a sampled token, and then whatever the env wrote."""
        self.actions.append(len(self.ids))
        self.ids.append(action)
        self.turn.append(action)
        if reply:
            self.images += find_images(reply, len(self.ids))
            self.ids.extend(reply)
            self.turn = array("q")

    def matches(self, other: "Segment") -> bool:
        return self.ids == other.ids and self.actions == other.actions


def follow(segments: list[Segment], action: int, seen: Segment) -> Ids:
    """Records `action` and the context `seen` after it, and returns the ids that the last segment gained.

    A context that does not extend the last one begins a new segment, and nothing is returned.
    """
    last = segments[-1]
    end = len(last.ids)
    if seen.actions:
        require(seen.actions[-1] == end and seen.ids[end] == action, CHANGED_TOKENS)
        gained = seen.tokens(end)
        last.add(action, gained[1:])
        return gained
    last.add(action)
    context = seen.tokens()
    require(context and context[: end + 1] != last.tokens(), CHANGED_TOKENS)
    segments.append(Segment(context))
    return ()


@dataclass(eq=False)
class Episode:
    """A played episode. Each list has an item for each action, segment after segment.

    `ids` and `actions` lay the segments end to end. A model must read them apart, as `transcripts`.

    :param log_probs: under the distribution that was sampled, which `allowed` restricts
    :param values: the critic's; empty without one
    :param rewards: as `step` returned them, without the KL penalty
    :param importance: if an engine sampled, the learner's probability over the engine's, capped.
        `log_probs` are then the learner's.
    :param info: that of the last step
    :param cut_short: it was truncated, so `final_value` stands for what would have followed
    :param group: episodes of a rollout that share this number were dealt their prompt together
    :param version: the optimiser steps that the sampled policy had taken
    """

    segments: list[Segment]
    log_probs: list[float] = field(default_factory=list)
    allowed: list[Any] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    importance: list[float] = field(default_factory=list)
    info: EpisodeInfo = field(default_factory=EpisodeInfo)
    cut_short: bool = False
    final_value: float = 0.0
    group: int = 0
    version: int = 0

    @cached_property
    def transcripts(self) -> list[Transcript]:
        """Each context in which the policy sampled."""
        return [segment.transcript for segment in self.segments if segment.actions]

    @property
    def ids(self) -> Ids:
        return self._joined.ids

    @property
    def actions(self) -> tuple[int, ...]:
        return self._joined.actions

    @property
    def prompt(self) -> Ids:
        return self._joined.prompt

    @property
    def completion(self) -> Ids:
        return self._joined.completion

    @property
    def skipped(self) -> bool:
        """It has no score, so nothing is learned from it."""
        return is_skipped(self.info)

    @property
    def kl_rewards(self) -> list[float]:
        """Each action's share of the KL penalty."""
        return self.info["kl_terms"][: len(self)].tolist() if "kl_terms" in self.info else [0.0] * len(self)

    def __len__(self) -> int:
        return len(self.log_probs)

    def __iter__(self) -> Iterator[Ids]:
        return iter(self._joined)

    def __eq__(self, other: object) -> bool:
        return self.transcripts == (other.transcripts if isinstance(other, Episode) else [other])

    def __hash__(self) -> int:
        return hash(self._joined)

    @cached_property
    def _joined(self) -> Transcript:
        joined, *later = self.transcripts
        for each in later:
            shifted = each.with_prefix(joined.ids)
            joined = Transcript(shifted.ids, joined.actions + shifted.actions)
        return joined


def transcripts_of(episodes: Iterable[Episode]) -> list[Transcript]:
    """Lists every context of the episodes. Their actions are in the order of the episodes' own."""
    return [transcript for episode in episodes for transcript in episode.transcripts]


def by_episode(
    compute: Callable[[list[Transcript]], Sequence[np.ndarray]], episodes: Sequence[Sequence[Transcript]]
) -> list[np.ndarray]:
    """Calls `compute` on every context at once, and joins the results that belong to one episode."""
    transcripts = list(itertools.chain.from_iterable(episodes))
    results = compute(transcripts)
    require(
        len(results) == len(transcripts), f"Got log-probs for {len(results)} of {len(transcripts)} texts."
    )
    parts = iter(results)
    return [np.concatenate([next(parts) for _ in contexts]) for contexts in episodes]
