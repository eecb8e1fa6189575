"""The quick search for stop strings against the one that decodes the whole text."""

import random
from unittest import mock

import pytest
import spelling
import tiny
import transformers as tf
from tokenizers import Tokenizer, decoders, models

from textenv.core.stop_rules import StopRules

TEXT = "a b hi.\n\né猫 b: <|im_end|><|im_start|>"
STOPS = [
    "\n\n",
    " b",
    "b ",
    "a.",
    "hi b",
    "i",
    "猫",
    "é猫",
    "猫\n",
    "é a",
    "<|im_end|>",
    "a<|im_end|>b",
    "  ",
]


def byte_fallback():
    tokens = [*spelling.SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁b", "."]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    core = Tokenizer(models.BPE(vocabulary, [("▁", "b")], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    built = tf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    built.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    return built


@pytest.mark.parametrize("kind", ["bytes", "metaspace", "wordpiece", "byte_fallback", "words"])
def test_a_stop_string_is_found_at_the_same_token(kind):
    tokenizer = {"byte_fallback": byte_fallback, "words": tiny.tokenizer}.get(kind)
    tokenizer = tokenizer() if tokenizer else spelling.tokenizer(kind)
    parts = [*TEXT[:13], "▁b", " b", "hi", "\n\n", "<|im_end|>", "<|im_start|>", "<s>"]
    runs = [tokenizer.encode(part, add_special_tokens=False) for part in parts]
    runs += [
        [token] for token in tokenizer.encode(TEXT, add_special_tokens=False)
    ]  # Also parts of characters.
    choose, late_stops = random.Random(0), 0
    for stop in STOPS:
        rules = StopRules(tokenizer, 40, frozenset(), (stop, "never"))
        for attempt in range(6):
            # The stop is spelled out at the end, unless chance has spelled it earlier.
            ids = [token for run in choose.choices(runs, k=12) for token in run]
            ids += tokenizer.encode(stop + " a", add_special_tokens=False)
            for length in range(1, len(ids) + 1):
                reason = rules.finish_reason(ids[:length], attempt % 2)
                assert rules.new_finish_reason(ids[:length], attempt % 2) == reason, (stop, ids[:length])
                if reason:
                    late_stops += length > 8
                    break
    assert late_stops >= 3


def test_the_work_for_a_token_does_not_grow_with_the_text():
    tokenizer = spelling.tokenizer()
    env = tiny.env(tokenizer=tokenizer, max_new_tokens=1000, stop_strings=["User:"])
    ids = tokenizer.encode("a: b, é " * 50)
    env.reset()
    with mock.patch.object(tokenizer, "decode", wraps=tokenizer.decode) as decode:
        for token in ids:
            env.step(token)
    assert decode.call_count < len(ids) / 5
    assert max(len(call.args[0]) for call in decode.call_args_list) < 16
