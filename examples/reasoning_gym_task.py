"""Brings a task from reasoning-gym: writes its problems as rows that `TextGen-Math-v0` reads.

    pip install reasoning-gym
    python examples/reasoning_gym_task.py sums.jsonl
    textenv train examples/reasoning_gym_task.yaml --prompts sums.jsonl --out runs/sums

Any generator whose answers are numbers can take the place of `chain_sum`.
"""

import argparse
import json
import re
import zlib
from pathlib import Path

import reasoning_gym

# The sum or difference of two numbers from 10 to 99.
GENERATOR = {"name": "chain_sum", "min_terms": 2, "max_terms": 2, "min_digits": 2, "max_digits": 2}


def split_of(question: str) -> str:
    """By the numbers alone, so that `57 + 23` is not tested after `23 + 57` was taught."""
    numbers = " ".join(sorted(re.findall(r"\d+", question)))
    return "test" if zlib.crc32(numbers.encode()) % 5 == 0 else "train"


def problems(count: int) -> list[dict[str, str]]:
    generated = reasoning_gym.create_dataset(size=count, seed=0, **GENERATOR)
    answers = {problem["question"]: problem["answer"] for problem in generated}
    return [
        {"question": question, "answer": answer, "split": split_of(question)}
        for question, answer in answers.items()
    ]


def right_start(completions: list[str], answer: list[str]) -> list[float]:
    """The share of the answer that is right before the first mistake, so that a right sign already earns some."""
    shares = []
    for text, right in zip(completions, answer, strict=True):
        starts = [right[:length] for length in range(1, len(right) + 1)]
        shares.append(sum(map(text.strip().startswith, starts)) / len(right))
    return shares


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes problems from reasoning-gym.")
    parser.add_argument("out", type=Path, help="a new .jsonl file")
    parser.add_argument("--count", type=int, default=4000, help="problems to draw; repeats are left out")
    options = parser.parse_args()
    if options.out.exists():
        parser.error(f"{options.out} exists, and is never overwritten.")
    lines = [json.dumps(row) + "\n" for row in problems(options.count)]
    options.out.write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
