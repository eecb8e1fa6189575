"""What each side is asked to do, and how it talks to the script that times it. It imports nothing a peer may lack."""

import json
import resource
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
THREADS = 2
MINIBATCH = 16
MARK = "@side "
# The case `real`. Its answers have 10 to 500 tokens, with a median of 40.
REAL_PROMPTS = [100, 400, 800, 1500]
REAL_ANSWERS = [round(10 * 50 ** ((13 * row % 32 / 31) ** 1.5)) for row in range(32)]


@dataclass(frozen=True)
class Workload:
    """By default, the standard workload. A `group_size` above 1 means GRPO, with one optimiser step.

    :param batches: the distinct prompts of each iteration
    :param shared_scorer: ask the timing script for rewards, so that all sides have the very same scorer
    :param half_flat: the reward is `half_flat`
    :param lengths: each episode is made to end at its own length, the reward is `checksum`, and textenv chooses its
        own micro-batches
    :param trl: settings of TRL's `GRPOConfig` that suit this work
    :param turns: the name of a work in turns.py
    """

    batches: list[list[str]]
    model: str = "distilbert/distilgpt2"
    group_size: int = 1
    new_tokens: int = 20
    epochs: int = 2
    kl_coef: float = 0.05
    learning_rate: float = 1e-5
    gae_lambda: float = 0.95
    lora_rank: int | None = None
    trainable_blocks: int | None = None
    shared_scorer: bool = False
    half_flat: bool = False
    lengths: list[int] | None = None
    trl: dict[str, Any] | None = None
    turns: str | None = None
    seed: int = 0

    @property
    def episodes(self) -> int:
        return len(self.batches[0]) * self.group_size


class Turns:
    """A side's end of the pipe. The clock runs from `begin` to `end`; between turns the side sleeps."""

    def __init__(self) -> None:
        import torch

        torch.set_num_threads(THREADS)
        self.work = Workload(**json.loads(sys.stdin.readline()))
        self._start = 0.0

    def __iter__(self) -> Iterator[list[str]]:
        for prompts in self.work.batches:
            self.begin()
            yield prompts

    def begin(self) -> None:
        _send(ready=True)
        if not sys.stdin.readline():
            sys.exit()
        self._start = time.perf_counter()

    def end(self, tokens: int, **more: float) -> None:
        seconds = time.perf_counter() - self._start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        _send(
            seconds=seconds,
            tokens=tokens,
            peak_mib=peak / 2 ** (20 if sys.platform == "darwin" else 10),
            **more,
        )


def own_scorer(work: Workload) -> Callable[[list[str], list[str]], list[float]] | None:
    """None for the sentiment model, which each side loads in its own way."""
    if work.lengths:
        return checksum
    if work.half_flat:
        return half_flat
    return shared_scorer if work.shared_scorer else None


def shared_scorer(prompts: list[str], completions: list[str]) -> list[float]:
    _send(completions=completions)
    return json.loads(sys.stdin.readline())


def checksum(prompts: list[str], completions: list[str]) -> list[float]:
    """Costs nothing, and differs within every group."""
    return [sum(text.encode()) % 97 / 97 for text in completions]


def half_flat(prompts: list[str], completions: list[str]) -> list[float]:
    """0 or 1, whatever the text. Every second group gets only 0, as a problem does that is never solved."""
    groups = list(dict.fromkeys(prompts))
    return [float(groups.index(prompt) % 2 and row % 2) for row, prompt in enumerate(prompts)]


def _send(**message: Any) -> None:
    print("\n" + MARK + json.dumps(message), flush=True)
