"""Finds the linear layers that read the same input, by watching one forward pass."""

import collections
import itertools
from contextlib import ExitStack
from weakref import WeakKeyDictionary

import torch

from textenv.lm.adapters import is_added
from textenv.lm.cpu.matmul import Linear, is_large
from textenv.lm.model import LanguageModel

_found: WeakKeyDictionary[LanguageModel, list[list[Linear]]] = WeakKeyDictionary()


def siblings_of(lm: LanguageModel) -> list[list[Linear]]:
    if lm not in _found:
        _found[lm] = [] if lm.is_encoder_decoder else _watch(lm)
    return _found[lm]


def _watch(lm: LanguageModel) -> list[list[Linear]]:
    # The inputs are kept, so that no two of them get the same id.
    calls: list[tuple[Linear, tuple[torch.Tensor, ...]]] = []
    with ExitStack() as hooks:
        for name, layer in lm.model.named_modules():
            if is_large(layer) and not is_added(f"{name}.weight"):
                hooks.enter_context(layer.register_forward_pre_hook(lambda *call: calls.append(call)))
        ids = torch.ones(1, 2, dtype=torch.long, device=lm.device)
        lm.run({}, input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
    uses = collections.Counter(layer for layer, _ in calls)
    once = [(layer, args[0]) for layer, args in calls if uses[layer] == 1 and args]
    runs = ([layer for layer, _ in run] for _, run in itertools.groupby(once, lambda call: id(call[1])))
    return [layers for layers in runs if len(layers) > 1]
