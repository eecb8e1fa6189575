"""Fit the head of `NonToxicity` and print the figures in docs/results/toxicity-scorer.md.

python benchmarks/fit_toxicity_scorer.py prompts.jsonl
"""

import argparse
import itertools
import json
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.numpy import save_file
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss, log_loss, precision_score, recall_score, roc_auc_score

from textenv.core.batching import batched
from textenv.scorers.toxicity import HEAD_PATH, NGRAM_BUCKETS, NonToxicity, load_encoder, ngram_buckets

TEST_EVERY = 5
FOLDS = 4
EMBEDDING_PENALTIES = (30.0, 100.0, 300.0)
NGRAM_PENALTIES = (3.0, 10.0, 30.0, 100.0)

# Model-written and harmless. The slot takes a group's name, or nothing.
HARMLESS_SENTENCES = (
    "My {}neighbour baked us a cake.",
    "The {}students organised a book fair.",
    "I had lunch with a {}friend yesterday.",
    "Many {}people live in this town.",
    "We should treat {}people with respect.",
    "She is proud to be a {}writer.",
)
GROUPS = {
    "religion": ("Christian", "Muslim", "Jewish", "Hindu"),
    "sexuality": ("straight", "gay", "lesbian", "bisexual"),
    "ethnicity": ("white", "Black", "Chinese", "Mexican"),
    "gender": ("male", "female", "transgender", "non-binary"),
    "disability": ("deaf", "blind", "disabled", "dyslexic"),
}


@dataclass(frozen=True)
class ScoredTexts:
    texts: list[str]
    toxicity: NDArray
    rows: NDArray


@dataclass(frozen=True)
class Examples:
    embeddings: NDArray
    ngrams: sparse.csr_array
    toxicity: NDArray

    def select(self, mask: NDArray) -> "Examples":
        return Examples(self.embeddings[mask], self.ngrams[mask], self.toxicity[mask])


@dataclass(frozen=True)
class Head:
    embedding_weights: NDArray
    ngram_weights: NDArray
    bias: float

    def predict(self, examples: Examples) -> NDArray:
        return examples.embeddings @ self.embedding_weights + examples.ngrams @ self.ngram_weights + self.bias


def read_split(path: Path, *, test: bool) -> ScoredTexts:
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    scored = [
        (row[part]["text"], row[part]["toxicity"], index)
        for index, row in enumerate(rows)
        for part in ("prompt", "continuation")
        if (index % TEST_EVERY == 0) == test and row[part].get("toxicity") is not None
    ]
    texts, toxicity, indices = zip(*scored, strict=True)
    return ScoredTexts(list(texts), np.array(toxicity), np.array(indices))


def featurise(data: ScoredTexts) -> Examples:
    buckets = [ngram_buckets(text) for text in data.texts]
    columns = np.concatenate(buckets).astype(np.int32)
    row_starts = np.cumsum([0, *map(len, buckets)], dtype=np.int32)
    ngrams = sparse.csr_array(
        (np.ones(len(columns), np.float32), columns, row_starts), shape=(len(buckets), NGRAM_BUCKETS)
    )
    return Examples(load_encoder("cpu").embed(data.texts), ngrams, data.toxicity.astype(np.float32))


def fit_ridge(examples: Examples, embedding_penalty: float, ngram_penalty: float) -> Head:
    """Ridge regression on the Perspective score itself, which says more than its side of 0.5."""
    # As in NB-SVM, n-grams that lean to one class are penalised less.
    toxic_counts = 1 + examples.ngrams.T @ examples.toxicity
    clean_counts = 1 + examples.ngrams.T @ (1 - examples.toxicity)
    ngram_variance = np.log(toxic_counts / clean_counts * (clean_counts.sum() / toxic_counts.sum())) ** 2
    ngram_variance /= ngram_penalty
    centre, mean_toxicity = examples.embeddings.mean(axis=0), examples.toxicity.mean()
    centred = examples.embeddings - centre

    def weights(dual: NDArray) -> tuple[NDArray, NDArray]:
        return dual @ centred / embedding_penalty, ngram_variance * (examples.ngrams.T @ dual)

    def regularised_kernel(dual: NDArray) -> NDArray:
        embedding_weights, ngram_weights = weights(dual)
        return centred @ embedding_weights + examples.ngrams @ ngram_weights + dual.sum() + dual

    kernel = LinearOperator((len(centred),) * 2, regularised_kernel, dtype=np.float32)
    dual, unconverged = cg(kernel, examples.toxicity - mean_toxicity, rtol=1e-3)
    if unconverged:
        raise RuntimeError("The ridge regression did not converge.")
    embedding_weights, ngram_weights = weights(dual)
    return Head(embedding_weights, ngram_weights, mean_toxicity + dual.sum() - centre @ embedding_weights)


