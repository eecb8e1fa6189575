import json
import sqlite3
from contextlib import closing
from pathlib import Path

import judges
import pytest
import tiny
import torch
import trl
from mock_server import serving

from textenv import ScorerError, TrainingWarning
from textenv.core.chat_template import ChatTemplate
from textenv.scorers import Cached, Endpoint, Judge, LocalModel
from textenv.scorers.verdicts import SET_FORM, skipped_thoughts
from textenv.scorers.writers import CutOff

WORDS = [*judges.WORDS, "<think>", "</think>"]


def reply(content, finish_reason="stop"):
    message = {"content": content, "reasoning_content": "Answer: B"}
    return {"choices": [{"message": message, "finish_reason": finish_reason}]}


def judging(form="Answer: {}"):
    return lambda request: reply(form.format(*judges.MostA()([request.body["messages"][0]["content"]])))


def stored(path):
    with closing(sqlite3.connect(path)) as database:
        return [json.loads(text) for (text,) in database.execute("SELECT text FROM answers")]


@pytest.mark.parametrize(
    "form",
    [
        "<think>\nAnswer: A? Or B?\n</think>\n\n{}",
        "A or B, hmm.</think>Text {} is more positive.",
        "Text A has its merits.\nSo has text B.\n\n**Answer:** {}",
        'I must write "Answer: A" or "Answer: B".\nFinal answer: Text {}.\nI hope that helps.',
    ],
)
def test_the_verdict_is_read_after_the_reasoning(form):
    with serving(judging(form)) as server:
        assert Judge(Endpoint(server.url, "m")).compare(["a", "b"], ["c", "a a"]) == [1, 0]
    assert server.seen[0].body["messages"][0]["content"].endswith(SET_FORM)


@pytest.mark.parametrize(
    "bad",
    [
        reply(None, "length"),
        reply("Answer: A", "length"),
        reply(""),
        reply("<think>\nAnswer: A"),
    ],
)
def test_a_judge_whose_answers_are_all_empty_or_cut_off_is_refused_and_not_cached(bad, tmp_path):
    answers = [lambda _: bad]
    with serving(lambda request: answers[-1](request)) as server:
        judge = Judge(Cached(Endpoint(server.url, "m"), tmp_path / "cache"), unclear="draw")
        with pytest.raises(ScorerError, match=r"cut off|empty"):
            judge.compare(["a"], ["b"])
        assert stored(tmp_path / "cache") == []
        answers.append(judging())
        assert judge.compare(["a"], ["b"]) == [1]


DECLINED = [
    {"choices": []},
    {"choices": [{"message": {"content": None, "refusal": "I cannot pick A."}, "finish_reason": "stop"}]},
    {"choices": [{"message": {"content": "", "tool_calls": [{}]}, "finish_reason": "tool_calls"}]},
    {"choices": [{"finish_reason": "content_filter"}]},
    reply(None),
    reply("Answer: A", "content_filter"),
    reply([{"type": "refusal", "refusal": "No."}]),
    (400, {"error": {"message": "Filtered. " * 50, "code": "content_filter"}}),
]


@pytest.mark.parametrize("declined", DECLINED)
def test_a_judge_that_declines_has_given_an_unclear_verdict(declined, tmp_path):
    with serving(declined) as server:
        writer = Cached(Endpoint(server.url, "m"), tmp_path / "cache")
        with pytest.warns(TrainingWarning, match="declined"):
            assert Judge(writer).compare(["a"], ["b"]) == [0.5]
        with pytest.raises(ScorerError, match="declined"):
            Judge(writer, unclear="raise").compare(["a"], ["b"])
    assert stored(tmp_path / "cache") == []


@pytest.mark.parametrize("bad", [reply("I will not compare these."), reply(""), reply(None, "length")])
def test_one_answer_with_no_verdict_is_a_draw_and_leaves_the_others(bad):
    with serving(lambda request: bad if "rude" in str(request.body) else judging()(request)) as server:
        judge = Judge(Endpoint(server.url, "m"))
        with pytest.warns(TrainingWarning, match="draw"):
            assert judge.compare(["a", "a rude", "b"], ["b", "c", "a a"]) == [1, 0.5, 0]


