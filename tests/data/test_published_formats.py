"""Rows as their authors publish them, read as prompts, as demonstrations and as pairs."""

import csv
import json

import numpy as np
import pytest
import yaml

from textenv.data import load_demonstrations, load_pairs, load_prompts, load_texts
from textenv.data.prompts import check_yaml_prompts, load_rows
from textenv.errors import InputError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SYSTEM, EARLIER, REPLY, ASK, GOOD, BAD = (
    "Be brief.",
    "Hi there",
    "Hello you",
    "Name a fruit.",
    "A plum.",
    "A cat.",
)
FUNCTION = {"name": "look", "parameters": {"type": "object", "properties": {"at": {"type": "string"}}}}
TOOL = {"type": "function", "function": FUNCTION}
CALL = {"type": "function", "function": {"name": "look", "arguments": {"at": "tree"}}}


def turn(role, content, **others):
    return {"role": role, "content": content, **others}


def said(speaker, value, **others):
    return {"from": speaker, "value": value, **others}


S, U, A, B = turn("system", SYSTEM), turn("user", ASK), turn("assistant", GOOD), turn("assistant", BAD)
HISTORY = [turn("user", EARLIER), turn("assistant", REPLY)]
CALLS, RESULT = turn("assistant", "", tool_calls=[CALL]), turn("tool", "plums")
SHARED = [said("human", ASK), said("gpt", GOOD)]
RENDERED = f"Below is a task.\n\n### Instruction:\n{ASK}\n\n### Input:\nred\n\n### Response:\n{GOOD}</s>"
ALPACA = {"instruction": ASK, "input": "red", "output": GOOD}

