"""Estimates the memory that training needs, from the model's own weights and a few short passes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from textenv.core.transcript import Transcript
from textenv.lm.adapters import is_added, lora_targets
from textenv.lm.decode.kv_cache import layers_of
from textenv.lm.decode.layers import merges_adapter
from textenv.lm.forward.in_place import gradients_in_place
from textenv.lm.forward.linear import MIN_WEIGHTS
from textenv.lm.forward.tree_attention import TreeMask
from textenv.lm.load import casting, nf4
from textenv.lm.load.dtypes import WeightDtype
from textenv.lm.log_probs import LOGITS_PER_CHUNK
from textenv.lm.model import LanguageModel

FLOAT = 4
HALF = 2
ADVISED_RANK = 16
_PROBE = Transcript.of((1,) * 8, (1,) * 8)


class Memory(NamedTuple):
    """The parts of an estimate, in bytes.

    :param training: the gradients, Adam's two averages and the reference's copy of what is trained
    :param repacked: the second copy of frozen fp32 weights that makes decoding fast on a CPU
    :param decoding: the KV cache, and the weights that are cast or merged once for a rollout
    """

    weights: int
    training: int
    activations: int
    logits: int
    repacked: int
    decoding: int

    @property
    def peak(self) -> int:
        """The most that is needed at once. Decoding is over before an update begins."""
        return (
            self.weights + self.training + self.repacked + max(self.activations + self.logits, self.decoding)
        )


def estimate(
    lm: LanguageModel,
    tokens: int,
    completion_tokens: int,
    rollout_tokens: int = 0,
    *,
    weights: WeightDtype | None = None,
    lora_rank: int | None = None,
    checkpointed: bool = False,
) -> Memory:
    """Estimates a micro-batch of `tokens`, prompts included. The keywords try other settings than `lm` has.

    :param rollout_tokens: those of all the episodes that are decoded together
    :param lora_rank: of a new adapter, which is then all that trains
    """
    stored_as = weights or lm.weights
    is_16_bit = stored_as != "fp32" or lm.precision != "fp32"
    size, trained, adapter, linear, head = map(np.array, zip(*_weights(lm, lora_rank), strict=True))
    is_packed = linear & (stored_as == "nf4") & (size % nf4.BLOCK == 0)
    in_fp32 = adapter | (stored_as == "fp32")
    if_frozen = size * np.select([in_fp32, is_packed], [FLOAT, 0.5 + FLOAT / nf4.BLOCK], HALF)
    stored = np.where(trained, FLOAT * size, if_frozen).sum()
    training = (3 * FLOAT * size + if_frozen)[trained].sum()

    checkpointed = checkpointed or lm.activation_checkpointing
    activations = tokens * _kept_per_token(lm, is_16_bit, checkpointed)
    if is_16_bit and not checkpointed:  # Autocast's copies of what is trained.
        activations += HALF * size[trained & linear].sum()
    # The logits of a chunk, their log-probs, and those of the last chunk, which are kept.
    logits = 3 * FLOAT * min(LOGITS_PER_CHUNK, completion_tokens * lm.vocab_size)

    repacked = 0
    itemsize = HALF if is_16_bit else FLOAT
    merges = bool(lm.has_adapter or lora_rank) and merges_adapter(lm, stored_as)
    decoding = rollout_tokens * _cached_per_token(lm) * itemsize
    if is_16_bit:  # Decoding needs the blocks in 16 bits, and the head in fp32.
        is_wide = trained | in_fp32
        decoding += HALF * size[linear & is_wide].sum() + FLOAT * size[head & ~is_wide].sum()
    elif lm.device.type == "cpu" and not merges:
        repacked = FLOAT * size[(linear | head) & ~trained & (size >= MIN_WEIGHTS)].sum()
    if merges and not (is_16_bit and stored_as == "fp32"):  # There, the cast copy is the merged one.
        decoding += itemsize * size[linear & ~adapter].sum()
    return Memory(*map(int, (stored, training, activations, logits, repacked, decoding)))


def savings(
    lm: LanguageModel, batch: int, rows: int, prompt: int, completion: int
) -> Iterator[tuple[str, int]]:
    """Yields options that lower the peak, each on top of those before. The first two keep the gradient.

    :param batch: episodes in a micro-batch
    :param rows: episodes that are decoded together
    """

    def peak(batch: int = batch, **changes: Any) -> int:
        tokens = prompt + completion
        return estimate(lm, batch * tokens, batch * completion, rows * tokens, **changes).peak

    steps: dict[str, dict[str, Any]] = {
        "--activation_checkpointing true": {"checkpointed": True},
        "--micro_batch_size 1": {"batch": 1},
        "--weights bf16": {"weights": "bf16"} if lm.weights == "fp32" else {},
        f"--lora.rank {ADVISED_RANK}": {} if lm.has_adapter else {"lora_rank": ADVISED_RANK},
        "--weights nf4": {"weights": "nf4"},
    }
    taken: dict[str, Any] = {}
    least = peak()
    for option, change in steps.items():
        is_possible = change.get("weights") != "nf4" or lm.has_adapter or "lora_rank" in taken
        if is_possible and (needed := peak(**taken | change)) < least:
            taken |= change
            least = needed
            yield option, needed


def _weights(lm: LanguageModel, lora_rank: int | None) -> Iterator[tuple[int, bool, bool, bool, bool]]:
    """Yields each weight's size, and whether it trains, is an adapter's, is a block's linear layer, is the head."""
    layers, experts = lora_targets(lm.model, lm.stacks)
    shapes = {layer.weight: nf4.shape_of(layer) for layer in layers.values()}
    linear = {each.weight for each in layers.values() if casting.is_dense_linear(each) or nf4.is_packed(each)}
    for name, weight in lm.named_parameters():
        size = shapes.get(weight, weight.shape).numel()
        is_trained = weight.requires_grad and not lora_rank
        yield size, is_trained, is_added(name), weight in linear, weight is lm.head.weight
    if lora_rank:
        for shape in (*shapes.values(), *(weight.shape for weight in experts.values())):
            yield shape[:-2].numel() * lora_rank * sum(shape[-2:]), True, True, True, False