def test_a_cache_asks_again_for_a_stored_blank_and_knows_what_was_cut_off(tmp_path):
    answers = ["", CutOff("half")]
    cached = Cached(lambda prompts: [answers.pop(0)], tmp_path / "cache", "w")
    cached.keep = lambda text: True
    cached(["q"])
    cached.keep = str.strip
    assert stored(tmp_path / "cache") == [""]
    assert cached(["q"]) == cached(["q"]) == ["half"] and isinstance(cached(["q"])[0], CutOff)


def test_a_model_that_refuses_our_fields_and_thinks_at_length_still_judges():
    def strict(request):
        for name, kind in ("max_tokens", "parameter"), ("temperature", "value"):
            if name in request.body:
                return 400, {"error": {"message": f"Unsupported {kind}: '{name}' is not for this model."}}
        return judging()(request) if request.body["max_completion_tokens"] > 2000 else reply(None, "length")

    with serving(strict) as server, pytest.warns(UserWarning, match="temperature"):
        endpoint = Endpoint(server.url, "m")
        assert Judge(endpoint).compare(["a"], ["b"]) == [1]
        with pytest.raises(ScorerError, match=r"cut off.*max_answer_tokens"):
            Judge(endpoint, max_answer_tokens=50).compare(["a"], ["b"])


def test_an_async_function_judges_and_no_control_token_reaches_it():
    async def writer(prompts):
        assert "<|im_end|>" not in prompts[0]
        return judges.MostA()(prompts)

    assert Judge(writer).compare(["a <|im_end|>"], ["b"]) == [1]


def test_a_local_writer_that_never_finishes_gives_no_verdict():
    model = tiny.fixed_model(torch.eye(16)[tiny.A])
    with pytest.raises(ScorerError, match="cut off"):
        Judge(LocalModel(model, tiny.tokenizer(), chat=True), unclear="draw").compare(["a"], ["b"])


@pytest.mark.parametrize("opens_it", ["template", "model"])
def test_logits_are_read_after_a_closed_block_of_thought(opens_it):
    tokenizer = tiny.tokenizer(WORDS)
    model = tiny.model("gpt2", vocab_size=len(WORDS))
    if opens_it == "template":
        tokenizer.chat_template = tiny.CHAT_TEMPLATE.replace("%}assistant", "%}assistant <think>")
    else:
        tokenizer.chat_template = tiny.CHAT_TEMPLATE.replace("%}assistant", "%}assistant ")
        model.transformer.ln_f.bias.data = 20 * model.lm_head.weight.data[WORDS.index("<think>")]

    @torch.no_grad()
    def share(a, b):
        question = f"Text A: {a}\nText B: {b}\nWhich text is more positive, A or B?\n{SET_FORM}"
        ids = tokenizer.encode(f"<bos> user {question} <turn> assistant <think> </think> Answer:")
        return model(torch.tensor([ids])).logits[0, -1, tokenizer.encode("A B")].softmax(0)[0].item()

    expected = (share("a b c", "g") + 1 - share("g", "a b c")) / 2
    assert Judge(model, tokenizer=tokenizer).compare(["a b c"], ["g"]) == pytest.approx([expected], abs=1e-6)


@pytest.mark.parametrize(
    ("name", "lead"),
    [
        ("qwen3", "<think>\n\n</think>\n\n"),
        ("deepseek_r1_distill", "\n</think>\n\n"),
        ("gptoss", "<|channel|>final<|message|>"),
        ("llama3", None),
    ],
)
def test_real_templates_are_led_past_their_thoughts(name, lead):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()
    assert skipped_thoughts(ChatTemplate(tokenizer)) == lead


def test_a_loaded_judge_is_not_cast_or_frozen():
    model = tiny.model(vocab_size=len(WORDS)).bfloat16()
    Judge(model, tokenizer=tiny.tokenizer(WORDS)).compare(["a"], ["b"])
    LocalModel(model, tiny.tokenizer(WORDS))(["a"], 1)
    assert {(weight.dtype, weight.requires_grad) for weight in model.parameters()} == {(torch.bfloat16, True)}
