"""Draws tokens from a model."""

from textenv.sampling.distribution import Sampling
from textenv.sampling.local import LocalSampler
from textenv.sampling.protocol import Choices, Sampler, Stream

__all__ = ["Choices", "LocalSampler", "Sampler", "Sampling", "Stream"]
