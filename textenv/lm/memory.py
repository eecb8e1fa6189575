"""Estimates the memory that training needs, from the model's own weights and one short pass."""

from typing import NamedTuple

import torch

from textenv.core.transcript import Transcript
from textenv.lm.cpu.lean_layers import gradients_in_place
from textenv.lm.cpu.matmul import is_large
from textenv.lm.log_probs import LOGITS_PER_CHUNK
from textenv.lm.model import LanguageModel

FLOAT = 4
_PROBE = Transcript.of((1,) * 8, (1,) * 8)


class Memory(NamedTuple):
    """In bytes. `training` is the gradients, Adam's two averages and the reference's copy of what is trained.

    `repacked` is the second copy of frozen weights that makes decoding fast on a CPU.
    """

    weights: int
    training: int
    activations: int
    logits: int
    repacked: int


def estimate(lm: LanguageModel, tokens: int, completion_tokens: int) -> Memory:
    """For the weights that `lm` trains now, and a micro-batch of `tokens`, prompts included."""
    weights = sum(weight.numel() for weight in lm.parameters())
    trained = sum(weight.numel() for weight in lm.parameters() if weight.requires_grad)
    layers = [layer for layer in lm.model.modules() if is_large(layer) and not layer.weight.requires_grad]
    repacked = sum(layer.weight.numel() for layer in layers) if lm.precision == "fp32" else 0
    # The logits of a chunk, their log-probs, and those of the last chunk, which are kept.
    logits = 3 * min(LOGITS_PER_CHUNK, completion_tokens * lm.vocab_size)
    activations = tokens * _kept_per_token(lm)
    return Memory(FLOAT * weights, 4 * FLOAT * trained, activations, FLOAT * logits, FLOAT * repacked)


def _kept_per_token(lm: LanguageModel) -> int:
    """What autograd keeps for the backward pass. The difference of two lengths leaves out the weights."""
    longer = Transcript.of(2 * _PROBE.prompt, 2 * _PROBE.completion)
    return (_kept(lm, longer) - _kept(lm, _PROBE)) // (len(longer.inputs) - len(_PROBE.inputs))


@torch.enable_grad()
def _kept(lm: LanguageModel, text: Transcript) -> int:
    storages = {}

    def note(tensor: torch.Tensor) -> None:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with gradients_in_place(), torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
        lm.hidden([text])
    return sum(storage.nbytes() for storage in storages.values())
