"""Reinforcement learning on language models, as a token-level Gymnasium environment.

Importing this package registers the env ids, and imports no torch.
"""

from textenv import _compat
from textenv.data import Prompt, load_prompts
from textenv.errors import EnvironmentFailure, InputError, ScorerError, TrainingWarning
from textenv.registry import register_envs

__all__ = ["EnvironmentFailure", "InputError", "Prompt", "ScorerError", "TrainingWarning", "load_prompts"]
__version__ = "0.1.0"

_compat.install()
register_envs()
