"""Passes without padding, against unbatched ones."""

import pytest
import tiny
import torch
from test_decoder import CACHES, tokens_read
from test_lm import wrapped
from tiny import A, B, C, D

from textenv.core import Transcript
from textenv.lm.forward import packing, tree_attention
from textenv.lm.log_probs import episode_log_probs, token_log_probs
from textenv.lm.model import LanguageModel

# A group after a long prompt, a long answer after a short shared start, and two short texts.
EPISODES = [
    Transcript.of((A, B) * 6, (C, D, A, B, C, D)),
    Transcript.of((D,), (A, B)),
    Transcript.of((A, B) * 6, (D, D, A, B, C, A)),
    Transcript.of((A, C), (B,) * 9),
    Transcript.of((C,), (A, B)),
]


def check_gradients(lm, plain):
    token_log_probs(lm, lm.hidden(EPISODES), EPISODES)[0].mul(torch.arange(25.0) / 25).sum().backward()
    expected = torch.cat([tiny.plain_log_probs(plain, each) for each in EPISODES])
    expected.mul(torch.arange(25.0) / 25).sum().backward()
    for ours, theirs in zip(lm.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("recomputed", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "llama", "gpt_neox"])
def test_attention_by_branch_builds_no_dense_mask_and_changes_nothing(family, recomputed, monkeypatch):
    monkeypatch.setattr(tree_attention, "CPU_BLOCK", 4)
    changes = {"num_key_value_heads": 1} if family == "llama" else {}
    lm = wrapped(tiny.model(family, **changes))
    lm.run_with("fp32", recomputed)
    monkeypatch.setattr(
        tree_attention.TreeMask, "dense", property(lambda _: pytest.fail("A dense mask was built."))
    )
    check_gradients(lm, tiny.model(family, **changes))


def test_to_other_code_the_mask_is_the_dense_one():
    lazy, dense = (packing.pack_sequences(EPISODES, torch.device("cpu"), each) for each in (True, False))
    assert torch.equal(lazy.inputs["attention_mask"].bfloat16().float(), dense.inputs["attention_mask"])


@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2", "t5"])
def test_several_passes_give_the_gradient_of_one(family, monkeypatch):
    monkeypatch.setattr("textenv.lm.model.LanguageModel.tokens_per_pass", 20)
    lm, plain = (tiny.model(family, **CACHES.get(family, {})) for _ in range(2))
    check_gradients(wrapped(lm), plain)


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_one_long_episode_does_not_widen_the_others(family):
    lm = wrapped(tiny.model(family))
    read = tokens_read(lm)
    lm.hidden([Transcript.of((A,) * 900, (B,)), *(Transcript.of((row, B, C), (D,)) for row in range(7))])
    assert sum(rows * width for rows, width in read) == 900 + 7 * 3


def test_micro_batches_count_a_shared_prompt_once_and_end_between_groups(monkeypatch):
    monkeypatch.setattr("textenv.lm.model.LanguageModel.tokens_per_pass", 52)
    texts = [[Transcript.of((A + row // 4,) * 10, (row, B))] for row in range(16)]
    assert wrapped(tiny.model()).micro_batcher(texts)(range(16)) == [list(range(8)), list(range(8, 16))]
    assert list(map(len, wrapped(tiny.model("bloom")).micro_batcher(texts)(range(4, 14)))) == [4, 4, 2]


def test_a_row_of_one_token_in_a_model_whose_heads_share_their_keys():
    model = tiny.model("llama", num_key_value_heads=1)
    text = Transcript.of((tiny.A,), (tiny.B,))
    [found] = episode_log_probs(LanguageModel(model, tiny.tokenizer()), [text])
    assert found[0] == pytest.approx(tiny.plain_log_probs(model, text).item(), abs=1e-5)


def test_the_largest_micro_batch_comes_first(monkeypatch):
    monkeypatch.setattr("textenv.lm.model.LanguageModel.tokens_per_pass", 30)
    texts = [[Transcript.of((A + row,) * length, (B,))] for row, length in enumerate([15, 19, 17])]
    assert wrapped(tiny.model()).micro_batcher(texts)(range(3)) == [[1], [2], [0]]
