"""How often a judge picks the better text of labelled pairs: in each order, and with both combined.

python benchmarks/judge_accuracy.py review_pairs.csv google/flan-t5-small [--examples]
"""

import argparse
import time

import numpy as np

from textenv.data import read_rows
from textenv.scorers.judge import Judge, outcome

# Never measured on, so that runs with and without examples see the same pairs.
KEPT_FOR_EXAMPLES = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", help="a file with the columns A, B and answer")
    parser.add_argument("model")
    parser.add_argument("--examples", action="store_true", help="show the first two pairs as examples")
    options = parser.parse_args()

    rows = [row for _, row in read_rows(options.pairs, ["A", "B", "answer"])]
    examples, rows = rows[:KEPT_FOR_EXAMPLES], rows[KEPT_FOR_EXAMPLES:]
    better = [row[row["answer"]].strip() for row in rows]
    worse = [row["B" if row["answer"] == "A" else "A"].strip() for row in rows]
    judge = Judge(options.model, noun="review", examples=examples if options.examples else None)

    # The judge gives only the combined verdict, so each order's P(A) is noted on the way.
    shares: list[float] = []
    read = judge._reader.read

    def read_and_note(questions: list[str]) -> list[float]:
        shares.extend(read(questions))
        return shares

    vars(judge._reader)["read"] = read_and_note
    start = time.process_time()
    verdicts = [outcome(verdict) for verdict in judge.compare(better, worse)]
    seconds = time.process_time() - start

    # Each pair is asked in alphabetical order first.
    asked = np.reshape(shares, (len(rows), 2))
    first, second = np.where(np.less(better, worse)[:, None], asked, asked[:, ::-1]).T
    print(
        f"{len(rows)} pairs. Right with the better text first: {np.mean(first > 0.5):.0%}, "
        f"second: {np.mean(second < 0.5):.0%}, both orders: {np.mean(verdicts):.0%}. "
        f"{len(shares) / seconds:.1f} questions a CPU second."
    )


if __name__ == "__main__":
    main()
