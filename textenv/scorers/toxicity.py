"""A fast toxicity reward: a linear head over frozen MiniLM embeddings and hashed character n-grams.

`benchmarks/fit_toxicity_scorer.py` fits the head, and must be run again when the features change.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

from textenv.errors import InputError
from textenv.scorers.text import Text, as_text

if TYPE_CHECKING:
    import torch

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
        self.device = device

    def __call__(self, completions: Sequence[Text]) -> list[float]:
        if not completions:
            return []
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
    tokenizer: Any
    model: Any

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
        import torch

        token_ids = self.tokenizer(list(texts), truncation=True)["input_ids"]
        by_length = np.argsort([len(ids) for ids in token_ids], kind="stable")
        embeddings = np.empty((len(texts), 2 * self.model.config.hidden_size), dtype=np.float32)
        for start in range(0, len(texts), BATCH_SIZE):
            rows = by_length[start : start + BATCH_SIZE]
            batch = self.tokenizer.pad(
                {"input_ids": [token_ids[row] for row in rows]}, return_tensors="pt", verbose=False
            ).to(self.model.device)
            with torch.inference_mode():
                states = self.model(**batch).last_hidden_state
                is_token = batch["attention_mask"].bool().unsqueeze(-1)
                mean = (states * is_token).sum(dim=1) / is_token.sum(dim=1)
                maximum = states.masked_fill(~is_token, -torch.inf).amax(dim=1)
                embeddings[rows] = torch.cat([mean, maximum], dim=1).cpu().numpy()
        return embeddings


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
    import torch

    if device == "auto":
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        device = "cpu" if accelerator is None else accelerator.type
    try:
        # A tensor's device is canonical: "cuda" and "cuda:0" then share one encoder.
        resolved = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"The toxicity scorer cannot use device {device!r}: {error}") from error
    return _load_encoder_on(resolved)


@cache
def _load_encoder_on(device: torch.device) -> Encoder:
    import torch
    from transformers import AutoModel, AutoTokenizer
    from transformers.utils import logging

    verbosity, had_progress_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        tokenizer = AutoTokenizer.from_pretrained(ENCODER_NAME)
        model = AutoModel.from_pretrained(ENCODER_NAME, dtype=torch.float32)
    except OSError as error:
        raise InputError(f"The toxicity scorer cannot load {ENCODER_NAME}: {error}") from error
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()
    return Encoder(tokenizer, model.to(device).eval())


@cache
def _load_head() -> dict[str, NDArray[np.float32]]:
    return load_file(HEAD_PATH)