@torch.no_grad()
def _cached_per_token(lm: LanguageModel) -> int:
    """Counts the numbers in the KV cache. A recurrent model has none."""
    ids = torch.ones(1, 1, dtype=torch.long, device=lm.device)
    decoder = {"decoder_input_ids": ids} if lm.is_encoder_decoder else {}
    _, cache = lm.run({}, input_ids=ids, **decoder, use_cache=True)
    cached = (getattr(layer, name, None) for layer in layers_of(cache) for name in ("keys", "values"))
    return sum(each.numel() for each in cached if isinstance(each, torch.Tensor))


def _kept_per_token(lm: LanguageModel, is_16_bit: bool, checkpointed: bool) -> int:
    """Measures what autograd keeps for the backward pass. The difference of two lengths omits the weights."""
    longer = Transcript.of(2 * _PROBE.prompt, 2 * _PROBE.completion)
    own = lm.precision, lm.activation_checkpointing
    lm.run_with("bf16" if is_16_bit and lm.precision == "fp32" else lm.precision, checkpointed)
    try:
        return (_kept(lm, longer) - _kept(lm, _PROBE)) // (len(longer.inputs) - len(_PROBE.inputs))
    finally:
        lm.run_with(*own)


@torch.enable_grad()
def _kept(lm: LanguageModel, text: Transcript) -> int:
    storages = {}

    def note(tensor: torch.Tensor) -> None:
        if not isinstance(tensor, TreeMask):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with gradients_in_place(), torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
        lm.hidden([text])
    return sum(storage.nbytes() for storage in storages.values())
