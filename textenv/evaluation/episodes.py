"""`episodes.jsonl`: a sample of each rollout's episodes, token by token."""

import base64
import io
import json
import math
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from textenv.config.keys import redact
from textenv.core.episode import Episode
from textenv.core.transcript import Transcript, shared_length
from textenv.data.images import Image, image_parts
from textenv.errors import require
from textenv.lm.loading import Tokenizer
from textenv.rollouts.metrics import shortened
from textenv.scorers.text import as_text

FORMAT_VERSION = 2
# Characters. Tokens are bounded by the model's context, but a reply that it never read can be of any size.
LONGEST_TEXT, LONGEST_CONVERSATION = 10_000, 200_000
FORK_TOKENS = 12
MOST_THUMBNAILS, THUMBNAIL_PIXELS = 4, 96
_LINE_START = re.compile(rb'\{"format": *(\d+), *"rollout": *\d+, *"timesteps": *(\d+),')
# A character takes at most 4 bytes, and so at most 4 tokens.
_TOKENS_PER_CHARACTER = 4

StoredEpisode = dict[str, Any]


def choose(scores: Sequence[float], count: int, group_size: int, seed: int) -> dict[int, str]:
    """Returns the rows to keep, each with why: `count` from groups drawn at random, and the best and the worst."""
    groups = np.arange(len(scores)).reshape(-1, group_size)
    drawn = np.random.default_rng(seed).permutation(groups).flatten()[:count]
    kept = dict.fromkeys(drawn.tolist(), "sample")
    # Of equal scores, one that was drawn is taken.
    if scored := [row for row in (*kept, *range(len(scores))) if not math.isnan(scores[row])]:
        kept[min(scored, key=scores.__getitem__)] = "worst"
        kept[max(scored, key=scores.__getitem__)] = "best"
    return dict(sorted(kept.items()))


def score_of(episode: Episode) -> float:
    """Returns the env's score or, where it has no scorer, the reward from its wrappers."""
    return float(episode.info["score"] if episode.info.get("scores") else sum(episode.rewards))


def summary(episode: Episode, prompt: str | list[dict[str, Any]], text: str) -> StoredEpisode:
    """Returns an episode's texts and how it ended, as `episodes.jsonl` and `samples.jsonl` both store them."""
    info = episode.info
    chat = None if isinstance(prompt, str) else [*prompt, {"role": "assistant", "content": text}]
    messages = info.get("messages", chat)
    return {
        "task": info.get("task"),
        "prompt": shortened(as_text(prompt), LONGEST_TEXT),
        "text": text,
        "messages": messages and bounded_messages(messages),
        "finish_reason": info.get("finish_reason", "truncated"),
        "error": shortened(redact(info["error"]), LONGEST_TEXT) if "error" in info else None,
    }


def describe(episode: Episode, tokenizer: Tokenizer, advantages: torch.Tensor | None) -> StoredEpisode:
    """Returns one episode as it is stored. Each list has an item for each token, null where the env wrote."""
    transcripts, info = episode.transcripts, episode.info
    stored = tokens_of(tokenizer, transcripts)

    def by_token(values: Iterable[float]) -> list[float | None]:
        numbers = iter(values)
        return [_number(next(numbers)) if is_action else None for is_action in stored["is_action"]]

    prompt = info["sample"].prompt.content if "sample" in info else _decode(tokenizer, transcripts[0].prompt)
    text = info.get("completion", _decode(tokenizer, transcripts[-1].completion))
    return {
        "group": episode.group,
        **summary(episode, prompt, text),
        **thumbnails(info.get("messages", prompt)),
        "score": _number(score_of(episode)),
        "scores": {name: _number(term) for name, term in info.get("scores", {}).items()},
        "reward": _number(sum(episode.rewards)),
        **stored,
        "log_probs": by_token(episode.log_probs),
        "kl": by_token(info["log_ratios"]) if "log_ratios" in info else None,
        "values": by_token(episode.values) if episode.values else None,
        "advantages": None if advantages is None else by_token(advantages.tolist()),
        "rewards": by_token(episode.rewards),
    }


