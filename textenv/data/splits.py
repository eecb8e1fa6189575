"""Which prompts are for training, and which are held out."""

import hashlib
import json
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from textenv.data.columns import cell, is_missing
from textenv.data.images import images_of
from textenv.data.messages import text_of
from textenv.data.records import Prompt
from textenv.errors import InputError, require, require_choice

Split = Literal["train", "test", "all"]
TEST_SHARE = 0.1
# Only the start of a label counts, so `training` and `train_sft` are "train".
_LABELS = {"train": "train", "test": "test", "validation": "val|dev|eval"}


def choose_split(prompts: Sequence[Prompt], split: Split | None) -> list[int]:
    """Returns the indices of a split's prompts. None means "train" if they have a split column, or else "all"."""
    if split is not None:
        require_choice("split", split, ["train", "test", "all"])
    has_column = has_split_column(prompts)
    if split == "all" or (split is None and not has_column):
        return list(range(len(prompts)))
    labels = split_labels(prompts, TEST_SHARE)
    require(
        has_column or "train" in labels, "One prompt cannot be split into train and test. Set split to 'all'."
    )
    split = split or "train"
    chosen = [index for index, label in enumerate(labels) if label == split]
    hint = ", apart from repeats of train prompts" if None in labels else ""
    require(
        chosen, f"No prompt is in the split {split!r}{hint}. Mend the split column, or set split to 'all'."
    )
    return chosen


def has_split_column(prompts: Sequence[Prompt]) -> bool:
    return any(not is_missing(cell(prompt.fields, "split")) for prompt in prompts)


def split_labels(prompts: Sequence[Prompt], test_share: float) -> list[str | None]:
    """Labels each prompt by its `split` column or, without one, holds out `test_share` of them.

    Validation rows are the test split if there is no other. A test prompt that is also in train gets None.
    """
    labels: list[str | None]
    if has_split_column(prompts):
        labels = [_read_label(prompt) for prompt in prompts]
        if "test" not in labels:
            labels = ["test" if label == "validation" else label for label in labels]
        elif count := labels.count("validation"):
            warnings.warn(f"{count:,} validation rows are in neither train nor test.", stacklevel=2)
    else:
        texts = [json.dumps(prompt.content or prompt.fields, default=str) for prompt in prompts]
        labels = list(hashed_labels(texts, test_share))
    trained = {_identity(prompt) for prompt, label in zip(prompts, labels, strict=True) if label == "train"}
    seen = [row for row, label in enumerate(labels) if label == "test" and _identity(prompts[row]) in trained]
    if seen:
        warnings.warn(
            f"{len(seen):,} of {labels.count('test'):,} test prompts are also in train, and so are left out of "
            f"the test split. The first is {prompts[seen[0]].origin or f'row {seen[0] + 1}'}.",
            stacklevel=2,
        )
    for row in seen:
        labels[row] = None
    return labels


def hashed_labels(texts: Sequence[str], test_share: float) -> list[str]:
    """Splits by content, so that neither the order of the rows nor a duplicate moves one across."""
    keys = [hashlib.sha256(text.encode()).digest() for text in texts]
    distinct = sorted(set(keys))
    held_out = set(distinct[: math.ceil(test_share * len(distinct))])
    return ["test" if key in held_out else "train" for key in keys]


def training_rows(prompts: Sequence[Prompt]) -> list[int]:
    """Returns the indices of the train rows, for data that is never measured on: all, if there is no split column."""
    if not has_split_column(prompts):
        return list(range(len(prompts)))
    chosen = [index for index, prompt in enumerate(prompts) if _read_label(prompt) == "train"]
    require(chosen, "No row has 'train' in its split column. To train on them all, remove the column.")
    return chosen


def _read_label(prompt: Prompt) -> str:
    value = cell(prompt.fields, "split")
    for label, pattern in _LABELS.items():
        if re.match(pattern, str(value).strip().lower()):
            return label
    found = "empty" if is_missing(value) else f"{value!r:.40}"
    raise InputError(
        f"{prompt.origin or 'A row'}: the split is {found}. Give every row 'train', 'test' or 'validation'. "
        "If the column means something else, rename it."
    )


def _identity(prompt: Prompt) -> str:
    """Returns what the model reads, whatever its spacing. With no prompt, an environment reads the whole row."""
    fields: Mapping[str, Any] = prompt.fields
    if prompt.content:
        shown = [fields.get("tools") or None, fields.get("documents") or None]
        shown += images_of(prompt.messages or [])
        return f"{' '.join(text_of(prompt.content).split())} {shown}"
    row = sorted((str(name), value) for name, value in fields.items() if str(name).strip().lower() != "split")
    return json.dumps(row, default=str)
