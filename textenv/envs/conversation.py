"""One episode of turns: what was said and paid, and when it is over."""

import math
from dataclasses import dataclass, field

from textenv.core.stop_rules import FinishReason, Sample
from textenv.core.transcript import Ids
from textenv.data import Prompt
from textenv.data.messages import Messages, content_text
from textenv.envs.batch import Ending
from textenv.envs.info import EpisodeInfo
from textenv.envs.turns_task import ENVIRONMENT_TERM, TurnsTask
from textenv.scorers.text import PlayedTurns, as_text
from textenv.turns.returned import Reply
from textenv.turns.turn_format import Turn

# No token is this long, so a longer reply is refused without being tokenised.
MOST_CHARACTERS_PER_TOKEN = 256


@dataclass
class Conversation:
    """`messages` follow the `opening`. `unread` are the ids of the newest reply, if the model is to read it."""

    task: TurnsTask
    opening: Prompt
    seed: int
    messages: Messages = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    final_reward: float | None = None
    unread: Ids = ()
    turns: int = 0
    capped_turns: int = 0
    tool_calls: int = 0
    failed_tool_calls: int = 0
    error: str = ""
    finish_reason: FinishReason | None = None

    def __post_init__(self) -> None:
        self._history = self.opening

    @property
    def whole(self) -> Messages:
        return [*(self.opening.messages or []), *self.messages]

    @property
    def is_paid(self) -> bool:
        """Whether the environment gives it a reward of its own."""
        return self.task.world.environment is not None or self.final_reward is not None

    def add_turn(self, turn: Turn, ending: FinishReason) -> None:
        self._turn = turn
        self._turn_ending = ending
        self.unread = ()
        self.messages.append(turn.message)
        self.turns += 1
        self.capped_turns += ending in ("length", "max_total_tokens")
        self.tool_calls += len(turn.calls) + bool(turn.malformed)

    def add_reply(self, reply: Reply, last_token: int, room: int) -> None:
        """`room` is what the transcript holds after the turn's `last_token`."""
        self.messages += reply.messages
        self.rewards.append(reply.reward)
        self.failed_tool_calls += reply.failed_calls
        if reply.terminated:
            self.finish_reason = self._turn_ending if self.task.world.environment is None else "terminated"
        elif self.turns >= self.task.max_turns and not reply.truncated:
            self.finish_reason = "max_turns"
        elif room == 0:
            self.finish_reason = "max_total_tokens"
        elif not self._encode(reply.messages, last_token, room):
            self.finish_reason = "reply_too_long"
        elif reply.truncated:
            self.finish_reason = "truncated"

    def fail(self, error: str) -> None:
        self.error = error
        self.finish_reason = "environment_error"

    def sample(self, actions: Ids) -> Sample:
        """Without the last reply, which a scorer that reads the last message would take for the answer."""
        own = [index for index, message in enumerate(self.messages) if message["role"] == "assistant"]
        messages = self.messages[: own[-1] + 1] if own else []
        assert self.finish_reason is not None
        return Sample(self.opening, as_text(PlayedTurns(messages)), actions, self.finish_reason, messages)

    def ending(self, sample: Sample, terms: dict[str, float]) -> Ending:
        """`terms` are the scorers'."""
        at_end = math.nan if self.error else self.task.scorers.total(terms) + (self.final_reward or 0.0)
        if self.task.has_environment:
            own = math.nan if self.error else sum(self.rewards) + (self.final_reward or 0.0)
            terms = {ENVIRONMENT_TERM: own} | terms
        info = EpisodeInfo(
            completion=sample.completion,
            finish_reason=sample.finish_reason,
            score=sum(self.rewards) + at_end,
            scores=terms,
            sample=sample,
            seed=self.seed,
            messages=self.whole,
            turns=self.turns,
            capped_turns=self.capped_turns,
            tool_calls=self.tool_calls,
            failed_tool_calls=self.failed_tool_calls,
        )
        if self.error:
            info["error"] = self.error
        if math.isnan(at_end):
            return Ending(0.0, False, info)
        return Ending(self.rewards[-1] + at_end, self.finish_reason != "truncated", info)

    def _encode(self, reply: Messages, last_token: int, room: int) -> bool:
        """Sets `unread`, unless that would leave no room for another action."""
        if sum(len(content_text(each.get("content"))) for each in reply) > room * MOST_CHARACTERS_PER_TOKEN:
            return False
        self._history, ids = self.task.turn_format.extend(self._history, self._turn, last_token, reply)
        self.unread = ids if len(ids) < room else ()
        return bool(self.unread)
