"""Which prompts are for training, and which are held out."""

import hashlib
import json
import math
from collections.abc import Sequence
from typing import Any

from textenv.data import Prompt


def has_split_column(prompts: Sequence[Prompt]) -> bool:
    return any(prompt.fields.get("split") in ("train", "test") for prompt in prompts)


def split_labels(prompts: Sequence[Prompt], test_share: float) -> list[Any]:
    """Each prompt's `split` column, or without one, "test" for a fixed share of them and "train" for the rest."""
    if has_split_column(prompts):
        return [prompt.fields.get("split") for prompt in prompts]
    # By content, so that neither the order of the rows nor a duplicate moves a prompt across.
    keys = [hashlib.sha256(json.dumps(prompt.content).encode()).digest() for prompt in prompts]
    distinct = sorted(set(keys))
    held_out = set(distinct[: math.ceil(test_share * len(distinct))])
    return ["test" if key in held_out else "train" for key in keys]
