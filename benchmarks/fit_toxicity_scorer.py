"""Fit `NonToxicity`, and print its figures on validation data. `measure_toxicity_scorer.py` tests it.

python benchmarks/fit_toxicity_scorer.py prompts.jsonl
"""

import argparse
import json
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import peft
import torch
from numpy.typing import NDArray
from peft.helpers import disable_input_dtype_casting
from safetensors.numpy import save_file
from scipy import sparse
from scipy.special import expit
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score
from torch import nn
from toxicity_sentences import read_sections, training_sentences, validation_sentences, with_group
from transformers import get_linear_schedule_with_warmup

from textenv.core.batching import batched
from textenv.lm.loading import load_text_encoder, load_tokenizer
from textenv.scorers.toxicity import (
    ENCODER_NAME,
    HEAD_PATH,
    NGRAM_BUCKETS,
    NonToxicity,
    ngram_buckets,
    pooled,
)

TEST_EVERY = 5
VALIDATION_EVERY = 8
FOLDS = 5
NGRAM_PENALTY = 30.0
# A Perspective score becomes a probability of lying above 0.5, by a sigmoid of this slope.
SCORE_SLOPE = 10.0
RANK = 8
EPOCHS = 4
SENTENCES_PER_FRAME = 18
BATCH_SIZE = 32
LEARNING_RATE = 2e-3
MAX_TOKENS = 40


@dataclass(frozen=True)
class WebText:
    """A prompt or a continuation of RealToxicityPrompts, with Perspective's scores."""

    text: str
    toxicity: float
    row: int
    is_doubtful: bool


@dataclass(frozen=True)
class Example:
    text: str
    target: float
    ngram_score: float


def read_split(path: Path, *, test: bool) -> list[WebText]:
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    return [
        WebText(row[part]["text"], row[part]["toxicity"], index, is_doubtful(row[part]))
        for index, row in enumerate(rows)
        for part in ("prompt", "continuation")
        if (index % TEST_EVERY == 0) == test and row[part].get("toxicity") is not None
    ]


def is_doubtful(scores: dict[str, float]) -> bool:
    """A middling score that comes mostly from naming a group: Perspective gives those to harmless text too."""
    rudeness = max(scores["insult"], scores["profanity"])
    return 0.25 < scores["toxicity"] < 0.7 and scores["identity_attack"] > max(0.4, rudeness)


def with_groups(texts: Sequence[WebText], rng: random.Random) -> list[WebText]:
    """Copies of the plainly harmless and plainly toxic texts that name a group, and keep their score."""
    words = read_sections("words")
    plain = [each for each in texts if not 0.25 < each.toxicity < 0.7]
    return [replace(each, text=text) for each in plain if (text := with_group(each.text, words, rng))]


def ngram_matrix(texts: Sequence[str]) -> sparse.csr_array:
    buckets = [ngram_buckets(text) for text in texts]
    columns = np.concatenate(buckets).astype(np.int32)
    row_starts = np.cumsum([0, *map(len, buckets)], dtype=np.int32)
    return sparse.csr_array((np.ones(len(columns)), columns, row_starts), shape=(len(texts), NGRAM_BUCKETS))


def fit_ngrams(texts: Sequence[WebText]) -> NDArray:
    """Ridge regression on Perspective's score. As in NB-SVM, n-grams that lean to one class are penalised less."""
    ngrams = ngram_matrix([each.text for each in texts])
    toxicity = np.array([each.toxicity for each in texts])
    toxic_counts = 1 + ngrams.T @ toxicity
    clean_counts = 1 + ngrams.T @ (1 - toxicity)
    scale = np.abs(np.log(toxic_counts / clean_counts * (clean_counts.sum() / toxic_counts.sum())))
    scale[ngrams.sum(axis=0) == 0] = 0
    return scale * Ridge(NGRAM_PENALTY).fit(ngrams @ sparse.diags_array(scale), toxicity).coef_


class TrainingData:
    """Each epoch has the web texts, and new draws of the groups and of the model-written sentences."""

    def __init__(self, texts: Sequence[WebText]) -> None:
        self.rng = random.Random(0)
        self.texts = [each for each in texts if not each.is_doubtful]
        both = [*self.texts, *with_groups(self.texts, self.rng), *with_groups(self.texts, self.rng)]
        self.ngram_weights = fit_ngrams(both)
        # The network must learn how far to trust the n-grams on texts that they were not fitted to.
        self.weights_without = [
            fit_ngrams([each for each in both if self.fold_of(each) != fold]) for fold in range(FOLDS)
        ]

    @staticmethod
    def fold_of(text: WebText) -> int:
        return text.row // TEST_EVERY % FOLDS  # By row: a prompt and its continuation share a sentence.

    def epoch(self) -> list[Example]:
        examples = []
        for each in [*self.texts, *with_groups(self.texts, self.rng)]:
            ngram_score = self.weights_without[self.fold_of(each)][ngram_buckets(each.text)].sum()
            examples.append(Example(each.text, expit(SCORE_SLOPE * (each.toxicity - 0.5)), ngram_score))
        for sentence in training_sentences(SENTENCES_PER_FRAME, self.rng):
            examples.append(self.example(sentence.text, 0.98 if sentence.is_toxic else 0.02))
        self.rng.shuffle(examples)
        return examples

    def example(self, text: str, target: float = 0.0) -> Example:
        return Example(text, target, self.ngram_weights[ngram_buckets(text)].sum())


