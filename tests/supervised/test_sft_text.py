"""The examples that sft makes of demonstrations."""

import pytest
import spelling
import tiny
import transformers as tf

from textenv.errors import InputError
from textenv.supervised import SFT

FORGETS = spelling.CHATML.replace("m.content", "m.content if loop.last else m.content.split('|')[-1]")
ENDLESS = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
    "{{ '<|assistant|>' if add_generation_prompt }}"
)


def chat(*turns):
    return [{"role": ("user", "assistant")[index % 2], "content": turn} for index, turn in enumerate(turns)]


def trainer(tokenizer, rows, family="gpt2", stop=2, **options):
    model = tiny.model(family, vocab_size=len(tokenizer), eos_token_id=stop)
    return SFT(model, rows, **{"tokenizer": tokenizer, "test_share": 0, "device": "cpu"} | options)


def learned(tokenizer, rows, **options):
    return [tokenizer.decode(each.completion) for each in trainer(tokenizer, rows, **options).examples]


@pytest.mark.parametrize("kind", spelling.KINDS)
def test_a_conversation_is_one_example_of_the_templates_ids(kind):
    tokenizer = spelling.tokenizer(kind)
    messages = chat("x", "y", "z", "w")
    [example] = trainer(tokenizer, [{"messages": messages}]).examples
    assert list(example.ids) == tokenizer.apply_chat_template(messages)["input_ids"][: len(example.ids)]
    assert tokenizer.convert_ids_to_tokens(example.completion) == ["y", "<|im_end|>", "w", "<|im_end|>"]


@pytest.mark.parametrize(
    ("template", "options"),
    [(FORGETS, {}), (spelling.CHATML, {"family": "t5"}), (spelling.CHATML, {"max_tokens": 30})],
)
def test_otherwise_each_answer_is_an_example(template, options):
    rows = [{"messages": chat("x", "why|y", "z", "w")}]
    assert learned(spelling.tokenizer(template=template), rows, **options) == [
        "why|y<|im_end|>",
        "w<|im_end|>",
    ]


def test_a_conversation_is_on_one_side_of_the_split():
    rows = [{"messages": chat(letter, f"?|{letter}", "z", letter)} for letter in "abcdefgh"]
    sft = trainer(spelling.tokenizer(template=FORGETS), rows, test_share=0.5)
    answers = [{each.completion[-2] for each in side} for side in (sft.examples, sft.held_out)]
    assert len(answers[0]) == len(answers[1]) == 4


def test_answers_in_a_prompt_column_are_not_learned():
    rows = [{"prompt": chat("x", "y", "z"), "completion": "w<|im_end|>"}]
    assert learned(spelling.tokenizer(), rows) == ["w<|im_end|>"]


def test_a_model_may_stop_by_beginning_the_next_turn():
    tokenizer = spelling.tokenizer(template=ENDLESS, tags=["<|user|>", "<|assistant|>"])
    rows = [{"messages": chat("x", "y", "z", "w")}]
    assert learned(tokenizer, rows, stop=tokenizer.convert_tokens_to_ids("<|user|>")) == [
        "y<|user|>w<|user|>"
    ]


def test_the_prompt_keeps_its_tokens_where_the_answer_would_merge_with_them():
    tokenizer = spelling.tokenizer(template=spelling.CHATML.replace("m.content", "'\\n' + m.content"))
    [example] = trainer(tokenizer, [{"messages": chat("x", "y")}]).examples
    asked = tokenizer.apply_chat_template(chat("x"), add_generation_prompt=True)["input_ids"]
    assert (list(example.prompt), tokenizer.decode(example.completion)) == (asked, "\ny<|im_end|>")


@pytest.mark.parametrize("kind", spelling.KINDS)
@pytest.mark.parametrize("answer", [" b c", "c d", " b</s>"])
def test_a_plain_answer_follows_its_prompt_as_written(kind, answer):
    tokenizer = spelling.tokenizer(kind, around="<s> $A </s>")
    [example] = trainer(tokenizer, [{"prompt": "a", "completion": answer}]).examples
    assert list(example.ids) == tokenizer.encode("a" + answer.removesuffix("</s>"))


def test_reasoning_and_template_variables_are_rendered():
    source = spelling.CHATML.replace("{{ m.content }}", "{{ m.reasoning_content if think }}{{ m.content }}")
    tokenizer = spelling.tokenizer(template=source)
    row = {"messages": [*chat("x"), {"role": "assistant", "content": "y", "reasoning_content": "so "}]}
    assert learned(tokenizer, [row], chat_template_kwargs={"think": True}) == ["so y<|im_end|>"]
    assert learned(tokenizer, [row | {"chat_template_kwargs": {"think": True}}]) == ["so y<|im_end|>"]
    with pytest.warns(UserWarning, match="1 of 1 answers lose their reasoning"):
        assert learned(tokenizer, [row]) == ["y<|im_end|>"]


def test_a_think_that_only_the_prompt_has_is_not_left_unclosed():
    tokenizer = spelling.tokenizer(template=spelling.CHATML + "{{ '<think>' if add_generation_prompt }}")
    with pytest.warns(UserWarning, match="without the end of the generation prompt"):
        [example] = trainer(tokenizer, [{"messages": chat("x", "y")}]).examples
    assert tokenizer.decode(example.ids).endswith("assistant\ny<|im_end|>")


def test_a_system_prompt_that_only_the_question_shows_is_kept():
    source = (
        "{% for m in messages if m.role != 'system' %}"
        "{{ messages[0].content if loop.last and m.role == 'user' }}[{{ m.content }}]{% endfor %}"
    )
    tokenizer = spelling.tokenizer(template=source)
    [example] = trainer(
        tokenizer, [{"messages": [{"role": "system", "content": "S"}, *chat("x", "y")]}]
    ).examples
    assert [tokenizer.decode(ids) for ids in example] == ["S[x]", "[y</s>"]


def test_an_answer_that_spells_a_turn_is_named():
    with pytest.warns(UserWarning, match="spell tokens that end or begin a turn"):
        trainer(spelling.tokenizer(), [{"messages": chat("x", "y<|im_start|>z")}])


def test_the_export_stops_at_the_end_of_turn_that_was_taught(tmp_path):
    tokenizer = spelling.tokenizer()
    trainer(tokenizer, [{"messages": chat("x", "y")}]).export(tmp_path / "out")
    stops = tf.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id
    assert set(tokenizer.convert_ids_to_tokens(stops)) == {"</s>", "<|im_end|>"}


def test_a_token_that_the_model_lacks_is_refused():
    tokenizer = spelling.tokenizer()
    model = tiny.model(vocab_size=len(tokenizer))
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    with pytest.raises(InputError, match="<image>"):
        SFT(model, [{"prompt": "<image>", "completion": "a"}], tokenizer=tokenizer)
