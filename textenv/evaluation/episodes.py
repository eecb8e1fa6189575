"""`episodes.jsonl`: a sample of each rollout's episodes, token by token."""

import bisect
import json
import math
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from textenv.core.transcript import Transcript
from textenv.errors import require
from textenv.lm.loading import Tokenizer
from textenv.rollouts.rollout import Rollout
from textenv.scorers.text import as_text

FORMAT_VERSION = 1
_LINE_START = re.compile(rb'\{"format": *(\d+), *"rollout": *\d+, *"timesteps": *(\d+),')
# A character takes at most 4 bytes, and so at most 4 tokens.
_TOKENS_PER_CHARACTER = 4

Episode = dict[str, Any]


def choose(scores: Sequence[float], count: int, group_size: int, seed: int) -> dict[int, str]:
    """Rows, and why each is kept: `count` from groups drawn at random, and the best and the worst."""
    groups = np.arange(len(scores)).reshape(-1, group_size)
    drawn = np.random.default_rng(seed).permutation(groups).flatten()[:count]
    kept = dict.fromkeys(drawn.tolist(), "sample")
    # Of equal scores, one that was drawn is taken.
    if scored := [row for row in (*kept, *range(len(scores))) if not math.isnan(scores[row])]:
        kept[min(scored, key=scores.__getitem__)] = "worst"
        kept[max(scored, key=scores.__getitem__)] = "best"
    return dict(sorted(kept.items()))


def score_of(rollout: Rollout, row: int) -> float:
    """The env's score or, where it has no scorer, the reward from its wrappers."""
    info = rollout.infos[row]
    return float(info["score"] if info.get("scores") else rollout.task_returns[row])


def describe(
    rollout: Rollout, row: int, tokenizer: Tokenizer, has_values: bool, advantages: torch.Tensor | None
) -> Episode:
    """Each list has an item for every token after the prompt. Its numbers are null where the env wrote."""
    transcript, info = rollout.episodes[row], rollout.infos[row]
    start = len(transcript.prompt)
    sampled = set(transcript.actions)
    is_action = [position in sampled for position in range(start, len(transcript.ids))]

    def by_token(values: torch.Tensor | np.ndarray) -> list[float | None]:
        numbers = iter(values[: len(sampled)].tolist())
        return [_number(next(numbers)) if chosen else None for chosen in is_action]

    content = info["sample"].prompt.content if "sample" in info else _decode(tokenizer, transcript.prompt)
    text = info.get("completion", _decode(tokenizer, transcript.completion))
    chat = None if isinstance(content, str) else [*content, {"role": "assistant", "content": text}]
    return {
        "prompt": as_text(content),
        "text": text,
        "messages": info.get("messages", chat),
        "score": _number(score_of(rollout, row)),
        "scores": {name: _number(term) for name, term in info.get("scores", {}).items()},
        "reward": _number(rollout.task_returns[row].item()),
        "finish_reason": info.get("finish_reason", "truncated"),
        "tokens": token_texts(tokenizer, transcript),
        "is_action": is_action,
        "log_probs": by_token(rollout.log_probs[row]),
        "kl": by_token(info["log_ratios"]) if "log_ratios" in info else None,
        "values": by_token(rollout.values[row]) if has_values else None,
        "advantages": None if advantages is None else by_token(advantages),
        "rewards": by_token(rollout.rewards[row] - rollout.kl_rewards[row]),
    }


def token_texts(tokenizer: Tokenizer, transcript: Transcript) -> list[str]:
    """What each token after the prompt adds to the text. A character of several tokens goes to the last."""

    def decode(start: int, end: int) -> str:
        return _decode(tokenizer, transcript.ids[start:end])

    texts = []
    # Each is decoded behind the text before it, or its leading space could be dropped.
    written = len(transcript.prompt)
    context = max(0, written - 1)
    for end in range(written + 1, len(transcript.ids) + 1):
        text = decode(context, end)[len(decode(context, written)) :]
        can_wait = end - written < _TOKENS_PER_CHARACTER and end < len(transcript.ids)
        if text.endswith("\ufffd") and can_wait:
            texts.append("")
        else:
            texts.append(text)
            context, written = written, end
    return texts


class EpisodeFile:
    """Lines are in the order of their `timesteps`, so a rollout is found without reading the others."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, rollout: int, timesteps: int, episodes: Iterable[Episode]) -> None:
        start = {"format": FORMAT_VERSION, "rollout": rollout, "timesteps": timesteps}
        lines = [json.dumps(start | episode, separators=(",", ":"), default=str) for episode in episodes]
        with self.path.open("a", encoding="utf-8") as file:
            file.write("".join(f"{line}\n" for line in lines))

    def read(self, timesteps: int) -> list[Episode]:
        """Those of the rollout that ended at `timesteps`, but for any that are damaged."""
        if not self.path.is_file():
            return []
        with self.path.open("rb") as file:
            start, end = self._offset(file, timesteps), self._offset(file, timesteps + 1)
            file.seek(start)
            lines = file.read(end - start).splitlines()
        return [episode for line in lines if _LINE_START.match(line) and (episode := json_object(line))]

    def rewind(self, timesteps: int) -> None:
        """Forgets the later episodes, and a line that a kill cut off."""
        if self.path.is_file():
            with self.path.open("r+b") as file:
                file.truncate(self._offset(file, timesteps + 1))

    def _offset(self, file: BinaryIO, timesteps: int) -> int:
        """Where the first line with at least `timesteps` starts, or else where the whole lines end."""

        def line_from(position: int) -> tuple[int, int]:
            file.seek(max(position - 1, 0))
            if position and not file.readline().endswith(b"\n"):
                return sys.maxsize, position
            while True:
                start = file.tell()
                line = file.readline()
                if not line.endswith(b"\n"):
                    return sys.maxsize, start
                if found := _LINE_START.match(line):
                    version = int(found[1])
                    require(
                        version <= FORMAT_VERSION,
                        f"{self.path} has the newer format {version}. Upgrade textenv.",
                    )
                    return int(found[2]), start

        positions = range(self.path.stat().st_size)
        return line_from(bisect.bisect_left(positions, timesteps, key=lambda each: line_from(each)[0]))[1]


def json_object(text: bytes) -> dict[str, Any]:
    """Empty if it is damaged."""
    try:
        value = json.loads(text)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _decode(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    return str(tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))


def _number(value: float) -> float | None:
    return float(f"{value:.5g}") if math.isfinite(value) else None