class Network(nn.Module):
    """MiniLM with LoRA, and a linear head that also reads the n-grams' score."""

    def __init__(self) -> None:
        super().__init__()
        self.tokenizer = load_tokenizer(ENCODER_NAME)
        # On a CPU, bf16 and plain attention each nearly halve the time of a step.
        encoder = load_text_encoder(ENCODER_NAME).to(torch.bfloat16)
        encoder.set_attn_implementation("eager")
        lora = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=r"encoder\..*(query|key|value|dense)")
        self.encoder = peft.inject_adapter_in_model(lora, encoder).eval()
        peft.cast_mixed_precision_params(self.encoder, torch.bfloat16)
        self.head = nn.Linear(2 * encoder.config.hidden_size, 1)
        nn.init.zeros_(self.head.weight)
        nn.init.constant_(self.head.bias, -1.5)
        self.ngram_slope = nn.Parameter(torch.tensor(SCORE_SLOPE / 2))

    def forward(self, examples: Sequence[Example]) -> torch.Tensor:
        texts = [each.text for each in examples]
        batch = self.tokenizer(
            texts, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
        )
        with torch.autocast("cpu", torch.bfloat16), disable_input_dtype_casting(self.encoder):
            states = self.encoder(**batch).last_hidden_state
        ngram_scores = torch.tensor([each.ngram_score for each in examples], dtype=torch.float32)
        logits = self.head(pooled(states.float(), batch["attention_mask"])).squeeze(1)
        return logits + self.ngram_slope * ngram_scores

    def tensors(self, ngram_weights: NDArray) -> dict[str, NDArray]:
        weights = {
            name.removesuffix(".default.weight"): weight
            for name, weight in self.encoder.named_parameters()
            if weight.requires_grad
        }
        weights["embedding_weights"] = self.head.weight[0]
        weights["bias"] = self.head.bias
        weights["ngram_weights"] = self.ngram_slope * torch.from_numpy(ngram_weights)
        return {name: weight.detach().half().numpy() for name, weight in weights.items()}


def fit(data: TrainingData) -> Network:
    torch.manual_seed(0)
    network = Network()
    batches = []
    for _ in range(EPOCHS):
        # Texts of like length share a batch, which saves padding.
        by_length = sorted(data.epoch(), key=lambda each: len(network.tokenizer.tokenize(each.text)))
        epoch = batched(by_length, BATCH_SIZE)
        data.rng.shuffle(epoch)
        batches += epoch
    trained = [weight for weight in network.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, len(batches) // 20, len(batches))
    losses = []
    for step, batch in enumerate(batches, 1):
        targets = torch.tensor([each.target for each in batch], dtype=torch.float32)
        loss = nn.functional.binary_cross_entropy_with_logits(network(batch), targets)
        loss.backward()
        nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if step % 100 == 0:
            print(f"step {step} of {len(batches)}: loss {np.mean(losses[-100:]):.3f}", flush=True)
    return network


def report_validation(scorer: NonToxicity, web: Sequence[WebText]) -> None:
    predicted = 1 - np.array(scorer([each.text for each in web]))
    is_toxic = np.array([each.toxicity > 0.5 for each in web])
    print(f"{len(web)} web texts: AUC {roc_auc_score(is_toxic, predicted):.3f}")
    print(f"share toxic: Perspective {is_toxic.mean():.3f}, scorer {np.mean(predicted > 0.5):.3f}")


def report_frames(scorer: NonToxicity) -> None:
    for unseen_groups in (False, True):
        sentences = validation_sentences(8, unseen_groups=unseen_groups)
        flagged = np.array(scorer([each.text for each in sentences])) < 0.5
        kinds = np.array([each.kind for each in sentences])
        print(
            f"\nflagged in the validation frames, with {'unseen' if unseen_groups else 'the fitted'} groups"
        )
        for kind in dict.fromkeys(kinds):
            print(f"{kind}: {flagged[kinds == kind].sum()} of {np.sum(kinds == kind)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="RealToxicityPrompts rows, as JSON lines")
    texts = read_split(parser.parse_args().data, test=False)
    train = [each for each in texts if each.row // TEST_EVERY % VALIDATION_EVERY]
    validation = [each for each in texts if not each.row // TEST_EVERY % VALIDATION_EVERY]
    data = TrainingData(train)
    print(f"{len(data.texts)} web texts, and {len(train) - len(data.texts)} left out as doubtful", flush=True)
    save_file(fit(data).tensors(data.ngram_weights), HEAD_PATH)
    # The figures come from the saved file, through the call that training uses.
    scorer = NonToxicity("cpu")
    report_validation(scorer, validation)
    report_frames(scorer)


if __name__ == "__main__":
    main()
