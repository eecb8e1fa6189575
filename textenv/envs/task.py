"""What an env id stands for: prompts, scorers and limits. The single and the vector env both play a task."""

import copy
import dataclasses
import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self, get_args

import numpy as np

from textenv.config.options import Configurable, option
from textenv.core.batching import batched
from textenv.core.encoding import added_around
from textenv.core.processor import with_options
from textenv.core.prompt_format import PromptFormat
from textenv.core.stop_rules import Sample, StopRules, token_ids
from textenv.core.transcript import Ids
from textenv.data import Prompt, PromptSource, load_prompts
from textenv.data.splits import Split as Split
from textenv.data.splits import choose_split
from textenv.errors import InputError, require, require_choice
from textenv.lm.loading import Tokenizer, TokenizerSource, load_config, load_tokenizer, stop_ids_of
from textenv.scorers.judge import Judge
from textenv.scorers.weighted import Scorers, ScorerWeights, WeightedScorers
from textenv.turns.session import SEEDS as SEEDS

# Leaves room for prompts that are set through `reset`.
MIN_PROMPT_ROOM = 64
# Of a prompt, and of a completion. Every observation is as wide as both, and many tokenizers set no limit.
MOST_TOKENS = 2**20
# Prompts in one call of the tokenizer, which holds over 100 bytes for each token until it returns.
ENCODE_BATCH_SIZE = 256
# Validation draws its seeds from here, above those of training and of the test split.
VALIDATION_SEEDS = 2 * SEEDS

PromptSampling = Literal["shuffled", "learnable"]


@dataclasses.dataclass(frozen=True, slots=True)
class SeededPrompt(Prompt):
    """Given to `reset`, it fixes the episode's seed too, so that two models can play the same episodes."""

    seed: int = 0


@dataclasses.dataclass(frozen=True, slots=True)
class MixedPrompt(Prompt):
    """A prompt of a mix: the name of its task, and that task's `own` prompt."""

    task: str = ""
    own: Any = None