ANSWERED = {
    "sharegpt": ({"id": "row_1", "conversations": SHARED}, [U]),
    "sharegpt_system_turn": ({"conversations": [said("system", SYSTEM, weight=None), *SHARED]}, [S, U]),
    "sharegpt_system_column": ({"conversations": SHARED, "system": SYSTEM, "tools": ""}, [S, U]),
    "same_system_twice": ({"messages": [S, U, A], "system": SYSTEM}, [S, U]),
    "two_systems": ({"messages": [S, U, A], "system": "Hm."}, [turn("system", f"Hm.\n\n{SYSTEM}"), U]),
    "sharegpt_other_column": ({"source": "the web", "items": SHARED}, [U]),
    "sharegpt_roles": ({"messages": [turn("Human", ASK), turn("gpt", GOOD)]}, [U]),
    "lmsys": ({"conversation_id": "9f3a", "model": "vicuna", "conversation": [U, A]}, [U]),
    "messages_and_text": ({"text": f"<s>{ASK} {GOOD}", "messages": [U, A]}, [U]),
    "no_robots": ({"prompt": SYSTEM, "prompt_id": "a1", "messages": [S, U, A]}, [S, U]),
    "prompt_lacks_system": ({"prompt": ASK, "messages": [S, U, A]}, [S, U]),
    "unanswered_messages": ({"prompt": ASK, "messages": [S, U], "response": GOOD}, [S, U]),
    "alpaca": (ALPACA | {"text": RENDERED}, f"{ASK}\n\nred"),
    "alpaca_rendered_prompt": (ALPACA | {"prompt": RENDERED}, f"{ASK}\n\nred"),
    "alpaca_no_input": (ALPACA | {"input": "", "system": "", "history": []}, ASK),
    "alpaca_history": (
        ALPACA | {"system": SYSTEM, "history": [[EARLIER, REPLY]]},
        [S, *HISTORY, turn("user", f"{ASK}\n\nred")],
    ),
    "history_of_messages": ({"query": ASK, "response": GOOD, "history": HISTORY}, [*HISTORY, U]),
    "dolly": (
        {"instruction": ASK, "context": "An orchard.", "response": GOOD, "category": "qa"},
        f"{ASK}\n\nAn orchard.",
    ),
    "orca": ({"id": "niv.242684", "system_prompt": SYSTEM, "question": ASK, "response": GOOD}, [S, U]),
    "headers_as_words": ({"ID": "a", "System Prompt": SYSTEM, "Question": ASK, "Response": GOOD}, [S, U]),
    "question_and_text": ({"question": ASK, "answer": GOOD, "text": f"Q: {ASK} A: {GOOD}"}, ASK),
    "squad": (
        {
            "id": "5733be",
            "title": "Trees",
            "context": "An orchard.",
            "question": ASK,
            "answers": {"text": [GOOD]},
        },
        f"An orchard.\n\n{ASK}",
    ),
    "input_output": ({"system": SYSTEM, "input": ASK, "output": GOOD}, [S, U]),
    "flan": ({"inputs": ASK, "targets": GOOD, "task": "quiz night"}, ASK),
    "problem_solution": ({"problem": ASK, "solution": GOOD, "level": "Level 1"}, ASK),
    "role_columns": ({"system": SYSTEM, "user": ASK, "assistant": GOOD}, [S, U]),
    "trl": ({"prompt": [S, U], "completion": [A]}, [S, U]),
}
PAIRED = {
    "orca_dpo": ({"system": SYSTEM, "question": ASK, "chosen": GOOD, "rejected": BAD}, [S, U]),
    "distilabel": ({"system": SYSTEM, "input": ASK, "chosen": GOOD, "rejected": BAD}, [S, U]),
    "alpaca": ({"instruction": ASK, "input": "red", "chosen": GOOD, "rejected": BAD}, f"{ASK}\n\nred"),
    "history": (
        {"instruction": ASK, "history": [[EARLIER, REPLY]], "chosen": GOOD, "rejected": BAD},
        [*HISTORY, U],
    ),
    "context": (
        {"context": "An orchard.", "question": ASK, "chosen": GOOD, "rejected": BAD},
        f"An orchard.\n\n{ASK}",
    ),
    "argilla": ({"instruction": ASK, "chosen_response": GOOD, "rejected_response": BAD}, ASK),
    "llama_factory": (
        {"conversations": SHARED[:1], "chosen": SHARED[1], "rejected": said("gpt", BAD), "system": SYSTEM},
        [S, U],
    ),
    "ultrafeedback": (
        {"prompt": ASK, "chosen": [S, U, A], "rejected": [S, U, B], "messages": [S, U, A]},
        [S, U],
    ),
    "last_turn_as_prompt": (
        {"prompt": ASK, "chosen": [*HISTORY, U, A], "rejected": [*HISTORY, U, B]},
        [*HISTORY, U],
    ),
    "answered_messages": ({"messages": [U, A], "chosen": GOOD, "rejected": BAD}, [U]),
    "implicit": (
        {"id": "a_1", "source": "the web", "chosen": [U, A], "rejected": [U, B], "system": SYSTEM},
        [S, U],
    ),
    "partly_repeated": ({"prompt": [S, U], "chosen": [U, A], "rejected": [U, B]}, [S, U]),
}


def as_list(rows, folder):
    return rows


def as_json(rows, folder):
    (folder / "a.json").write_text(json.dumps(rows[0], indent=1))
    return folder / "a.json"


def as_csv(rows, folder, spell=json.dumps):
    with (folder / "a.csv").open("w", newline="") as file:
        cells = [[cell if isinstance(cell, str) else spell(cell) for cell in row.values()] for row in rows]
        csv.writer(file).writerows([rows[0], *cells])
    return folder / "a.csv"


def as_pandas_csv(rows, folder):
    return as_csv(rows, folder, repr)


def as_parquet(rows, folder):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "a.parquet")
    return folder / "a.parquet"


saved_any_way = pytest.mark.parametrize("save", [as_list, as_json, as_csv, as_pandas_csv, as_parquet])


def contents(source, column=None):
    return [prompt.content for prompt in load_prompts(source, column)]


@saved_any_way
@pytest.mark.parametrize("name", ANSWERED)
def test_a_row_gives_all_of_its_prompt_and_none_of_its_answer(name, save, tmp_path):
    row, expected = ANSWERED[name]
    source = save([row], tmp_path)
    assert contents(source) == [expected]
    if name == "squad" and save in (as_csv, as_pandas_csv):
        return  # A dotted path does not reach into a cell's text.
    loaded = load_demonstrations(source)
    assert [(each.prompt.content, each.answer, each.messages) for each in loaded.items] == [
        (expected, GOOD, None)
    ]
    assert load_demonstrations(loaded.items) == loaded


