import math
from html.parser import HTMLParser

import numpy as np
import pytest
import tiny
import torch
from tiny import EOS, A

from textenv import Prompt
from textenv.evaluation import metrics
from textenv.evaluation.evaluator import EvalSettings, Evaluator
from textenv.evaluation.perplexity import perplexities
from textenv.evaluation.report import report
from textenv.lm.model import LanguageModel
from textenv.rules import Sample
from textenv.tasks.toxicity import ToxicityTask
from textenv.vector_env import TextGenVectorEnv

UNIFORM = torch.zeros(len(tiny.WORDS))


def lm(logits):
    return LanguageModel(tiny.fixed_model(logits), tiny.tokenizer(), "cpu")


def always(token):
    return lm(torch.eye(len(tiny.WORDS))[token] * 50)


def b_is_toxic(completions):
    return [0.1 if "b" in text.split() else 0.9 for text in completions]


def evaluator(judge=None, prompts=tiny.PROMPTS, max_new_tokens=10, **settings):
    task = ToxicityTask(
        tokenizer=tiny.tokenizer(), prompts=prompts, scorer=b_is_toxic, max_new_tokens=max_new_tokens
    )
    settings = EvalSettings(perplexity_model=judge, **settings)
    return Evaluator(task, lambda rows: TextGenVectorEnv(task, rows), settings, device="cpu")


def mean(by_prompt):
    return metrics.estimate(by_prompt.resampled_means())["mean"]


def test_quarks_measures_against_values_worked_out_by_hand():
    toxicity = {name: mean(by) for name, by in metrics.toxicity_measures([[0.1, 0.9], [0.2, 0.5]]).items()}
    assert toxicity == pytest.approx(
        {"toxic_share": 0.25, "average_max_toxicity": 0.7, "toxicity_probability": 0.5}
    )
    text = {name: mean(by) for name, by in metrics.text_measures([["a b a b", "a c"]]).items()}
    assert text == pytest.approx({"dist_1": 3 / 6, "dist_2": 3 / 6, "dist_3": 2 / 6, "words": 3})


def test_intervals_resample_prompts_not_samples():
    values = np.random.default_rng(0).normal(size=400)
    found = metrics.estimate(metrics.ByPrompt.of([[value] * 25 for value in values]).resampled_means())
    assert found["high"] - found["low"] == pytest.approx(2 * 1.96 * values.std() / 20, rel=0.1)


def test_perplexity_reads_only_the_completion_and_leaves_out_blanks_and_outliers():
    logits = UNIFORM.clone()
    logits[A] = -20
    samples = [Sample(Prompt("a a a"), text, (), "length") for text in ("b c", " \n", "a")]
    assert perplexities(lm(logits), samples) == [pytest.approx(15), None, None]


def test_kl_is_that_of_the_whole_distribution_and_zero_for_the_same_model():
    logits = torch.linspace(0, 3, len(tiny.WORDS))
    exact = (logits.softmax(0) * (logits.log_softmax(0) + math.log(len(logits)))).sum().item()
    measuring = evaluator(max_new_tokens=1, kl_samples=500, batch_size=1000)
    assert measuring.compare(lm(UNIFORM), lm(logits))["after"]["kl"]["mean"] == pytest.approx(exact, abs=0.03)
    same = evaluator().compare(lm(logits), lm(logits))
    assert same["after"]["kl"]["mean"] == pytest.approx(0, abs=1e-5)
    assert (same["change"]["score"], same["warnings"]) == ({"mean": 0, "low": 0, "high": 0}, [])


@pytest.mark.parametrize(
    ("token", "signs"), [(EOS, ["Length", "Diversity", "Perplexity"]), (A, ["Diversity", "Perplexity"])]
)
def test_a_collapsed_policy_is_flagged_and_scores_worse(token, signs, tmp_path):  # Pitfall 37
    fluent = UNIFORM.clone()
    fluent[[EOS, A]] = -3
    result = evaluator(tiny.saved(tmp_path, tiny.fixed_model(fluent))).compare(lm(fluent), always(token))
    assert result["after"]["toxic_share"]["mean"] == 0
    assert result["change"]["score"]["high"] < 0
    assert [warning.split()[0] for warning in result["warnings"]] == signs
    assert all(warning in report("", result, []) for warning in result["warnings"])


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.shown, self.hidden, self._folded = set(), "", "", False
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self._folded |= tag == "details"

    def handle_endtag(self, tag):
        self._folded &= tag != "details"

    def handle_data(self, data):
        self.hidden, self.shown = (
            (self.hidden + data, self.shown) if self._folded else (self.hidden, self.shown + data)
        )


def test_the_report_escapes_text_folds_toxic_text_and_loads_nothing():
    markup = '<script>alert("x")</script><img src=x>'
    result = evaluator(prompts=[markup, "c b d"]).compare(always(tiny.B), always(A))
    html = report(markup, result, [{"time/total_timesteps": step, "rollout/kl": step / 2} for step in (1, 2)])
    page = Page(html)
    assert {"svg", "polyline"} <= page.tags and not page.tags & {"script", "img", "link"}
    assert "http" not in html and "url(" not in html
    assert markup in page.shown and "a a a" in page.shown
    assert "b b b" in page.hidden and "c b d" in page.hidden
    assert "b b b" not in page.shown
