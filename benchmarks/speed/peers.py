"""What the peers' scripts share, in plain transformers."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedTokenizerBase,
    TrainerCallback,
)
from workload import SENTIMENT_MODEL, Turns, Workload, own_scorer

NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}


def trainer_settings(work: Workload, folder: str) -> dict[str, Any]:
    """Everything that would slow a `Trainer` on a CPU is off."""
    return {
        "output_dir": folder,
        "use_cpu": True,
        "bf16": False,
        "activation_checkpointing": False,
        "learning_rate": work.learning_rate,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "temperature": 1.0,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "seed": work.seed,
    }


def load_tokenizer(work: Workload) -> PreTrainedTokenizerBase:
    tokenizer = AutoTokenizer.from_pretrained(work.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def freeze(gpt2: Any, work: Workload) -> None:
    if work.trainable_blocks:
        gpt2.requires_grad_(False)
        gpt2.transformer.h[-work.trainable_blocks :].requires_grad_(True)


def load_scorer(work: Workload) -> Callable[[list[str], list[str]], list[float]]:
    if scorer := own_scorer(work):
        return scorer
    tokenizer = AutoTokenizer.from_pretrained(SENTIMENT_MODEL)
    model = AutoModelForSequenceClassification.from_pretrained(SENTIMENT_MODEL).eval()

    @torch.no_grad()
    def score(prompts: list[str], completions: list[str]) -> list[float]:
        texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        batch = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        return logits.softmax(1)[:, model.config.label2id["POSITIVE"]].tolist()

    return score


class TakingTurns(TrainerCallback):
    """A `Trainer` owns its loop, so it is paused from inside, each time that it has logged a step."""

    def __init__(self, turns: Turns, results: Callable[[dict[str, float]], dict[str, Any]]) -> None:
        self.turns, self.results = turns, results

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.turns.begin()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:  # type: ignore[override]
        self.turns.end(**self.results(logs))
        self.turns.begin()