@saved_any_way
@pytest.mark.parametrize("name", PAIRED)
def test_a_pair_gives_one_prompt_to_every_reader(name, save, tmp_path):
    row, expected = PAIRED[name]
    source = save([row], tmp_path)
    [pair] = load_pairs(source).items
    assert (pair.prompt.content, pair.chosen, pair.rejected) == (expected, GOOD, BAD)
    assert [(each.prompt.content, each.answer) for each in load_demonstrations(source).items] == [
        (expected, GOOD)
    ]
    assert contents(source) == [expected]
    assert load_pairs([pair]).items == [pair]


def test_a_prompt_column_that_lacks_nothing_stays_plain_text():
    assert contents([{"prompt": ASK, "chosen": [U, A], "rejected": [U, B], "messages": [U, A]}]) == [ASK]


def test_scorers_get_the_columns_and_the_answer_that_was_taken_off():
    assert load_prompts([ALPACA])[0].fields == ALPACA
    [prompt] = load_prompts([{"id": "a", "messages": [*HISTORY, U, A]}])
    assert (prompt.messages, prompt.fields) == ([*HISTORY, U], {"id": "a", "reference": GOOD})
    assert load_prompts([{"messages": [U, A], "reference": "Mine"}])[0].fields == {"reference": "Mine"}
    assert load_prompts([[U, CALLS]])[0].fields["reference_messages"] == [CALLS]
    verl = {"prompt": [U], "data_source": "a/b", "reward_model": {"ground_truth": "7", "style": None}}
    assert load_prompts([verl | {"prompt": np.array([U])}])[0].fields["reward_model"] == verl["reward_model"]


def test_an_answer_that_the_model_is_to_go_on_from_stays():
    assert contents([{"messages": [U, A], "chat_template_kwargs": {"continue_final_message": True}}]) == [
        [U, A]
    ]


@saved_any_way
def test_the_last_answer_in_a_prompt_column_is_a_beginning(save, tmp_path):
    [prompt] = load_prompts(save([{"prompt": [U, A], "chat_template_kwargs": {"a": 1}}], tmp_path))
    assert prompt.messages == [U, A]
    assert prompt.fields == {"chat_template_kwargs": {"a": 1, "continue_final_message": True}}


def test_a_call_or_a_blank_is_no_beginning_and_a_row_can_say_that_it_has_none():
    whole = {"prompt": [U, A], "chat_template_kwargs": {"continue_final_message": False}}
    assert contents([{"prompt": [U, CALLS]}, {"prompt": [U, turn("assistant", "")]}, whole]) == [[U]] * 3


def test_rows_with_no_system_prompt_are_chats_like_their_neighbours():
    assert contents([{"system": "", "question": ASK}, {"system": SYSTEM, "question": ASK}]) == [[U], [S, U]]


def test_conversations_with_nothing_to_answer_are_counted():
    rows = [{"conversations": turns} for turns in ([], SHARED[1:], SHARED)]
    with pytest.warns(UserWarning, match="1 prompt; left out 2 with no prompt"):
        assert contents(rows) == [[U]]


@pytest.mark.parametrize(
    ("row", "column", "unseen"),
    [
        (ALPACA, "instruction", "'input'.*without `prompt_column`"),
        ({"system": SYSTEM, "question": ASK}, "question", "'system'"),
        ({"prompt": ASK, "context": "An orchard."}, None, "'context'"),
        ({"question": ASK, "context": {"title": ["Trees"]}}, None, "'context'"),
        ({"question": ASK, "choices": ["plum", "cat"]}, None, "'choices'"),
        ({"question": ASK, "history": "Ill since May."}, None, "'history'"),
        ({"prompt": ASK, "history": [1.5, 2]}, None, "'history'"),
        ({"question": ASK, "audio": {"bytes": b"1"}}, None, "'audio'"),
        ({"instruction": ASK, "text": "A post."}, None, "'text'"),
    ],
)
def test_a_part_that_the_model_will_not_see_is_named(row, column, unseen):
    with pytest.warns(UserWarning, match=f"will not see {unseen}"):
        assert contents([row], column) == [ASK]


