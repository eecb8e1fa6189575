"""The sampler that asks an engine. The engine writes a whole turn, which is then handed out token by token."""

import itertools
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from textenv.core.image_tokens import find_images
from textenv.core.stop_rules import StopRules
from textenv.core.transcript import Ids, Transcript
from textenv.errors import EngineError, require
from textenv.lm.model import LanguageModel
from textenv.sampling.distribution import Sampling
from textenv.sampling.protocol import Choices
from textenv.sampling.vllm import Completion, Server

# vLLM takes no more. The env ends a turn at any of them, so the others only cost the engine some time.
_STOP_STRINGS = 4
_MAX_TRIES = 20


@dataclass
class _Row:
    ids: list[int]
    turn_length: int
    is_paused: bool = False
    written: deque[tuple[int, float]] = field(default_factory=deque)


@dataclass
class EngineSampler:
    """Samples on a server. It is its own stream.

    :param max_length: of a transcript
    :param random: gives each request its seed
    """

    server: Server
    sampling: Sampling
    rules: StopRules
    max_length: int
    vocab_size: int
    random: np.random.Generator

    can_add_rows = True

    def load_weights(self, lm: LanguageModel, version: int) -> None:
        self.server.publish(lm, version)

    def start(self, transcripts: Sequence[Transcript]) -> Self:
        self._rows: list[_Row] = []
        self.add(transcripts)
        return self

    def add(self, transcripts: Sequence[Transcript]) -> None:
        self._rows += [_Row(list(each.ids), len(each.turn)) for each in transcripts]

    def choose(self, masks: np.ndarray | None) -> Choices:
        rows = [row for row in self._rows if not row.is_paused]
        tries = 0
        while waiting := [row for row in rows if not row.written]:
            if tries == _MAX_TRIES:
                raise EngineError(
                    f"The engine gave no usable token in {tries} tries. It aborts requests, or serves another "
                    f"model, with ids beyond our {self.vocab_size} tokens."
                )
            self._write_turns(waiting)
            tries += 1
        tokens, log_probs = zip(*(row.written.popleft() for row in rows), strict=True)
        return Choices(np.array(tokens), np.array(log_probs))

    def advance(self, rows: Sequence[int], new_ids: Sequence[Ids]) -> None:
        self._rows = [self._rows[row] for row in rows]
        for row, ids in zip(self._rows, new_ids, strict=True):
            row.ids += ids
            row.turn_length += 1
            if row.is_paused or len(ids) != 1:  # The engine wrote on without knowing of the reply.
                row.written.clear()
                row.turn_length = 0
            row.is_paused = not ids

    def short_samples(self, prompt: Ids, count: int, tokens: int) -> list[Completion]:
        """Samples the first few tokens of `count` answers."""
        request = self._request(prompt, 0, count, min(tokens, self.rules.max_new_tokens))
        return list(filter(None, self.server.complete([request], self.vocab_size)))

    def _write_turns(self, rows: Sequence[_Row]) -> None:
        """Samples the rest of each row's turn. Rows with the same ids share a request, and so its prefill."""
        groups: dict[tuple[Ids, int], list[_Row]] = defaultdict(list)
        for row in rows:
            groups[tuple(row.ids), row.turn_length].append(row)
        requests = [self._request(*key, len(each), self.rules.max_new_tokens) for key, each in groups.items()]
        completions = self.server.complete(requests, self.vocab_size)
        for row, completion in zip(itertools.chain(*groups.values()), completions, strict=True):
            row.written.extend(completion)

    def _request(self, ids: Ids, turn_length: int, count: int, max_turn_length: int) -> dict[str, Any]:
        """Builds a request with every setting in it, since the server has defaults of its own."""
        require(not find_images(ids), "An engine cannot be given images. Leave `engine` unset.")
        max_tokens = max(1, min(max_turn_length - turn_length, self.max_length - len(ids)))
        return {
            "prompt": ids,
            "n": count,
            "seed": int(self.random.integers(2**62)),
            "max_tokens": max_tokens,
            "min_tokens": min(max(0, self.sampling.min_new_tokens - turn_length), max_tokens),
            "temperature": self.sampling.temperature,
            "top_k": self.sampling.top_k or 0,
            "top_p": self.sampling.top_p,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "ignore_eos": True,
            "stop_token_ids": sorted(self.rules.stop_ids),
            "stop": self.rules.stop_strings[:_STOP_STRINGS],
        }
