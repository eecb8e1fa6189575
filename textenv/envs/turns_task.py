"""The task of `TextGen-Turns-v0`: a conversation with an environment, with tools, or with both."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from textenv.config.options import option
from textenv.core.processor import settings_of
from textenv.core.transcript import Ids
from textenv.data import Prompt, PromptSource
from textenv.data.prompts import load_rows
from textenv.data.splits import Split, choose_split
from textenv.envs.task import MOST_TOKENS, Task, check_limit
from textenv.errors import require
from textenv.lm.loading import TokenizerSource, load_tokenizer
from textenv.turns.session import EnvironmentSpec, Factory
from textenv.turns.tools import Tool, by_name
from textenv.turns.turn_format import TurnFormat, answer_format

# The default room for the first messages and all the replies.
READING_ROOM = 2048
# The name of the environment's own rewards among the terms of a score.
ENVIRONMENT_TERM = "environment"
_ROUTING = "With a dict of factories, each row of `prompts` names one of its keys in an `environment` column."


class TurnsTask(Task):
    """Talk to your own environment or tools, over several turns.

    :param environment: a class or function that makes an environment: `reset(*, seed, options)` returns
        `(text, info)`, and `step(text)` returns `(text, reward, terminated, truncated, info)`
    :param tools: functions with type hints and docstrings. Without an environment, a turn with no call is the last.
    :param environment_factory: one of TRL's environments, whose public methods are tools, or a dict of them
    :param prompts: needed only with tools alone. An environment's `reset` gets each row.
    :param system_prompt: goes before each conversation that has none
    :param max_new_tokens: the token budget of a turn
    :param max_turns: the most turns in an episode
    :param max_total_tokens: the longest context. By default, every turn's budget and 2,048 more, within the
        model's context.
    :param environment_timeout: seconds that one call of an environment may take; None waits for ever
    :param tool_timeout: seconds after which the model is told that a tool gave no answer
    :param on_error: when an environment fails, "stop" the run, or "skip" that episode and count it
    :param workers: plain tools and environment methods run one at a time on the thread of the "caller", or side
        by side in "threads", one for each row, for slow code that is safe in threads. Async ones always overlap.
    """

    is_chat = True
    has_turns = True
    # Whether the user's own code opens the episodes, and pays rewards of its own.
    has_environment = False
    has_tools = False
    max_total_tokens: int
    fixed_options: tuple[str, ...] = ("max_prompt_tokens", "truncate_prompts")

    tokenizer: TokenizerSource = option("HuggingFaceTB/SmolLM2-135M-Instruct")
    environment: Factory | None = option(None)
    tools: Sequence[Tool | Callable[..., Any]] = option(())
    environment_factory: Factory | Mapping[str, Factory] | None = option(None)
    system_prompt: str | None = option(None)
    max_new_tokens: int = option(256)
    max_turns: int = option(8)
    environment_timeout: float | None = option(300.0, gt=0)
    tool_timeout: float | None = option(60.0, gt=0)
    on_error: Literal["stop", "skip"] = option("stop")
    workers: Literal["caller", "threads"] = option("caller")

    def __init__(self, *, max_total_tokens: int | None = None, **options: Any) -> None:
        self._own_limit = max_total_tokens
        super().__init__(max_prompt_tokens=None, **options)
        taken = self.has_environment and ENVIRONMENT_TERM in self.scorers.weights
        require(not taken, f"{ENVIRONMENT_TERM!r} names the environment's own rewards. Rename the scorer.")

    @property
    def has_reward(self) -> bool:
        return self.has_environment or super().has_reward

    def encode(self, prompts: Sequence[Prompt]) -> list[Ids]:
        """Encodes whole openings, and refuses those that leave no room for a turn."""
        encoded = self.prompt_format.encode(prompts)
        for prompt, ids in zip(prompts, encoded, strict=True):
            require(
                len(ids) < self.max_total_tokens,
                f"The first messages of {prompt.origin} are too long: {len(ids)} tokens, where the transcript "
                f"holds {self.max_total_tokens}. If the model has room, raise max_total_tokens.",
            )
        return encoded

    def set_encoder_decoder(self, is_encoder_decoder: bool) -> None:
        require(not is_encoder_decoder, "An encoder-decoder cannot play turns. Use a causal chat model.")

    def check_fits(self, room: float) -> None:
        context = room + self.rules.max_new_tokens
        if context < self.max_total_tokens:
            require(
                self._own_limit is None,
                f"max_total_tokens={self.max_total_tokens} is more than the model's context of {context} tokens.",
            )
            self.max_total_tokens = int(context)
        super().check_fits(self.max_total_tokens - 1)

    def _configure(self) -> None:
        check_limit("max_turns", self.max_turns)
        check_limit("max_turns * max_new_tokens", self.max_turns * self.max_new_tokens)
        factories: Any = self.environment_factory or {}
        require(not (self.environment and factories), "Pass `environment` or a factory, not both.")
        factories = factories if isinstance(factories, Mapping) else {None: factories}
        makers = list(filter(None, [*factories.values(), self.environment]))
        require(all(map(callable, makers)), "Each row makes its own environment. Pass a class or a function.")
        self.has_environment |= bool(makers)
        self.has_tools |= bool(self.tools or factories)
        require(
            self.has_environment or self.tools, "Pass an `environment`, `tools` or `environment_factory`."
        )
        self.extra_scorer_arguments = ("environments",) if makers else ()
        tokenizer = self.tokenizer = load_tokenizer(self.tokenizer)
        require(tokenizer.chat_template, "Turns need a chat model, or a tokenizer.chat_template of your own.")
        self.spec = EnvironmentSpec(
            self.environment,
            factories,
            by_name(self.tools),
            self.environment_timeout,
            self.tool_timeout,
            uses_threads=self.workers == "threads",
            reads_images=bool(settings_of(tokenizer)),
        )
        enough = min(self.max_turns * self.max_new_tokens + READING_ROOM, tokenizer.model_max_length)
        self.max_total_tokens = min(enough, MOST_TOKENS) if self._own_limit is None else self._own_limit
        check_limit("max_total_tokens", self.max_total_tokens)

    def _prompt_room(self, encoded: Sequence[Ids]) -> int:
        return self.max_total_tokens

    def _read_prompts(
        self, prompts: PromptSource | None, column: str | None, split: Split | None
    ) -> tuple[list[Prompt], list[int]]:
        self.has_rows = prompts is not None
        if not self.has_environment:
            return super()._read_prompts(prompts, column, split)
        require(self.has_rows or column is None, "prompt_column has no effect without `prompts`.")
        stand_in = Prompt(messages=[], origin="the environment")
        rows = [stand_in] if prompts is None else load_rows(prompts, column)
        for row in rows if self.spec.factories and None not in self.spec.factories else ():
            name = row.fields.get("environment")
            require(name in self.spec.factories, f"{row.origin} names the environment {name!r}. {_ROUTING}")
        if prompts is None:
            return rows, [0]
        # An environment reads every column, so rows with one prompt can still be different problems.
        problems = [
            Prompt(messages=[], fields=row.fields | {"prompt": row.content}, origin=row.origin)
            for row in rows
        ]
        return rows, choose_split(problems, split)

    def _prepare(self, everything: Sequence[Prompt]) -> list[Ids]:
        schemas = [tool.schema for tool in self.spec.tools.values()]
        if schemas:  # So that `generate` offers them too.
            variables = dict(self.prompt_format.chat_template_kwargs or {}) | {"tools": schemas}
            self.prompt_format = dataclasses.replace(self.prompt_format, chat_template_kwargs=variables)
        if self.has_tools:
            self.prompt_format = self.prompt_format.with_tools()
        # A base model does not know the template's end of turn for a stop token.
        stop_ids = {*self.rules.stop_ids, *answer_format(self.prompt_format, self.rules).stop_ids}
        self.rules = dataclasses.replace(self.rules, stop_ids=frozenset(stop_ids), max_turns=self.max_turns)
        self.turn_format = TurnFormat(self.prompt_format, self.rules, self.has_tools)
        if self.has_environment:  # Only its `reset` knows the first messages.
            return [()] * len(everything)
        return self.encode([self.turn_format.opening(prompt, schemas) for prompt in everything])