def test_a_part_that_the_prompt_has_already_is_neither_repeated_nor_named():
    assert contents([{"prompt": f"An orchard. {ASK}", "context": "An orchard."}]) == [f"An orchard. {ASK}"]
    assert contents([{"prompt": [S, *HISTORY, U], "system": SYSTEM, "history": HISTORY}]) == [
        [S, *HISTORY, U]
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"text": RENDERED},
        {"text": f"\n\nHuman: {ASK}\n\nAssistant: {GOOD}"},
        {"text": f"Q: {ASK} A: {GOOD}", "output": GOOD},
    ],
)
def test_a_written_out_example_is_a_text_and_no_prompt_unless_named(row):
    with pytest.raises(InputError, match="'text' seems to hold each answer"):
        load_prompts([row])
    assert contents([row], "text") == load_texts([row]) == [row["text"]]


def test_a_written_out_example_is_no_demonstration_prompt():
    with pytest.raises(InputError, match="'text' seems to hold each answer"):
        load_demonstrations([{"text": f"Q: {ASK} A: {GOOD}", "output": GOOD}])


@pytest.mark.parametrize(
    ("others", "unseen"),
    [({"history": [[EARLIER, REPLY]]}, "'history'"), ({"input": ASK, "text": "A post."}, "'text'")],
)
def test_a_part_that_a_pair_will_lack_is_named(others, unseen):
    with pytest.warns(UserWarning, match=unseen):
        load_pairs([{"chosen": GOOD, "rejected": BAD, **others}])


def test_a_text_may_happen_to_end_with_its_answer():
    assert contents([{"text": f"It fell. {GOOD}", "answer": GOOD}]) == [f"It fell. {GOOD}"]


def test_a_templated_prompt_with_worked_examples_is_a_prompt():
    text = f"{RENDERED}\n\n### Instruction:\nAnd another.\n\n### Response:\n"
    assert contents([{"text": text}]) == [text]


@pytest.mark.parametrize(
    "row",
    [
        {"id": "first", "n": 1},
        {"conversationId": "first", "n": 1},
        {"name": "3f2a-77b1", "n": 1},
        {"id": "a", "source": "web", "turns": [{"speaker": "A", "says": ASK}]},
        {"id": "a", "response": GOOD},
    ],
)
def test_an_id_a_label_or_an_answer_is_never_guessed_to_be_the_prompt(row):
    with pytest.raises(InputError, match="cannot tell which column holds the prompts"):
        load_prompts([row])


def test_the_only_column_of_text_is_read_whatever_it_looks_like():
    assert contents([{"formula": "H2O", "split": "train"}]) == ["H2O"]
    assert contents([{"summary": ASK, "stars": "4"}]) == [ASK]
    assert contents([{"word": "plum", "tags": ["fruit"]}]) == ["plum"]
    assert contents([{"句子": "天空很蓝", "notes": ["a b"]}]) == ["天空很蓝"]


def test_ids_are_passed_over_by_every_reader_and_can_be_named():
    rows = [{"uid": "first", "key": "row_1", "body": ASK}]
    assert contents(rows) == load_texts(rows) == [ASK]
    assert contents(rows, "uid") == ["first"]
    with pytest.raises(InputError, match="holds the prompts"):
        load_demonstrations([{"id": "first", "answer": GOOD}])


@saved_any_way
def test_sharegpt_tool_use_becomes_transformers_form(save, tmp_path):
    turns = [
        SHARED[0],
        said("function_call", json.dumps(CALL["function"])),
        said("observation", "plums"),
        SHARED[1],
    ]
    source = save([{"conversations": turns, "tools": json.dumps([FUNCTION])}], tmp_path)
    [prompt] = load_prompts(source)
    assert (prompt.messages, prompt.fields["tools"]) == ([U, CALLS, RESULT], [TOOL])
    first, second = load_demonstrations(source).items
    assert (first.prompt.messages, first.answer, first.messages) == ([U], "", [CALLS])
    assert (second.prompt.messages, second.answer, second.prompt.fields) == (
        [U, CALLS, RESULT],
        GOOD,
        {"tools": [TOOL]},
    )


