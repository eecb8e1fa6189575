"""Reads users' files. Knows nothing of tokenizers or models, and imports neither torch nor pandas."""

from textenv.data.prompts import Prompt, PromptSource, load_prompts
from textenv.data.rows import read_rows

__all__ = ["Prompt", "PromptSource", "load_prompts", "read_rows"]