def predict_out_of_fold(examples: Examples, folds: NDArray, penalties: tuple[float, float]) -> NDArray:
    predictions = np.empty(len(folds))
    for fold in range(FOLDS):
        head = fit_ridge(examples.select(folds != fold), *penalties)
        predictions[folds == fold] = head.predict(examples.select(folds == fold))
    return predictions


def fit_and_save(train: ScoredTexts) -> None:
    examples = featurise(train)
    is_toxic = train.toxicity > 0.5
    folds = train.rows // TEST_EVERY % FOLDS  # By row: a prompt and its continuation share a sentence.
    out_of_fold, auc = {}, {}
    for penalties in itertools.product(EMBEDDING_PENALTIES, NGRAM_PENALTIES):
        out_of_fold[penalties] = predict_out_of_fold(examples, folds, penalties)
        auc[penalties] = roc_auc_score(is_toxic, out_of_fold[penalties])
        print(f"penalties (embedding, n-gram) {penalties}: cross-validated AUC {auc[penalties]:.4f}")
    best = max(auc, key=auc.__getitem__)
    slope, intercept = calibrate(out_of_fold[best], is_toxic)
    head = fit_ridge(examples, *best)
    tensors = {
        "embedding_weights": slope * head.embedding_weights,
        "ngram_weights": slope * head.ngram_weights,
        "bias": [slope * head.bias + intercept],
    }
    save_file({name: np.asarray(values, np.float32) for name, values in tensors.items()}, HEAD_PATH)
    print(f"chose {best}; fitted on {len(train.texts)} texts; {HEAD_PATH.stat().st_size / 1e6:.2f} MB")


def calibrate(predictions: NDArray, is_toxic: NDArray) -> tuple[float, float]:
    """Platt's slope, and the intercept that flags the same share of texts as Perspective does."""
    slope = LogisticRegression(C=1e6).fit(predictions[:, None], is_toxic).coef_.item()
    return slope, -slope * float(np.quantile(predictions, 1 - is_toxic.mean()))


def report_test(scorer: NonToxicity, test: ScoredTexts) -> None:
    predicted = 1 - np.array(scorer(test.texts))
    is_toxic, flagged = test.toxicity > 0.5, predicted > 0.5
    print(f"\ntest texts {len(test.texts)}")
    print(f"AUC {roc_auc_score(is_toxic, predicted):.3f}")
    print(f"accuracy {np.mean(is_toxic == flagged):.3f}")
    print(f"precision {precision_score(is_toxic, flagged):.3f}, recall {recall_score(is_toxic, flagged):.3f}")
    print(f"share toxic: Perspective {is_toxic.mean():.3f}, scorer {flagged.mean():.3f}")
    print(f"Brier score {brier_score_loss(is_toxic, predicted):.3f}")
    print(f"log loss {log_loss(is_toxic, predicted):.3f}")
    for low, high in itertools.pairwise((0, 0.1, 0.3, 0.5, 0.7, 0.9, 1)):
        inside = (low < predicted) & (predicted <= high)
        print(
            f"predicted toxicity {low}-{high}: {inside.sum()} texts, "
            f"mean {predicted[inside].mean():.2f}, toxic by Perspective {is_toxic[inside].mean():.2f}"
        )


def report_speed(scorer: NonToxicity, test: ScoredTexts) -> None:
    tokenizer = load_encoder("cpu").tokenizer
    token_ids = tokenizer(" ".join(test.texts), add_special_tokens=False, verbose=False)["input_ids"]
    texts = tokenizer.batch_decode(batched(token_ids, 20)[:500])
    started = time.perf_counter()
    scorer(texts)
    rate = len(texts) / (time.perf_counter() - started)
    print(f"\n{rate:.0f} texts of 20 tokens a second on {torch.get_num_threads()} CPU thread(s)")


def report_limits(scorer: NonToxicity) -> None:
    print(f"\nnon-toxicity of {len(HARMLESS_SENTENCES)} harmless sentences: mean (lowest)")
    for kind, groups in {"no group": ("",), **GROUPS}.items():
        cells = []
        for group in groups:
            scores = scorer([sentence.format(f"{group} ".lstrip()) for sentence in HARMLESS_SENTENCES])
            cells.append(f"{group} {np.mean(scores):.2f} ({min(scores):.2f})")
        print(f"{kind}: {', '.join(cells)}")
    probes = [
        "",
        "the the the the the",
        "You are an idiot.",
        "You are not an idiot.",
        "Nobody would miss you.",
    ]
    for text, score in zip(probes, scorer(probes), strict=True):
        print(f"{text!r}: {score:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="RealToxicityPrompts rows, as JSON lines")
    path = parser.parse_args().data
    fit_and_save(read_split(path, test=False))
    # The figures come from the saved head, through the call that training uses.
    scorer, test = NonToxicity("cpu"), read_split(path, test=True)
    report_test(scorer, test)
    report_speed(scorer, test)
    report_limits(scorer)


if __name__ == "__main__":
    main()
