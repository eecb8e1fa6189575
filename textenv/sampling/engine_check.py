"""Scores an engine's tokens again, and stops a run whose engine has old weights or another distribution.

Either fault lets a run go on with curves that look sound: https://github.com/huggingface/trl/issues/5312 and
https://github.com/huggingface/trl/issues/4159.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from textenv.core.transcript import Transcript
from textenv.errors import EngineError
from textenv.lm.log_probs import (
    LOGITS_PER_CHUNK,
    TokenSet,
    compress,
    episode_log_probs,
    passes,
    token_log_probs,
)
from textenv.lm.model import LanguageModel
from textenv.sampling.distribution import Sampling
from textenv.sampling.local import LocalSampler
from textenv.sampling.vllm import Server

_TEXT_TOKENS = 128
# In nats a token. Less than this may be rounding, even in fp32.
_NOTICEABLE = 1e-3
# The test of the draws runs after every rollout, so it must never fail by chance.
_FEWEST_DRAWS = 512
_DRAWS_KEPT = 8192
_STANDARD_ERRORS = 6
_LEAST_BIAS = 0.1


class Rescored(NamedTuple):
    """What the local sampler would have recorded for each action. `values` is empty if it has no value head."""

    log_probs: np.ndarray
    entropy: np.ndarray
    allowed: list[TokenSet | None]
    values: list[float]


@torch.no_grad()
def rescore(sampler: LocalSampler, transcripts: Sequence[Transcript]) -> Rescored:
    """Reads each text in one pass."""
    found, allowed, values = [], [], []
    for batch in passes(transcripts):
        hidden = sampler.lm.hidden(batch)
        own = list(_allowed(sampler, hidden, batch))
        both = token_log_probs(
            sampler.lm, hidden, batch, sampler.sampling.temperature, own, with_entropy=True
        )
        found.append(torch.stack(both))
        allowed += own
        values += sampler.value_head(hidden).tolist() if sampler.value_head else []
    log_probs, entropy = torch.cat(found, dim=1).cpu().numpy()
    return Rescored(log_probs, entropy, allowed, values)


class _Reading(NamedTuple):
    """The log-probs of one fixed text, by the learner and by the engine."""

    version: int
    learner: np.ndarray
    engine: np.ndarray


class EngineCheck:
    """Has both sides score one text with each set of weights. The engine's log-probs must follow the learner's."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._text = Transcript(())
        self._readings: list[_Reading] = []
        self._first_sample_gap: float | None = None
        self._surplus: deque[float] = deque(maxlen=_DRAWS_KEPT)

    def expect(self, lm: LanguageModel, version: int, example: Transcript) -> None:
        """Scores the text with the weights that were published. The first `example` gives the text."""
        # The request must leave room for one new token.
        ids = self._text.ids or example.ids[: max(2, min(_TEXT_TOKENS, len(example.ids) - 1))]
        self._text = Transcript.of(ids[:1], ids[1:])
        self._expected = version, episode_log_probs(lm, [self._text])[0]

    def check_weights(self) -> None:
        """Raises if the engine kept all or part of its old weights."""
        now = _Reading(*self._expected, self._server.score(self._text.ids))
        for old in self._readings:
            ours, theirs = _gap(now.learner, old.learner), _gap(now.engine, old.engine)
            is_beyond_rounding = ours > 3 * _gap(old.learner, old.engine)
            if ours > _NOTICEABLE and (theirs == 0 or (is_beyond_rounding and theirs < ours / 10)):
                raise EngineError(
                    f"The engine samples from old weights: those of step {old.version}, not step {now.version}. "
                    "Check that engine.url is one server, which has not been restarted."
                )
        # The first and the latest: a restarted server goes back to the first.
        self._readings[1:] = [now]
        first = self._readings[0]
        rounding = max(_gap(first.learner, first.engine), self._first_sample_gap or 0)
        # Rounding grows with the logits, so the two may drift apart by a share of how far the learner has moved.
        allowed = min(4 * rounding + 0.05 * _gap(now.learner, first.learner), 100 * rounding)
        # The median ignores a few tokens that were sent to another expert.
        gap = float(np.median(np.abs(now.learner - now.engine)))
        if gap > max(_NOTICEABLE, allowed):
            raise EngineError(
                f"The engine kept part of its old weights, or samples from another distribution: its log-probs "
                f"are off by {gap:.2g} nats a token at step {now.version}, and at first were off by {rounding:.2g}. "
                "vLLM's CPU backend never renews a tied head. Train with LoRA, or serve on a GPU."
            )

    def check_samples(
        self, sampler: LocalSampler, transcripts: Sequence[Transcript], theirs: np.ndarray, rescored: Rescored
    ) -> float:
        """Checks the log-probs of tokens that the engine drew from `sampler`'s weights. Returns the mean gap."""
        ours = rescored.log_probs
        _check_processed(sampler, transcripts[:4], theirs, ours)
        max_gap = self._server.options.max_gap
        # Capped, so that a few tokens at the edge of top-p, or sent to another expert, cannot stop a run.
        gap = float(np.minimum(np.abs(ours - theirs), max(1.0, 2 * max_gap)).mean())
        if gap > max_gap:
            raise EngineError(
                f"The engine samples from another distribution: its log-probs are off by {gap:.2g} nats a token. "
                "If it holds other weights, restart it with the model that the run began with. Start vLLM with "
                "--generation-config vllm. If it only computes in a lower precision, raise engine.max_gap."
            )
        if self._first_sample_gap is None:
            self._first_sample_gap = gap
        # Log-prob plus entropy averages 0 for tokens that are drawn as reported.
        self._surplus.extend(np.exp(np.minimum(ours - theirs, 20)) * (ours + rescored.entropy))
        mean, error = np.mean(self._surplus), np.std(self._surplus) / math.sqrt(len(self._surplus))
        if len(self._surplus) >= _FEWEST_DRAWS and abs(mean) > max(_LEAST_BIAS, _STANDARD_ERRORS * error):
            raise EngineError(
                f"The engine samples from another distribution than it reports: its tokens are {abs(mean):.2g} "
                f"nats {'more' if mean > 0 else 'less'} likely than fair draws. It applies a temperature, top-k "
                "or top-p of its own. Start vLLM with --generation-config vllm and no logits processors."
            )
        return _gap(ours, theirs)


