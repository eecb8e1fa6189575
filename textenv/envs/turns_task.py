"""The task of `TextGen-Turns-v0`: a conversation with an environment, with tools, or with both."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from textenv.core.processor import settings_of
from textenv.core.transcript import Ids
from textenv.data import Prompt, PromptSource
from textenv.data.prompts import load_rows
from textenv.envs.task import MOST_TOKENS, Split, Task, check_limit, choose_split
from textenv.errors import require, require_choice, require_positive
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
    fixed_options: tuple[str, ...] = ("max_prompt_tokens", "truncate_prompts")

    def __init__(
        self,
        *,
        tokenizer: TokenizerSource = "HuggingFaceTB/SmolLM2-135M-Instruct",
        environment: Factory | None = None,
        tools: Sequence[Tool | Callable[..., Any]] = (),
        environment_factory: Factory | Mapping[str, Factory] | None = None,
        prompts: PromptSource | None = None,
        system_prompt: str | None = None,
        max_new_tokens: int = 256,
        max_turns: int = 8,
        max_total_tokens: int | None = None,
        environment_timeout: float | None = 300.0,
        tool_timeout: float | None = 60.0,
        on_error: Literal["stop", "skip"] = "stop",
        workers: Literal["caller", "threads"] = "caller",
        **options: Any,
    ) -> None:
        check_limit("max_new_tokens", max_new_tokens)
        check_limit("max_turns", max_turns)
        check_limit("max_turns * max_new_tokens", max_turns * max_new_tokens)
        require_positive(environment_timeout=environment_timeout, tool_timeout=tool_timeout)
        require_choice("on_error", on_error, ("stop", "skip"))
        require_choice("workers", workers, ("caller", "threads"))
        require(isinstance(tools, list | tuple), f"tools is a list, such as [calculator], not {tools!r:.80}.")
        require(None in (environment, environment_factory), "Pass `environment` or a factory, not both.")
        factories: Any = environment_factory or {}
        factories = factories if isinstance(factories, Mapping) else {None: factories}
        for each in filter(None, [*factories.values(), environment]):
            require(callable(each), "Each row needs its own environment, so pass a class or a function.")
        self.has_environment |= bool(environment or factories)
        self.has_tools |= bool(tools or factories)
        require(self.has_environment or tools, "Pass an `environment`, `tools` or an `environment_factory`.")
        tokenizer = load_tokenizer(tokenizer)
        self.spec = EnvironmentSpec(
            environment,
            factories,
            by_name(tools),
            environment_timeout,
            tool_timeout,
            uses_threads=workers == "threads",
            reads_images=bool(settings_of(tokenizer)),
        )
        self.on_error = on_error
        self.system_prompt = system_prompt
        self.max_turns = max_turns
        self.extra_scorer_arguments = ("environments",) if environment or factories else ()
        require(tokenizer.chat_template, "Turns need a chat model, or a tokenizer.chat_template of your own.")
        self._limit_is_own = max_total_tokens is not None
        if max_total_tokens is None:
            enough = max_turns * max_new_tokens + READING_ROOM
            max_total_tokens = min(enough, tokenizer.model_max_length, MOST_TOKENS)
        check_limit("max_total_tokens", max_total_tokens)
        self.max_total_tokens = max_total_tokens
        super().__init__(
            tokenizer=tokenizer,
            prompts=prompts,
            max_new_tokens=max_new_tokens,
            max_prompt_tokens=max_total_tokens,
            **options,
        )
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
                not self._limit_is_own,
                f"max_total_tokens={self.max_total_tokens} is more than the model's context of {context} tokens.",
            )
            self.max_total_tokens = int(context)
        super().check_fits(self.max_total_tokens - 1)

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
