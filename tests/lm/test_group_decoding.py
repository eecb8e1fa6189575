"""Rows that attend to one copy of their prompt, against the model's own forward pass."""

import numpy as np
import pytest
import tiny
import torch
from test_lm import decoded_log_probs, wrapped
from tiny import A, B, C, D

from textenv.agents import GRPO
from textenv.core import Transcript
from textenv.lm import decoder_choice
from textenv.lm.cpu.group_decoding import GroupDecoder
from textenv.lm.decoder_choice import start_decoder

# The groups are mixed and of different sizes. Rows end at different times, and two get replies.
EPISODES = [
    Transcript.of((A, B, C), (D, A)),
    Transcript((B, A, C, D, A, B, C), (1, 2, 5, 6)),
    Transcript((A, B, C, C, D, D, A, B, C, D), (3, 4, 6, 7, 8, 9)),
    Transcript.of((B,), (C, C, A, B, D)),
    Transcript.of((A, B, C), (B,)),
]
STARTS = [Transcript(each.prompt) for each in EPISODES]


@pytest.fixture
def as_if_long(monkeypatch):
    monkeypatch.setattr(decoder_choice, "MIN_COPIED_TOKENS", 1)


@pytest.mark.parametrize(
    ("family", "changes", "shares"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, True),
        ("llama", {"num_attention_heads": 4}, True),
        ("gpt_neox", {}, True),
        ("gemma2", {}, False),
        ("bloom", {}, False),
    ],
)
def test_groups_decode_the_same_or_give_way(family, changes, shares, as_if_long):
    lm = wrapped(tiny.model(family, **changes))
    attention = lm.model.config._attn_implementation
    assert isinstance(start_decoder(lm, STARTS, record=False, prepack=True), GroupDecoder) == shares
    for ours, episode in zip(decoded_log_probs(lm, EPISODES), EPISODES, strict=True):
        np.testing.assert_allclose(ours, tiny.plain_log_probs(lm.model, episode).detach(), atol=1e-4)
    assert lm.model.config._attn_implementation == attention


def test_a_run_is_the_same_with_groups(request):
    def trained():
        options = {"group_size": 4, "trainable_blocks": 1, "learning_rate": 1e-2, "adam": {"eps": 1e-3}}
        agent = tiny.agent(tiny.envs(scorer=tiny.id_sum), tiny.model("llama"), GRPO, **options)
        return tiny.weights(agent.learn(1).learn(1))

    plain = trained()
    request.getfixturevalue("as_if_long")
    torch.testing.assert_close(trained(), plain, atol=1e-4, rtol=0)