def _check_processed(
    sampler: LocalSampler, transcripts: Sequence[Transcript], theirs: np.ndarray, ours: np.ndarray
) -> None:
    """Raises if the first of the engine's log-probs fit the plain distribution, and not the one asked for."""
    count = sum(len(each.actions) for each in transcripts)
    gap = _gap(ours[:count], theirs[:count])
    if sampler.sampling == Sampling() or gap <= _NOTICEABLE:
        return
    if _gap(np.concatenate(episode_log_probs(sampler.lm, transcripts)), theirs[:count]) < gap / 3:
        raise EngineError(
            "The engine's log-probs are of another distribution: they leave out temperature, top_k, top_p "
            "and min_new_tokens. Start vLLM with --logprobs-mode processed_logprobs."
        )


def _allowed(
    sampler: LocalSampler, hidden: torch.Tensor, batch: Sequence[Transcript]
) -> Iterator[TokenSet | None]:
    """Yields the tokens that top-k, top-p and `min_new_tokens` allow at each action."""
    sampling = sampler.sampling
    if sampling == Sampling(sampling.temperature):
        yield from [None] * len(hidden)
        return
    tokens = np.concatenate([each.completion for each in batch])
    too_early = np.concatenate([_places_in_turn(each) for each in batch]) < sampling.min_new_tokens
    is_stop = np.isin(np.arange(sampler.lm.vocab_size), list(sampler.stop_ids))
    size = max(1, LOGITS_PER_CHUNK // len(is_stop))
    for rows in (slice(start, start + size) for start in range(0, len(tokens), size)):
        permitted = torch.from_numpy(~np.outer(too_early[rows], is_stop)).to(hidden.device)
        log_probs, _ = sampling.log_probs(sampler.lm.logits(hidden[rows]), permitted)
        kept = log_probs.isfinite().cpu().numpy()
        # Rounding, or older weights, may put a token inside the engine's top-k or top-p and just outside ours.
        kept[range(len(kept)), tokens[rows]] = True
        yield from map(compress, kept)


def _places_in_turn(transcript: Transcript) -> np.ndarray:
    """Counts, for each action, those that were sampled before it since the env last wrote."""
    order = np.arange(len(transcript.actions))
    written_before = np.array(transcript.actions) - order
    return order - np.searchsorted(written_before, written_before)


def _gap(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.abs(first - second).mean())
