"""Adds tokens to a model that only ever stand before a prompt, as Quark's reward tokens do."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

from textenv.core import processor
from textenv.errors import require
from textenv.lm.export.model import write_generation_config
from textenv.lm.model import LanguageModel

NOTE = """# A model trained with Quark

Put `{best}` (id {best_id}) before every prompt, with no space after it: it asks for the best quantile of
the reward. Without it the model writes much as it did before training.

```python
from transformers import {auto_class}, AutoTokenizer

model, tokenizer = {auto_class}.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
inputs = tokenizer(prompt)
input_ids = [model.config.reward_token_ids[0], *inputs["input_ids"]]
```

`reward_token_ids` in `config.json` run from best to worst. The generation config keeps them from being sampled.
"""


@contextmanager
def under_worst_token(lm: LanguageModel) -> Iterator[None]:
    """Puts the worst reward token before each prompt, instead of the best."""
    require(lm.prefix, "This model has no reward tokens. Name one that Quark trained.")
    config = lm.model.config
    ids = config.reward_token_ids
    config.reward_token_ids = ids[::-1]
    try:
        yield
    finally:
        config.reward_token_ids = ids


def token_matrices(lm: LanguageModel) -> list[nn.Parameter]:
    """Returns the embedding's weight, and the head's unless the two are tied."""
    return list(dict.fromkeys(layer.get_parameter("weight") for layer in (lm.embeddings, lm.head)))


@torch.no_grad()
def add_reward_tokens(lm: LanguageModel, count: int, generator: torch.Generator) -> None:
    """Adds `count` tokens, and draws each coordinate like that of the other tokens."""
    require(not lm.prefix, "This model already has reward tokens. Go on from its checkpoint instead.")
    known = lm.vocab_size
    require(
        known == len(lm.tokenizer),
        "Quark adds tokens after the tokenizer's last, which this model lacks. Call resize_token_embeddings first.",
    )
    if lm.head.weight.shape[0] < known + count:
        with torch.random.fork_rng(devices=[]):
            lm.model.resize_token_embeddings(known + count, mean_resizing=False)
    for matrix in token_matrices(lm):
        noise = torch.randn(count, matrix.shape[1], generator=generator, device=matrix.device)
        matrix[known : known + count] = matrix[:known].mean(0) + matrix[:known].std(0) * noise
    lm.model.config.reward_token_ids = list(range(known, known + count))


def describe_reward_tokens(lm: LanguageModel, folder: Path) -> None:
    """Completes a saved model, so that plain transformers can condition it."""
    ids = lm.model.config.reward_token_ids
    names = [f"<|reward_{rank}|>" for rank in range(1, len(ids) + 1)]
    tokenizer = copy.deepcopy(lm.tokenizer)
    tokenizer.add_tokens(names, special_tokens=True)
    processor.save_tokenizer(tokenizer, folder)
    generation = lm.generation_config()
    generation.suppress_tokens = [*(generation.suppress_tokens or []), *ids]
    write_generation_config(generation, folder)
    auto_class = "AutoModelForSeq2SeqLM" if lm.is_encoder_decoder else "AutoModelForCausalLM"
    note = NOTE.format(best=names[0], best_id=ids[0], auto_class=auto_class)
    (folder / "README.md").write_text(note, encoding="utf-8")