def thumbnails(content: str | Sequence[Mapping[str, Any]]) -> dict[str, list[str]]:
    """Returns a chat's first images as small data URLs under "images", or nothing if it has none."""
    parts = [] if isinstance(content, str) else image_parts(content)
    urls = []
    for image in [part["image"] for part in parts if isinstance(part.get("image"), Image)][:MOST_THUMBNAILS]:
        picture, file = image.open().convert("RGB"), io.BytesIO()
        picture.thumbnail((THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
        picture.save(file, "JPEG")
        urls.append(f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}")
    return {"images": urls} if urls else {}


def tokens_of(tokenizer: Tokenizer, transcripts: Sequence[Transcript]) -> dict[str, list[Any]]:
    """Returns the tokens of an episode's segments, one segment after another, and where each starts.

    The first prompt is left out, and so is the start that a later segment shares with an earlier one, its `parent`.
    `offset` counts the tokens that are left out, and `after` is how their text ends.
    """
    stored: dict[str, list[Any]] = {"tokens": [], "is_action": [], "segments": []}
    for index, transcript in enumerate(transcripts):
        shared = [shared_length(earlier.ids, transcript.prompt) for earlier in transcripts[:index]]
        offset = max(shared, default=len(transcript.prompt))
        # The earliest with that start, which is the one that stores its end.
        parent = shared.index(offset) if any(shared) else None
        after = _decode(tokenizer, transcript.ids[:offset][-FORK_TOKENS:]) if any(shared) else None
        start = len(stored["tokens"])
        stored["segments"].append({"start": start, "parent": parent, "offset": offset, "after": after})
        stored["tokens"] += token_texts(tokenizer, transcript.ids, offset)
        sampled = set(transcript.actions)
        stored["is_action"] += [position in sampled for position in range(offset, len(transcript.ids))]
    return stored


def token_texts(tokenizer: Tokenizer, ids: Sequence[int], start: int) -> list[str]:
    """Returns what each token from `start` adds to the text. A character of several tokens goes to the last."""
    texts = []
    # Each is decoded behind the text before it, or its leading space could be dropped.
    context, written = max(0, start - 1), start
    for end in range(start + 1, len(ids) + 1):
        text = _decode(tokenizer, ids[context:end])[len(_decode(tokenizer, ids[context:written])) :]
        can_wait = end - written < _TOKENS_PER_CHARACTER and end < len(ids)
        if text.endswith("\ufffd") and can_wait:
            texts.append("")
        else:
            texts.append(text)
            context, written = written, end
    return texts


def bounded_messages(messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Cuts a conversation to a size that can be stored. A message that is too large keeps its role and its ends."""
    kept: list[Mapping[str, Any]] = []
    room = LONGEST_CONVERSATION
    for message in messages:
        if room <= 0:
            return [*kept, {"role": "note", "content": f"[{len(messages) - len(kept):,} messages left out]"}]
        size = len(json.dumps(message, default=str, ensure_ascii=False, skipkeys=True))
        if size > LONGEST_TEXT:
            names = {key: shortened(str(message[key]), 100) for key in ("role", "name") if key in message}
            message = names | {"content": shortened(as_text([message]), LONGEST_TEXT)}
        kept.append(message)
        room -= min(size, LONGEST_TEXT)
    return kept


@dataclass(frozen=True)
class EpisodeFile:
    """Lines are in the order of their `timesteps`. Only those that are asked for are parsed."""

    path: Path

    def append(self, rollout: int, timesteps: int, episodes: Iterable[StoredEpisode]) -> None:
        start = {"format": FORMAT_VERSION, "rollout": rollout, "timesteps": timesteps}
        with self.path.open("a", encoding="utf-8") as file:
            for each in episodes:
                print(json.dumps(start | each, separators=(",", ":"), default=str, skipkeys=True), file=file)

    def read(self, timesteps: Collection[int]) -> dict[int, list[StoredEpisode]]:
        """Returns the episodes of the rollouts that ended at these `timesteps`, but for any that are damaged."""
        found: dict[int, list[StoredEpisode]] = {}
        for step, line, _ in self._lines():
            # A tool's arguments may hold NaN, which a browser's JSON does not.
            if step in timesteps and (episode := json_object(line, parse_constant=str)):
                found.setdefault(step, []).append(episode)
        return found

    def rewind(self, timesteps: int) -> None:
        """Removes the later episodes, and a line that a kill cut off."""
        if self.path.is_file():
            ends = [end for step, _, end in self._lines() if step <= timesteps]
            os.truncate(self.path, max(ends, default=0))

    def _lines(self) -> Iterator[tuple[int, bytes, int]]:
        """Yields each whole line, with its timesteps and where it ends."""
        if not self.path.is_file():
            return
        with self.path.open("rb") as file:
            for line in file:
                if (found := _LINE_START.match(line)) and line.endswith(b"\n"):
                    require(
                        int(found[1]) <= FORMAT_VERSION, f"{self.path} has a newer format. Upgrade textenv."
                    )
                    yield int(found[2]), line, file.tell()


def json_object(text: bytes, **options: Any) -> dict[str, Any]:
    """Parses a JSON object. A damaged one gives an empty dict."""
    try:
        value = json.loads(text, **options)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _decode(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    return str(tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))


def _number(value: float) -> float | None:
    return float(f"{value:.5g}") if math.isfinite(value) else None
