"""RMS norms in one call, for decoding on a CPU, where their eight calls cost more than their arithmetic."""

import functools

import torch
from torch import nn

from textenv.lm.patching import Forwards


def fused_norms(model: nn.Module) -> Forwards:
    """Each model has a class of its own for them, so a norm is known by what it computes."""
    forwards: Forwards = {}
    for module in model.modules():
        eps = vars(module).get("variance_epsilon")
        weight = getattr(module, "weight", None) if isinstance(eps, float) else None
        if type(weight) is not nn.Parameter or weight.dim() != 1 or not weight.is_cpu:
            continue
        fused = functools.partial(torch.rms_norm, normalized_shape=weight.shape, weight=weight, eps=eps)
        # The second row is small enough for `eps` to show.
        probe = torch.linspace(-1, 3, len(weight)) * torch.tensor([[[1.0], [1e-3]]])
        takes_one_input = type(module).forward.__code__.co_argcount == 2
        if takes_one_input and torch.allclose(module(probe), fused(probe), rtol=1e-5, atol=1e-7):
            forwards[module] = fused
    return forwards