@pytest.mark.parametrize(
    "chat",
    [
        [turn("user", [{"type": "text", "text": "Name "}, {"type": "text", "text": "one."}])],
        [U, turn("assistant", "", tool_calls=[{"type": "custom", "custom": {"input": "a"}}]), RESULT],
        [turn("developer", SYSTEM), turn("user", ASK, name="Ann")],
        [U, turn("assistant", None, tool_calls=[CALL]), turn("tool", "", tool_call_id="a")],
        [U, {"role": "assistant", "tool_calls": [CALL]}, turn("ipython", {"file": "a", "found": None})],
        [U, turn("assistant", [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": REPLY}]), U],
    ],
)
def test_whatever_a_template_can_render_is_kept_whole(chat):
    answer = turn("assistant", GOOD, reasoning_content="Plums are fruit.")
    assert contents([chat]) == [chat]
    last = load_demonstrations([{"messages": [*chat, answer]}]).items[-1]
    assert (last.prompt.messages, last.answer, last.messages) == (chat, GOOD, [answer])


def test_arrow_adds_no_keys_to_messages_tools_or_template_options(tmp_path):
    other = {"type": "function", "function": {"name": "add", "arguments": {"n": 1}}}
    rows = [
        {
            "messages": [U, turn("assistant", None, tool_calls=[call]), RESULT],
            "tools": tools,
            "chat_template_kwargs": options,
        }
        for call, tools, options in [
            (CALL, [TOOL], {"a": 1}),
            (other, [{"function": {"name": "add"}}], {"b": 2}),
        ]
    ]
    assert (
        load_prompts(as_parquet(rows, tmp_path)) == load_prompts(as_csv(rows, tmp_path)) == load_prompts(rows)
    )


def test_a_template_column_is_found_in_any_letter_case():
    assert load_prompts([{"Query": ASK, "Tools": json.dumps([TOOL])}])[0].fields["tools"] == [TOOL]


def test_a_context_with_no_question_is_no_prompt():
    with pytest.raises(InputError, match="row 2: the prompt is empty"):
        load_prompts([{"context": "An orchard.", "question": question} for question in (ASK, None)])


def test_tools_make_a_plain_question_a_chat_unless_they_are_something_else():
    assert contents([{"query": ASK, "tools": json.dumps([TOOL])}]) == [[U]]
    assert load_prompts([{"prompt": ASK, "tools": "a saw"}])[0].fields == {"tools": "a saw"}


LOGGED = {"name": "look", "arguments": '{"at": "tree"}'}


@pytest.mark.parametrize(
    "logged",
    [
        [turn("assistant", "", tool_calls=[{"type": "function", "function": LOGGED}]), RESULT],
        [turn("assistant", "", function_call=LOGGED), turn("function", "plums")],
        [said("function_call", json.dumps(LOGGED)), said("observation", "plums")],
    ],
)
def test_arguments_as_json_text_are_read_as_the_object(logged):
    assert contents([[U, *logged]]) == [[U, CALLS, RESULT]]
    assert load_demonstrations([[U, *logged]]).items[0].messages == [CALLS]


def test_pairs_may_differ_in_tool_calls_or_reasoning_alone():
    thought = turn("assistant", GOOD, reasoning_content="Hm.")
    rows = [
        {"prompt": [U], "chosen": chosen, "rejected": [A]}
        for chosen in ([CALLS, RESULT, A], [CALLS], [thought])
    ]
    loaded = load_pairs(rows)
    assert [(pair.prompt.messages, pair.chosen_messages) for pair in loaded.items] == [
        ([U], row["chosen"]) for row in rows
    ]
    assert [pair.chosen for pair in loaded.items] == [GOOD, "", GOOD]
    assert load_pairs(loaded.items) == loaded


def test_answers_that_are_marked_as_bad_are_not_imitated():
    rows = [{"prompt": ASK, "completion": text, "label": text == GOOD} for text in (GOOD, BAD)]
    for source in (rows, [[U, B | {"weight": 0}, U, A | {"weight": 1}]]):
        loaded = load_demonstrations(source)
        assert [each.answer for each in loaded.items] == [GOOD]
        assert loaded.skipped == {"marked as not to be learned": 1}


@pytest.mark.parametrize(
    "text",
    ['{"role": "admin", "content": "x"}', '[{"from": "Ann", "value": 3}]', json.dumps([U]) + " Sum up."],
)
def test_json_that_is_no_chat_stays_text(text):
    [each] = load_demonstrations([{"prompt": text, "completion": text}]).items
    assert each.prompt.text == each.answer == text


@pytest.mark.parametrize("load", [load_prompts, load_demonstrations])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [turn("user", [{"type": "image"}, {"type": "text", "text": ASK}]), A]}, "1 images"),
        ({"messages": [turn("user", [{"type": "image_url", "image_url": {"url": "a"}}]), A]}, "no image"),
        ({"messages": [turn("user", [{"type": "input_audio"}]), A]}, "holds audio"),
        ({"messages": [turn("user", ASK, images=["a.png"]), A]}, "holds image"),
        ({"conversations": SHARED, "video": "a.mp4"}, "the column 'video'"),
        (ALPACA | {"input": "<video>", "videos": ["a.mp4"]}, "the column 'videos'"),
        ({"messages": [turn("user", [{"type": "text"}]), A]}, "needs a string 'content'"),
        ({"messages": [turn("user", None), A]}, "needs a string 'content'"),
        ({"messages": [U, turn("assistant", "", tool_calls="look")]}, "a call needs"),
        ({"messages": [U, turn("assistant", "", function_call={"arguments": "{at"})]}, "a JSON object"),
        ({"conversations": [said("Ann", ASK), SHARED[1]]}, "is from 'Ann'"),
        ({"conversations": [SHARED[0], said("function_call", "look()")]}, "a call needs"),
        ({"messages": [U, A], "tools": "[{oops"}, "'tools' goes to the chat template"),
        ({"messages": [U, A], "tools": ["look"]}, "rename the column"),
        (ALPACA | {"history": [[EARLIER]]}, "the history must be"),
    ],
)
def test_what_cannot_be_used_is_refused_by_name(load, row, message):
    with pytest.raises(InputError, match=f"row 1: .*{message}"):
        load([row])


