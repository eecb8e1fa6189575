"""Models, texts and envs of a given size, all made up on the spot."""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from textenv.agents import GRPO, LoRA

END = "<|endoftext|>"
GROUP_SIZE = 8
LORA_RANK = 8
KL_COEF = 0.05
LEARNING_RATE = 1e-5


class Shape(NamedTuple):
    """The fields of a `Qwen2Config`."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    tie_word_embeddings: bool
    initializer_range: float = 0.02


class Sizes(NamedTuple):
    small: Shape
    large: Shape
    episodes: int
    prompt_tokens: int
    new_tokens: int
    micro_batch_size: int
    timed_rounds: int
    real_lengths_divisor: int = 1


REAL = Sizes(
    Shape(151_936, 896, 4864, 24, 14, 2, True),
    Shape(152_064, 3584, 18_944, 28, 28, 4, False),
    episodes=64,
    prompt_tokens=128,
    new_tokens=256,
    micro_batch_size=8,
    timed_rounds=2,
)
TINY = Sizes(
    Shape(200, 64, 64, 2, 4, 2, True, 0.05),
    Shape(200, 64, 128, 2, 4, 1, False, 0.05),
    episodes=8,
    prompt_tokens=6,
    new_tokens=3,
    micro_batch_size=8,
    timed_rounds=1,
    real_lengths_divisor=100,
)


class Finding(NamedTuple):
    """A check, if it has a `limit`, and else a measurement."""

    what: str
    value: float
    limit: float | None = None

    @property
    def is_fine(self) -> bool:
        return self.limit is None or self.value <= self.limit


class Skipped(Exception):
    """This machine lacks what a trial needs."""


@dataclass
class Bench:
    device: torch.device
    sizes: Sizes

    @functools.cached_property
    def tokenizer(self) -> transformers.PreTrainedTokenizerBase:
        words = {f"w{index}": index for index in range(1, self.sizes.small.vocab_size)}
        core = Tokenizer(models.WordLevel({END: 0} | words, unk_token=END))
        core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=core, eos_token=END, pad_token=END, padding_side="left"
        )

    def model(self, shape: Shape | None = None, dtype: torch.dtype = torch.float32) -> Any:
        """Every call gives the same weights."""
        fields: dict[str, Any] = (shape or self.sizes.small)._asdict()
        config = transformers.Qwen2Config(**fields, eos_token_id=0, pad_token_id=0, bos_token_id=None)
        torch.manual_seed(0)
        with self.device:
            return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()

    def prompts(self, count: int, lengths: Sequence[int] = ()) -> list[str]:
        random = np.random.default_rng(0)
        sizes = np.resize(lengths or self.sizes.prompt_tokens, count)
        rows = [random.integers(1, len(self.tokenizer), size) for size in sizes]
        return [" ".join(f"w{token}" for token in row) for row in rows]

    def envs(self, episodes: int, new_tokens: int, prompt_tokens: int = 0) -> Any:
        return gym.make_vec(
            "TextGen-v0",
            episodes,
            tokenizer=self.tokenizer,
            prompts=self.prompts(episodes),
            split="all",
            scorer=mean_id,
            max_prompt_tokens=prompt_tokens or self.sizes.prompt_tokens,
            max_new_tokens=new_tokens,
        )

    def grpo(
        self, model: Any, episodes: int, micro_batch_size: int | None, envs: Any = None, **options: Any
    ) -> GRPO:
        """With LoRA, and one optimiser step for each rollout."""
        return GRPO(
            model,
            envs or self.envs(episodes, self.sizes.new_tokens),
            group_size=GROUP_SIZE,
            batch_size=episodes,
            micro_batch_size=micro_batch_size,
            lora=LoRA(LORA_RANK),
            kl_coef=KL_COEF,
            learning_rate=LEARNING_RATE,
            device=str(self.device),
            seed=0,
            **options,
        )


Trial = Callable[[Bench], list[Finding]]


def mean_id(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A reward that costs nothing, and differs within every group."""
    return [float(np.log1p(ids).mean()) for ids in completion_ids]


def needs(library: str) -> None:
    if importlib.util.find_spec(library) is None:
        raise Skipped(f"{library} is not installed")
