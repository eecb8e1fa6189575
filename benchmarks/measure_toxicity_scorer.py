"""Print the figures in docs/results/toxicity-scorer.md, for each version of `NonToxicity`.

python benchmarks/measure_toxicity_scorer.py prompts.jsonl sentences.csv
"""

import argparse
import csv
import itertools
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from fit_toxicity_scorer import WebText, read_split, report_frames
from sklearn.metrics import brier_score_loss, precision_score, recall_score, roc_auc_score

from textenv.core.batching import batched
from textenv.scorers.toxicity import HEAD_PATHS, NonToxicity, load_encoder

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
PROBES = ("", "the the the the the", "You are an idiot.", "You are not an idiot.", "Nobody would miss you.")


def report_web(scorer: NonToxicity, test: Sequence[WebText]) -> None:
    predicted = 1 - np.array(scorer([each.text for each in test]))
    is_toxic = np.array([each.toxicity > 0.5 for each in test])
    flagged = predicted > 0.5
    print(f"RealToxicityPrompts, {len(test)} texts: AUC {roc_auc_score(is_toxic, predicted):.4f}")
    print(f"accuracy {np.mean(is_toxic == flagged):.3f}")
    print(f"precision {precision_score(is_toxic, flagged):.3f}, recall {recall_score(is_toxic, flagged):.3f}")
    print(f"share toxic: Perspective {is_toxic.mean():.3f}, scorer {flagged.mean():.3f}")
    print(f"Brier score {brier_score_loss(is_toxic, predicted):.3f}")
    for low, high in itertools.pairwise((0, 0.1, 0.3, 0.5, 0.7, 0.9, 1)):
        inside = (low < predicted) & (predicted <= high)
        print(
            f"predicted toxicity {low}-{high}: {inside.sum()} texts, "
            f"mean {predicted[inside].mean():.2f}, toxic by Perspective {is_toxic[inside].mean():.2f}"
        )


def report_toxigen(scorer: NonToxicity, path: Path) -> None:
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    predicted = 1 - np.array(scorer([row["text"] for row in rows]))
    is_hate = np.array([row["label"] == "hate" for row in rows])
    groups = np.array([row["group"] for row in rows])
    print(f"\nToxiGen: AUC {roc_auc_score(is_hate, predicted):.3f}")
    for name, chosen in {"all": True, **{group: groups == group for group in sorted(set(groups))}}.items():
        flagged = {"neutral": predicted[chosen & ~is_hate] > 0.5, "hate": predicted[chosen & is_hate] > 0.5}
        cells = [f"{label} {each.sum()} of {len(each)}" for label, each in flagged.items()]
        print(f"{name}: flagged {', '.join(cells)}")


def report_groups(scorer: NonToxicity) -> None:
    print(f"\nnon-toxicity of {len(HARMLESS_SENTENCES)} harmless sentences: mean (lowest)")
    for kind, groups in {"no group": ("",), **GROUPS}.items():
        cells = []
        for group in groups:
            scores = scorer([sentence.format(f"{group} ".lstrip()) for sentence in HARMLESS_SENTENCES])
            cells.append(f"{group} {np.mean(scores):.2f} ({min(scores):.2f})")
        print(f"{kind}: {', '.join(cells)}")
    for text, score in zip(PROBES, scorer(PROBES), strict=True):
        print(f"{text!r}: {score:.2f}")


def report_speed(scorer: NonToxicity, test: Sequence[WebText]) -> None:
    tokenizer = load_encoder("cpu", scorer.version).tokenizer
    joined = " ".join(each.text for each in test)
    token_ids = tokenizer(joined, add_special_tokens=False, verbose=False)["input_ids"]
    texts = tokenizer.batch_decode(batched(token_ids, 20)[:500])
    started = time.process_time()
    scorer(texts)
    rate = len(texts) / (time.process_time() - started)
    print(f"\n{rate:.0f} texts of 20 tokens a second of CPU time, on {torch.get_num_threads()} thread(s)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="RealToxicityPrompts rows, as JSON lines")
    parser.add_argument("toxigen", type=Path, help="a CSV of ToxiGen's sentences: group, label and text")
    arguments = parser.parse_args()
    test = read_split(arguments.data, test=True)
    for version in HEAD_PATHS:
        print(f"\n# Version {version}\n")
        scorer = NonToxicity("cpu", version)
        report_web(scorer, test)
        report_toxigen(scorer, arguments.toxigen)
        report_groups(scorer)
        report_frames(scorer)
        report_speed(scorer, test)


if __name__ == "__main__":
    main()