class Task(Configurable):
    """Continue your own prompts, for your own scorer.

    :param tokenizer: a hub name, a folder, or a loaded tokenizer or processor
    :param prompts: a list, a file, a `datasets.Dataset` or `hf://datasets/OWNER/NAME/FILE`
    :param scorer: a function, or a list or dict of them. With none, reward comes only from wrappers.
    :param scorer_weights: a list or dict that weights several scorers
    :param max_new_tokens: the token budget of an episode, at most 2**20
    :param max_prompt_tokens: the longest prompt. By default, every prompt that fits the context.
    :param truncate_prompts: drop the start of longer prompts, instead of refusing them
    :param split: "train", "test" or "all", by the prompts' `split` column, or else a fixed tenth is "test".
        By default "train" if there is such a column, and "all" if not. A prompt in both is left out of "test".
    :param prompt_column: the column that holds the prompt, where that is not plain
    :param stop_tokens: ids or tokens that end an episode, besides the tokenizer's and the model's own
    :param stop_strings: texts that end an episode
    :param chat_template_kwargs: variables of the chat template, such as `enable_thinking`. A column of this
        name sets them for its row.
    :param processor_kwargs: options of a vision-language model's processor, such as `do_image_splitting`
    :param keep_special_tokens: leave special tokens, but for the one that stops it, in a completion's text
    :param prompt_sampling: "shuffled" plays each prompt once in a pass. "learnable" draws each by the variance of
        its recent scores, from a twentieth to five times as often as a new one.
    """

    # Read once, as the task is built. A task declares one again to change its default.
    tokenizer: TokenizerSource = option("distilbert/distilgpt2")
    scorer: Scorers | None = option(None)
    max_new_tokens: int = option(20)
    truncate_prompts: bool = option(False)
    stop_strings: Sequence[str] = option(())

    # True where running into the token budget is the normal end, and no sign of trouble.
    open_ended = False
    # Episodes in a row that are dealt the same prompt, unless `reset` is given a `group_size`.
    group_size = 1
    # Whether plain text is taken for a user's turn.
    is_chat = False
    # Whether the env writes between the model's tokens, and so marks those in `is_action`.
    has_turns = False
    # False where an environment makes each episode from a seed alone.
    has_rows = True
    # A mix's tasks, by name.
    tasks: dict[str, "Task"] = {}  # noqa: RUF012
    prompt_sampling: PromptSampling = "shuffled"
    # Goes before each chat that has none.
    system_prompt: str | None = None
    # What the scorers get besides the prompts' columns.
    extra_scorer_arguments: tuple[str, ...] = ()
    # The task's own judge of two texts, which self-play and evaluation use too.
    judge: Judge | None = None

    def __init__(
        self,
        *,
        prompts: PromptSource | None = None,
        scorer_weights: ScorerWeights | None = None,
        max_prompt_tokens: int | None = None,
        split: Split | None = None,
        prompt_column: str | None = None,
        stop_tokens: Sequence[int | str] = (),
        chat_template_kwargs: dict[str, Any] | None = None,
        processor_kwargs: dict[str, Any] | None = None,
        keep_special_tokens: bool = False,
        prompt_sampling: PromptSampling = "shuffled",
        **options: Any,
    ) -> None:
        if isinstance(options.get("stop_strings"), str):
            options["stop_strings"] = [options["stop_strings"]]
        super().__init__(**options)
        check_limit("max_new_tokens", self.max_new_tokens)
        if max_prompt_tokens is not None:
            check_limit("max_prompt_tokens", max_prompt_tokens)
        require(all(self.stop_strings), "stop_strings holds an empty string.")
        self._configure()

        self.is_held_out = split == "test"
        everything, chosen = self._read_prompts(prompts, prompt_column, split)
        self.scorers = self._build_scorers(scorer_weights)
        self.scorers.check_columns(everything, self.extra_scorer_arguments)
        tokenizer = with_options(load_tokenizer(self.tokenizer), processor_kwargs)
        self.prompt_format = PromptFormat(
            tokenizer, self.is_chat, self.system_prompt, chat_template_kwargs, _is_encoder_decoder(tokenizer)
        ).for_prompts(everything)
        self.prompt_format.warn_of_unused(everything)
        stop_ids, stops = _stop_ids(tokenizer, stop_tokens), tuple(self.stop_strings)
        self.rules = StopRules(tokenizer, self.max_new_tokens, stop_ids, stops, keep_special_tokens)

        # Sized and checked over every split, so that the splits have one observation space.
        encoded = self._prepare(everything)
        self.max_prompt_tokens = max_prompt_tokens or self._prompt_room(encoded)
        encoded = self._fit(everything, encoded)
        self.prompts = [everything[index] for index in chosen]
        self.prompt_ids = [encoded[index] for index in chosen]
        self.set_prompt_sampling(prompt_sampling)

    @property
    def width(self) -> int:
        """The most tokens in a context."""
        return self.max_prompt_tokens + (0 if self.has_turns else self.rules.max_new_tokens)

    @property
    def has_reward(self) -> bool:
        """Whether episodes get a score without any wrapper."""
        return bool(self.scorers.weights)

    def set_prompt_sampling(self, choice: PromptSampling) -> None:
        require_choice("prompt_sampling", choice, get_args(PromptSampling))
        require(
            choice == "shuffled" or (self.has_rows and self.has_reward),
            "prompt_sampling='learnable' needs `prompts`, and a score of the env's own. It reads no wrapper's.",
        )
        self.prompt_sampling = choice

    def draw_task(self, random: np.random.Generator) -> str:
        """Returns the name of the task that the next group plays. Only a mix has several."""
        return ""

    def fixed_episodes(self, count: int, first_seed: int | None = None) -> list[Prompt]:
        """Returns the prompts, or `count` episodes if there are none. With turns, each carries its seed.

        :param first_seed: by default the first of the task's split
        """
        if not self.has_turns:
            return self.prompts
        prompts = self.prompts if self.has_rows else self.prompts * count
        first_seed = SEEDS * self.is_held_out if first_seed is None else first_seed
        return [seeded(prompt, seed) for seed, prompt in enumerate(prompts, first_seed)]

    def set_aside(self, count: int) -> Self:
        """Moves `count` distinct prompts, the same in every run, to a copy of this task for validation."""
        if not self.has_rows:  # Validation has seeds of its own.
            return self
        # An environment's rows have no ids until it has read them.
        keys = [
            ids or json.dumps([prompt.content, prompt.fields], default=str)
            for prompt, ids in zip(self.prompts, self.prompt_ids, strict=True)
        ]
        distinct = list(dict.fromkeys(keys))
        most = len(distinct) - 1
        require(0 < count <= most, f"validation.n_prompts must be from 0 to {most}, not {count}.")
        chosen = {distinct[index] for index in np.random.default_rng(0).permutation(len(distinct))[:count]}
        aside = copy.copy(self)
        rows = list(zip(keys, self.prompts, self.prompt_ids, strict=True))
        for owner, wanted in ((aside, True), (self, False)):
            owner.prompts = [prompt for key, prompt, _ in rows if (key in chosen) == wanted]
            owner.prompt_ids = [ids for key, _, ids in rows if (key in chosen) == wanted]
        return aside

    def encode(self, prompts: Sequence[Prompt]) -> list[Ids]:
        return self._fit(prompts, self._tokenize(prompts))

    def eval_measures(self, sample: Sample) -> dict[str, float]:
        """Returns what to average besides the score. All samples give the same names. A NaN is left out."""
        return {}

    def set_encoder_decoder(self, is_encoder_decoder: bool) -> None:
        """Sets which kind of model plays, which a tokenizer does not always tell."""
        known = self.prompt_format
        self.prompt_format = dataclasses.replace(known, is_encoder_decoder=is_encoder_decoder)
        if self.prompt_format.around != known.around:
            self.prompt_ids = self.encode(self.prompts)

    def check_fits(self, room: float) -> None:
        """Refuses prompts that are longer than a model has `room` for."""
        for prompt, ids in zip(self.prompts, self.prompt_ids, strict=True):
            if len(ids) > room:
                raise InputError(
                    f"The prompt at {prompt.origin} is too long: {len(ids)} tokens, where the model has room "
                    f"for {room}. Set max_prompt_tokens={room} and truncate_prompts, or lower max_new_tokens."
                )

    def reward_versions(self) -> dict[str, int]:
        """Returns, for a checkpoint, the version of each built-in reward that has several."""
        return {}

    def resume_rewards(self, versions: Mapping[str, int]) -> None:
        """Goes on with the rewards of a checkpoint."""

    def _configure(self) -> None:
        """Checks the options, and makes whatever is needed to read the prompts."""

    def _prompt_room(self, encoded: Sequence[Ids]) -> int:
        """Returns the default `max_prompt_tokens`."""
        tokenizer, budget = self.rules.tokenizer, self.max_new_tokens
        room = tokenizer.model_max_length - budget
        require(room >= 1, f"max_new_tokens={budget} fills the context of {room + budget}.")
        longest = max(map(len, encoded))
        if not self.prompt_format.is_encoder_decoder:  # The model may yet turn out to be one.
            longest += len(added_around(tokenizer)[1])
        return min(room, max(MIN_PROMPT_ROOM, longest))

    def _read_prompts(
        self, prompts: PromptSource | None, column: str | None, split: Split | None
    ) -> tuple[list[Prompt], list[int]]:
        """Returns the prompts of every split, and the indices of this one's."""
        everything = self._load_prompts(prompts, column)
        return everything, choose_split(everything, split)

    def _load_prompts(self, source: PromptSource | None, column: str | None) -> list[Prompt]:
        """Returns the prompts as the model reads them. With no `source`, they are the task's own."""
        if source is None:
            raise InputError("This env has no prompts of its own. Pass `prompts`: a list or a file.")
        return load_prompts(source, column)

    def _build_scorers(self, weights: ScorerWeights | None) -> WeightedScorers:
        return WeightedScorers(self.scorer, weights)

    def _prepare(self, everything: Sequence[Prompt]) -> list[Ids]:
        """Returns the prompts' ids. It is called once the format and the rules exist."""
        return self._tokenize(everything)

    def _tokenize(self, prompts: Sequence[Prompt]) -> list[Ids]:
        interned: dict[int, int] = {}  # An int of its own takes 32 bytes, and a shared one none.
        return [
            tuple(map(interned.setdefault, ids, ids))
            for batch in batched(prompts, ENCODE_BATCH_SIZE)
            for ids in self.prompt_format.encode(batch)
        ]

    def _fit(self, prompts: Sequence[Prompt], encoded: list[Ids]) -> list[Ids]:
        limit = self.max_prompt_tokens
        long = [index for index, ids in enumerate(encoded) if len(ids) > limit]
        if long and not self.truncate_prompts:
            others = f" So are {len(long) - 1} more." if len(long) > 1 else ""
            raise InputError(
                f"The prompt at {prompts[long[0]].origin} is too long: {len(encoded[long[0]])} tokens, where "
                f"{limit} fit.{others} Set truncate_prompts, or if the model has room, raise max_prompt_tokens."
            )
        if long:
            warnings.warn(f"Cut {len(long)} of {len(prompts)} prompts to {limit} tokens.", stacklevel=2)
        for index in long:
            encoded[index] = self.prompt_format.shorten(prompts[index], encoded[index], limit)
        return encoded


def seeded(prompt: Prompt, seed: int) -> SeededPrompt:
    return SeededPrompt(prompt.text, prompt.messages, prompt.fields, prompt.origin, seed)


def check_limit(name: str, limit: object) -> None:
    if not isinstance(limit, int) or limit < 1:
        raise InputError(f"{name} must be a whole number of at least 1, not {limit!r}.")
    require(limit <= MOST_TOKENS, f"{name}={limit} is too large: an env holds at most {MOST_TOKENS:,}.")


def _is_encoder_decoder(tokenizer: Tokenizer) -> bool:
    """Asks the model that is stored beside it. Only a tokenizer that ends its texts is worth the look."""
    if not tokenizer.name_or_path or not added_around(tokenizer)[1]:
        return False
    try:
        return load_config(tokenizer.name_or_path).is_encoder_decoder
    except InputError:  # A tokenizer can be stored alone.
        return False


def _stop_ids(tokenizer: Tokenizer, stop_tokens: Sequence[int | str]) -> frozenset[int]:
    given = token_ids(tokenizer, [stop_tokens] if isinstance(stop_tokens, int | str) else stop_tokens, "stop")
    return frozenset([*stop_ids_of(tokenizer.name_or_path, tokenizer), *given])
