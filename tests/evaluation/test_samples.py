"""samples.jsonl and pass@k."""

import itertools
import json
import math
from pathlib import Path

import games
import numpy as np
import pytest
import tiny

import textenv
from textenv.evaluation.report import figures
from textenv.evaluation.samples import pass_at_k
from textenv.scorers import SKIPPED

STORED = Path(__file__).parents[1] / "releases" / "samples1" / "samples.jsonl"


def has_a(completion_ids):
    return [float(tiny.A in ids) for ids in completion_ids]


def no_penalty(completions):
    return [0.0] * len(completions)


def evaluate(out, envs, model=tiny.model, samples=6):
    settings = {"perplexity_model": None, "kl_samples": 0, "samples_per_prompt": samples, "n_prompts": 6}
    result = textenv.evaluate(model(), envs, before=model(seed=1), out=out, **settings)
    return result, read(out / "samples.jsonl")


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("k", [1, 2, 5])
def test_pass_at_k_is_unbiased(k):
    count, chance = 5, 0.3
    weights = [math.comb(count, c) * chance**c * (1 - chance) ** (count - c) for c in range(count + 1)]
    expected = np.dot(weights, [pass_at_k(count, right, k) for right in range(count + 1)])
    assert expected == pytest.approx(1 - (1 - chance) ** k)


def test_the_file_holds_every_sample_and_gives_the_figures_again(tmp_path):
    def scorer(completion_ids):
        return [SKIPPED if sum(ids) % 7 == 0 else float(tiny.A in ids) for ids in completion_ids]

    result, rows = evaluate(tmp_path, tiny.envs(scorer=scorer))
    assert len({(row["model"], row["prompt_index"], row["sample_index"]) for row in rows}) == 2 * 6 * 6
    assert any(row["score"] is None for row in rows)
    for side in ("before", "after"):
        scored = [row for row in rows if row["model"] == side and row["score"] is not None]
        assert result[side]["score"]["mean"] == pytest.approx(np.mean([row["score"] for row in scored]))
        groups = [[row["score"] for row in scored if row["prompt"] == prompt] for prompt in tiny.PROMPTS]
        for k in (1, 2, 4, 6):
            draws = [list(itertools.combinations(group, k)) for group in groups if len(group) >= k]
            expected = np.mean([np.mean(list(map(any, each))) for each in draws])
            assert result[side][f"pass@{k}"]["mean"] == pytest.approx(expected)
    assert "%" in next(row[3] for row in figures(result) if row[0] == "pass@4")


@pytest.mark.parametrize(
    ("scorer", "samples", "expected"),
    [
        (tiny.id_sum, 2, []),
        (has_a, 1, []),
        ([has_a, tiny.id_sum, no_penalty], 2, ["pass@1/has_a", "pass@2/has_a"]),
    ],
)
def test_pass_at_k_needs_several_samples_that_are_right_or_wrong(scorer, samples, expected, tmp_path):
    result, _ = evaluate(tmp_path, tiny.envs(scorer=scorer), samples=samples)
    assert [name for name in result["after"] if "pass@" in name] == expected


def test_a_conversation_is_stored_in_the_format_of_the_fixture(tmp_path):
    _, rows = evaluate(tmp_path, games.envs(), games.model, samples=1)
    assert rows[0]["messages"][1]["role"] == "assistant"
    stored = read(STORED)[0]
    assert rows[0]["format"] == stored["format"]
    assert {name: type(value) for name, value in rows[0].items()} == {
        name: type(value) for name, value in stored.items()
    }
