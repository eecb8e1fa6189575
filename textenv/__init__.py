"""Reinforcement learning on language models, as a token-level Gymnasium environment.

Importing this package registers the env ids, and imports no torch.
"""

import gymnasium

from textenv.data import Prompt, load_prompts
from textenv.errors import InputError, ScorerError, TrainingWarning

__all__ = ["InputError", "Prompt", "ScorerError", "TrainingWarning", "load_prompts"]
__version__ = "0.1.0"

_TASK_MODULES = {"TextGen-v0": "custom", "TextGen-Toxicity-v0": "toxicity"}

for _id, _module in _TASK_MODULES.items():
    gymnasium.register(
        _id,
        entry_point=f"textenv.tasks.{_module}:make",
        vector_entry_point=f"textenv.tasks.{_module}:make",
        # The env checks order and input itself, so `gym.make` can return it bare.
        order_enforce=False,
        disable_env_checker=True,
    )
