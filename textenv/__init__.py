"""Reinforcement learning on language models, as a token-level Gymnasium environment.

Importing this package registers the env ids, and imports no torch.
"""

from textenv.data import Prompt, load_prompts
from textenv.errors import InputError, ScorerError, TrainingWarning
from textenv.registry import register_envs

__all__ = ["InputError", "Prompt", "ScorerError", "TrainingWarning", "load_prompts"]
__version__ = "0.1.0"

register_envs()
