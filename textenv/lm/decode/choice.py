"""Picks the fastest kind of batch that agrees with the plain one.

They are compared when a model first decodes, since an adapter is added to it after it is loaded.
"""

import collections
import warnings
from collections.abc import Callable, Hashable, Sequence

import torch

from textenv.core.transcript import Ids, Transcript
from textenv.lm.decode.batch import Batch, Prefill, Runner
from textenv.lm.decode.cpu_attention import GroupBatch, SharedKeysBatch, shares_keys
from textenv.lm.decode.graphs import GraphBatch, has_graphs
from textenv.lm.model import LanguageModel, is_close

# With fewer prompt tokens in copies than this, grouping the rows costs more than it saves.
MIN_COPIED_TOKENS = 1024

_PROMPTS = [Transcript((1, 2, 1)), Transcript((2,)), Transcript((1, 2, 1))]
# The rows that stay, and their new ids: a plain step, a pause, replies of two lengths, and a row that ends.
_STEPS: list[tuple[list[int], list[Ids]]] = [
    ([0, 1, 2], [(2,), (1,), (0,)]),
    ([0, 1, 2], [(1,), (), (2,)]),
    ([0, 1, 2], [(0,), (2, 1), (1,)]),
    ([1, 2], [(0,), (2,)]),
]
_PROBE_WIDTH = 8


def fastest_batch(lm: LanguageModel, prefill: Prefill) -> type[Batch]:
    width = prefill.mask.shape[1]
    if has_graphs(lm.device):
        return GraphBatch if width < lm.max_row_width and not why_no_graphs(lm) else Batch
    if stores_prompts_once(lm, prefill.sources, width):
        return GroupBatch
    if _has_cpu_attention(lm) and shares_keys(lm) and not _fault(lm, SharedKeysBatch):
        return SharedKeysBatch
    return Batch


def stores_prompts_once(lm: LanguageModel, prompts: Sequence[Hashable], width: int) -> bool:
    """Says whether rows with these prompts, of at most `width` tokens, get a `GroupBatch`."""
    sizes = collections.Counter(prompts)
    # Every group costs as much as the largest.
    is_even = len(sizes) * max(sizes.values()) <= 2 * len(prompts)
    gains = is_even and (len(prompts) - len(sizes)) * width >= MIN_COPIED_TOKENS
    return gains and _has_cpu_attention(lm) and not _fault(lm, GroupBatch)


def max_padding(lm: LanguageModel) -> int:
    """Returns the padding in a cache that costs a step as much as a second batch, which reads the weights again."""
    config = lm.model.config.get_text_config()
    sharing = config.num_attention_heads // config.num_key_value_heads if shares_keys(lm) else 1
    return max(2048, 6 * lm.head.weight.shape[1] * sharing)


def why_no_graphs(lm: LanguageModel) -> str | None:
    """Returns None if a step of this model can be a CUDA graph. Its device must have them."""
    return _fault(lm, GraphBatch)


def can_merge(lm: LanguageModel) -> bool:
    """Says whether two caches of this model can be joined. If not, they stay in separate batches."""
    if lm.can_pack or lm.is_encoder_decoder:
        return lm.can_pack

    def stepped(merges: bool) -> torch.Tensor:
        runner = Runner(lm, {})
        _, prefill = runner.prefill(_PROMPTS[1:2] if merges else _PROMPTS[1:])
        if merges:
            prefill = Batch(runner, prefill).merged(runner.prefill(_PROMPTS[2:])[1], len(_PROMPTS[2].ids))
        return Batch(runner, prefill).append([(1,), (2,)]).last

    if "merge" not in lm.decoding_faults:
        lm.decoding_faults["merge"] = _compare(lm, lambda: stepped(False), lambda: stepped(True))
    return not lm.decoding_faults["merge"]


def _has_cpu_attention(lm: LanguageModel) -> bool:
    # In bf16, torch's attention keeps its scores in fp32, and plain products would not.
    return lm.device.type == "cpu" and lm.precision == "fp32" and lm.uses_sdpa


def _fault(lm: LanguageModel, kind: type[Batch]) -> str | None:
    """Returns why `kind` cannot decode this model, or None if it can."""
    if kind.__name__ in lm.decoding_faults:
        return lm.decoding_faults[kind.__name__]
    fault: str | None
    if not lm.can_pack or lm.max_row_width <= _PROBE_WIDTH:
        fault = "it cannot be given a mask with gaps in it."
    elif lm.rope_switch:
        fault = "LongRoPE chooses its table in Python."
    else:
        fault = _compare(lm, lambda: _decode_probe(lm, Batch), lambda: _decode_probe(lm, kind))
    if fault and kind is GraphBatch:
        name = type(lm.model).__name__
        warnings.warn(f"{name} decodes without CUDA graphs, which is slower: {fault}", stacklevel=2)
    lm.decoding_faults[kind.__name__] = fault
    return fault


def _compare(
    lm: LanguageModel, plain: Callable[[], torch.Tensor], fast: Callable[[], torch.Tensor]
) -> str | None:
    try:
        with lm.probing():
            agrees = is_close(plain(), fast())
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A model may refuse another cache in any way.
        return f"a step raised {type(error).__name__}: {error!s:.200}"
    return None if agrees else "its results differ from those of plain decoding."


def _decode_probe(lm: LanguageModel, kind: type[Batch]) -> torch.Tensor:
    runner = Runner(lm, {})
    if kind is GraphBatch:
        GraphBatch(runner, runner.prefill(_PROMPTS)[1]).check_capturable()
    batch = kind(runner, runner.prefill(_PROMPTS)[1])
    states = []
    for rows, new_ids in _STEPS:
        batch.select(rows)
        last = batch.append(new_ids).last
        states += [state for state, ids in zip(last, new_ids, strict=True) if ids]
    return torch.stack(states)
