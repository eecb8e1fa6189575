"""Log-probs of given tokens, in chunks, so that memory does not grow with tokens times vocabulary."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from textenv.core.transcript import Ids, Transcript
from textenv.lm.devices import upload
from textenv.lm.forward.in_place import current_graph
from textenv.lm.forward.packing import split_by_tokens
from textenv.lm.model import LanguageModel

LOGITS_PER_CHUNK = 2**25  # 128 MiB
TOKENS_PER_PASS = 2**15


class TokenSet(NamedTuple):
    """The tokens that were allowed at a step, in the smallest of three forms."""

    form: Literal["only", "except", "bits"]
    data: np.ndarray
    size: int


def compress(allowed: np.ndarray) -> TokenSet:
    """Stores one row of booleans, as long as the vocabulary."""
    count = int(np.count_nonzero(allowed))
    few = len(allowed) // 32
    if count <= few:
        return TokenSet("only", np.flatnonzero(allowed).astype(np.int32), count)
    if len(allowed) - count <= few:
        return TokenSet("except", np.flatnonzero(~allowed).astype(np.int32), count)
    return TokenSet("bits", np.packbits(allowed), count)


def expand(sets: Sequence[TokenSet | None], vocab_size: int) -> torch.Tensor | None:
    """Returns booleans [sets, vocabulary]. None, in or out, stands for the whole vocabulary."""
    if not any(sets):
        return None
    allowed = np.ones((len(sets), vocab_size), dtype=bool)
    for row, tokens in zip(allowed, sets, strict=True):
        if tokens and tokens.form == "bits":
            row[:] = np.unpackbits(tokens.data, count=vocab_size)
        elif tokens:
            row[:] = tokens.form == "except"
            row[tokens.data] = tokens.form == "only"
    return torch.from_numpy(allowed)


def in_chunks(compute: Callable[[slice], torch.Tensor], tokens: int, vocab_size: int) -> torch.Tensor:
    """Joins `compute` over slices of the tokens. Only the last chunk's logits are kept for the backward pass."""
    count = math.ceil(tokens / max(1, LOGITS_PER_CHUNK // vocab_size))
    *earlier, last = (slice(tokens * part // count, tokens * (part + 1) // count) for part in range(count))
    if not torch.is_grad_enabled():
        return torch.cat([compute(chunk) for chunk in (*earlier, last)])
    return torch.cat([*(checkpoint(compute, chunk, use_reentrant=False) for chunk in earlier), compute(last)])


def token_log_probs(
    lm: LanguageModel,
    hidden: torch.Tensor,
    episodes: Sequence[Transcript],
    temperature: float = 1.0,
    allowed: Sequence[TokenSet | None] = (),
    with_entropy: bool = False,
    repetition_penalty: float = 1.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the log-prob and the entropy at each action, both [tokens], given `lm.hidden(episodes)`.

    Without `with_entropy`, the entropy is the sample estimate -log p, and has no gradient.
    """
    completions = [np.array(episode.completion, dtype=np.int64) for episode in episodes]
    tokens = upload(np.concatenate(completions), lm.device)
    places = [(ids, step) for ids in completions for step in range(len(ids))]

    def compute(chunk: slice) -> torch.Tensor:
        logits = lm.logits(hidden[chunk])
        if repetition_penalty != 1:
            logits = penalized(logits, [ids[:step] for ids, step in places[chunk]], repetition_penalty)
        if not lm.has_plain_head:  # The model's own code may need its logits in the backward pass.
            logits = logits.clone()
        kept = expand(allowed[chunk], lm.vocab_size)
        barred = None if kept is None else ~upload(kept, lm.device)
        return _Pick.apply(logits.contiguous(), tokens[chunk], temperature, barred, with_entropy)[0]

    log_probs, entropy = in_chunks(compute, len(tokens), lm.vocab_size).unbind(1)
    return log_probs, entropy if with_entropy else -log_probs.detach()


@torch.no_grad()
def episode_log_probs(
    lm: LanguageModel, episodes: Sequence[Transcript], temperature: float = 1.0
) -> list[np.ndarray]:
    """Returns, for each episode, the log-prob of each action."""
    results: list[np.ndarray] = []
    for batch in passes(episodes):
        log_probs, _ = token_log_probs(lm, lm.hidden(batch), batch, temperature)
        ends = np.cumsum([len(episode.completion) for episode in batch])
        results += np.split(log_probs.cpu().numpy(), ends[:-1])
    return results


def penalized(logits: torch.Tensor, earlier: Sequence[Ids | np.ndarray], penalty: float) -> torch.Tensor:
    """Applies the repetition penalty to each row's `earlier` tokens. Gradients pass through."""
    if penalty == 1:
        return logits
    rows = upload(np.repeat(np.arange(len(earlier)), [len(tokens) for tokens in earlier]), logits.device)
    columns = upload(np.concatenate(earlier).astype(np.int64), logits.device)
    scale = torch.ones_like(logits)
    scale[rows, columns] = torch.where(logits.detach()[rows, columns] > 0, 1 / penalty, penalty)
    return logits * scale


def passes(episodes: Sequence[Transcript]) -> Iterator[Sequence[Transcript]]:
    """Cuts episodes into consecutive batches whose hidden states take little memory."""
    for run in split_by_tokens([[each.ids] for each in episodes], TOKENS_PER_PASS):
        yield episodes[run.start : run.stop]


class _Pick(torch.autograd.Function):
    """Temperature, mask, log-softmax, gather and entropy. The first and the last pass overwrite `logits`.

    All the log-probs are a second output, which only a second derivative uses.
    """

    @staticmethod
    def forward(
        ctx: Any,
        logits: torch.Tensor,
        tokens: torch.Tensor,
        temperature: float,
        barred: torch.Tensor | None,
        with_entropy: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        logits = logits.detach()
        if temperature != 1:
            logits /= temperature
        if barred is not None:
            logits.masked_fill_(barred, -math.inf)
        log_probs = torch.log_softmax(logits, 1, out=logits) if logits.is_cpu else logits.log_softmax(1)
        picked = log_probs.gather(1, tokens[:, None])
        entropy = torch.zeros_like(picked)
        if with_entropy:
            log_probs.clamp_(min=-1e4)  # Keeps 0 * log 0 at 0.
            entropy = -log_probs.exp().mul_(log_probs).sum(1, keepdim=True)
        results = torch.cat([picked, entropy], dim=1)
        ctx.save_for_backward(log_probs, tokens, results)
        ctx.set_materialize_grads(False)
        ctx.graph = current_graph()
        ctx.temperature = temperature
        ctx.with_entropy = with_entropy
        return results, log_probs

    @staticmethod
    def backward(
        ctx: Any, grad: torch.Tensor | None, to_log_probs: torch.Tensor | None
    ) -> tuple[torch.Tensor, None, None, None, None]:
        log_probs, tokens, results = ctx.saved_tensors
        entropy = results[:, 1:]
        grad = torch.zeros_like(results) if grad is None else grad
        to_picked, to_entropy = (grad / ctx.temperature).split(1, dim=1)
        # d log p(y) = onehot(y) - p, and dH = -p (log p + H).
        scale = (log_probs + entropy).mul_(to_entropy).add_(to_picked) if ctx.with_entropy else to_picked
        if ctx.graph.in_last_backward and to_log_probs is None:
            to_logits = log_probs.exp_().mul_(-scale)
        else:
            probs = log_probs.exp()
            to_logits = probs * -scale
            if to_log_probs is not None:
                to_logits += (to_log_probs - probs * to_log_probs.sum(1, keepdim=True)) / ctx.temperature
        return to_logits.scatter_add_(1, tokens[:, None], to_picked), None, None, None, None