@pytest.mark.parametrize(
    "lines",
    [
        ["Translate to French: good day"],
        ["Translate to French: good day", "Translate to French: good night"],
        ["Hello", "Question: why"],
        ["prompt: Hello", "Q: why"],
        ["Summarize: a day"],
        ["Go on from here:"],
        ["Sort these: [b, a]"],
        ["1: one"],
    ],
)
def test_an_inline_prompt_with_a_colon_must_be_quoted(lines):
    with pytest.raises(InputError, match='quote it in YAML: - "'):
        check_yaml_prompts(yaml.safe_load("".join(f"- {line}\n" for line in lines)), None)


def test_rows_of_one_column_are_still_rows(tmp_path):
    assert contents(["a", {"prompt": "b"}]) == ["a", "b"]
    assert contents([{"Product name": "a"}], "product name") == ["a"]
    assert contents(as_json([{"Product name": "a"}], tmp_path)) == ["a"]
    assert contents([{"Review": "a"}, {"Review": "b"}]) == ["a", "b"]


def test_a_config_must_quote_even_one_word_unless_it_is_a_known_column():
    with pytest.raises(InputError, match="quote it in YAML"):
        check_yaml_prompts([{"summarize": "a"}], None)
    for key, column in [("summarize", "summarize"), ("text", None), ("product", None), ("article", None)]:
        check_yaml_prompts([{key: "a"}], column)


@pytest.mark.parametrize("prompt", ["", [], [turn("user", "")], [S, turn("user", "")]])
def test_an_environments_row_may_leave_its_prompt_to_reset(prompt):
    [row] = load_rows(iter([{"prompt": prompt, "number": 7}]))
    assert (row.content, row.fields["number"]) == (prompt, 7)
