"""Query heads that read their keys together, against the model's own forward pass."""

import numpy as np
import pytest
import tiny
from test_group_decoding import EPISODES, STARTS
from test_lm import decoded_log_probs, wrapped
from transformers.integrations import sdpa_attention

from textenv.lm.cpu.shared_keys import SharedKeysDecoder
from textenv.lm.decoder_choice import start_decoder

SHARING = {"num_attention_heads": 4, "num_key_value_heads": 2}
SLIDING = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}


@pytest.mark.parametrize(
    ("family", "changes", "shares"),
    [
        ("llama", SHARING, True),
        ("qwen2", SHARING | SLIDING, True),
        ("llama", {"num_attention_heads": 2, "num_key_value_heads": 2}, False),
        ("gemma2", SHARING, False),
        ("gpt2", {}, False),
    ],
)
def test_shared_keys_decode_the_same_or_give_way(family, changes, shares):
    lm = wrapped(tiny.model(family, **changes))
    attention = lm.model.config._attn_implementation
    assert isinstance(start_decoder(lm, STARTS, record=False, prepack=True), SharedKeysDecoder) == shares
    for ours, episode in zip(decoded_log_probs(lm, EPISODES), EPISODES, strict=True):
        np.testing.assert_allclose(ours, tiny.plain_log_probs(lm.model, episode).detach(), atol=1e-4)
    assert lm.model.config._attn_implementation == attention


def test_a_reply_does_not_copy_the_cache_for_each_head(monkeypatch):
    decoder = start_decoder(wrapped(tiny.model("llama", **SHARING)), STARTS[:2], record=False, prepack=True)
    monkeypatch.setattr(sdpa_attention, "repeat_kv", lambda *_: pytest.fail("The cache was copied."))
    decoder.advance([0, 1], [(tiny.A, tiny.B, tiny.C), (tiny.D,)])
    assert decoder.hidden.isfinite().all()
