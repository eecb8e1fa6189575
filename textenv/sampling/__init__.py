"""Draws tokens from a model."""

from textenv.errors import EngineError
from textenv.sampling.distribution import Sampling
from textenv.sampling.local import LocalSampler
from textenv.sampling.protocol import Choices, Sampler, Stream
from textenv.sampling.vllm import VLLM

__all__ = ["VLLM", "Choices", "EngineError", "LocalSampler", "Sampler", "Sampling", "Stream"]
