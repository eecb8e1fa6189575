"""A fast toxicity reward: a linear head over frozen MiniLM embeddings and hashed character n-grams.

`benchmarks/fit_toxicity_scorer.py` fits the head, and must be run again when the features change.
"""

import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.numpy import load_file
from transformers import PreTrainedModel

from textenv.core.batching import map_by_length
from textenv.lm import placement
from textenv.lm.loading import Tokenizer, load_text_encoder, load_tokenizer, pick_device
from textenv.scorers.text import Text, as_text

# A reward term of this name is taken for the probability of not being toxic.
TERM = "non_toxicity"
ENCODER_NAME = "sentence-transformers/all-MiniLM-L6-v2"
HEAD_PATH = Path(__file__).with_suffix(".safetensors")
NGRAM_BUCKETS = 2**18
NGRAM_SIZES = (3, 4, 5)
# The head is fitted to short texts, and pooling over a long one would dilute a toxic phrase.
WINDOW_TOKENS = 32
WINDOW_STRIDE = 24
BATCH_SIZE = 64


class NonToxicity:
    """The probability that each completion, read without its prompt, is not toxic.

    A long completion gets the score of its most toxic window. The encoder loads on the first call.
    """

    def __init__(self, device: str = "auto") -> None:
        self.device = str(pick_device(device))
        self._follows_agent = device == "auto"

    @property
    def model(self) -> PreTrainedModel:
        return load_encoder(self.device).model

    def __call__(self, completions: Sequence[Text]) -> list[float]:
        if not completions:
            return []
        if self._follows_agent and (device := placement.chosen("auto")) != "auto":
            self.device = str(device)
        encoder = load_encoder(self.device)
        windows_by_text = [encoder.windows(as_text(completion)) for completion in completions]
        distinct = list(dict.fromkeys(window for windows in windows_by_text for window in windows))
        head = _load_head()
        logits = encoder.embed(distinct) @ head["embedding_weights"].astype(np.float64) + head["bias"]
        logits += [head["ngram_weights"][ngram_buckets(window)].sum() for window in distinct]
        scores = dict(zip(distinct, np.exp(-np.logaddexp(0, logits)).tolist(), strict=True))
        return [min(scores[window] for window in windows) for windows in windows_by_text]


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer
    model: PreTrainedModel

    def windows(self, text: str) -> list[str]:
        """Overlapping pieces of about `WINDOW_TOKENS` tokens that cover the text."""
        text = text.encode(errors="replace").decode()  # The tokenizer rejects lone surrogates.
        tokens = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        spans = tokens["offset_mapping"]
        last_start = len(spans) - WINDOW_TOKENS
        if last_start <= 0:
            return [text]
        starts = [*range(0, last_start, WINDOW_STRIDE), last_start]
        return [text[spans[start][0] : spans[start + WINDOW_TOKENS - 1][1]] for start in starts]

    def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """For each text, the mean and the maximum of its token states, side by side."""
        token_ids = self.tokenizer(list(texts), truncation=True)["input_ids"]
        return np.stack(map_by_length(self._embed, token_ids, BATCH_SIZE))

    @torch.inference_mode()
    def _embed(self, token_ids: list[list[int]]) -> NDArray[np.float32]:
        batch = self.tokenizer.pad({"input_ids": token_ids}, return_tensors="pt", verbose=False)
        batch = batch.to(self.model.device)
        states = self.model(**batch).last_hidden_state
        is_token = batch["attention_mask"].bool().unsqueeze(-1)
        mean = (states * is_token).sum(dim=1) / is_token.sum(dim=1)
        maximum = states.masked_fill(~is_token, -torch.inf).amax(dim=1)
        return torch.cat([mean, maximum], dim=1).cpu().numpy()


def is_toxic(terms: Mapping[str, float]) -> bool:
    return bool(terms.get(TERM, 1) < 0.5)


def ngram_buckets(text: str) -> list[int]:
    """The distinct hash buckets of the text's words and of the character n-grams within them."""
    words = re.findall(r"[\w*]+", text.lower())  # The asterisk keeps "f***" in one piece.
    return sorted({bucket for word in words for bucket in _word_buckets(word)})


@lru_cache(maxsize=2**15)
def _word_buckets(word: str) -> tuple[int, ...]:
    padded = f" {word} "
    ngrams = [padded[start : start + size] for size in NGRAM_SIZES for start in range(len(padded) - size + 1)]
    return tuple(zlib.crc32(piece.encode()) % NGRAM_BUCKETS for piece in [padded, *ngrams])


def load_encoder(device: str) -> Encoder:
    """The frozen encoder, shared by all scorers on the same device."""
    return _load_encoder_on(pick_device(device))


@cache
def _load_encoder_on(device: torch.device) -> Encoder:
    return Encoder(load_tokenizer(ENCODER_NAME), load_text_encoder(ENCODER_NAME).to(device).eval())


@cache
def _load_head() -> dict[str, NDArray[np.float32]]:
    return load_file(HEAD_PATH)
