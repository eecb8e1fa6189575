"""Which prompts are for training, and which are held out."""

import hashlib
import json
import math
from collections.abc import Sequence

from textenv.data import Prompt


def own_label(prompt: Prompt) -> str | None:
    """What its `split` column says, in any letter case."""
    values = (value for name, value in prompt.fields.items() if str(name).strip().lower() == "split")
    return next((value.strip().lower() for value in values if isinstance(value, str)), None)


def has_split_column(prompts: Sequence[Prompt]) -> bool:
    return any(own_label(prompt) in ("train", "test") for prompt in prompts)


def split_labels(prompts: Sequence[Prompt], test_share: float) -> list[str | None]:
    """Each prompt's `split` column, or without one, "test" for a fixed share of them and "train" for the rest."""
    if has_split_column(prompts):
        return [own_label(prompt) for prompt in prompts]
    # By content, so that neither the order of the rows nor a duplicate moves a prompt across.
    texts = [json.dumps(prompt.content or prompt.fields, default=str) for prompt in prompts]
    keys = [hashlib.sha256(text.encode()).digest() for text in texts]
    distinct = sorted(set(keys))
    held_out = set(distinct[: math.ceil(test_share * len(distinct))])
    return ["test" if key in held_out else "train" for key in keys]
