"""Results that are computed in several passes come back in the order of their episodes."""

import numpy as np
import tiny

from textenv.core import Transcript
from textenv.lm import log_probs
from textenv.lm.model import LanguageModel


def test_log_probs_in_several_passes_are_those_of_one(monkeypatch):
    lm = LanguageModel(tiny.model(), tiny.tokenizer(), "cpu")
    episodes = [Transcript.of((7,), (8, 9)), Transcript.of((8,), (9, 10, 11, 7, 8, 9))]
    expected = log_probs.episode_log_probs(lm, episodes)
    monkeypatch.setattr(log_probs, "TOKENS_PER_PASS", 8)
    for found, own in zip(log_probs.episode_log_probs(lm, episodes), expected, strict=True):
        np.testing.assert_allclose(found, own, atol=1e-5)
