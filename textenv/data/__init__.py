"""Reads users' files. Knows nothing of tokenizers or models, and imports neither torch nor pandas."""

from textenv.data.answers import load_demonstrations, load_pairs, load_texts
from textenv.data.prompts import PromptSource, load_prompts
from textenv.data.records import Demonstration, Loaded, Pair, Prompt
from textenv.data.rows import read_rows

__all__ = [
    "Demonstration",
    "Loaded",
    "Pair",
    "Prompt",
    "PromptSource",
    "load_demonstrations",
    "load_pairs",
    "load_prompts",
    "load_texts",
    "read_rows",
]
