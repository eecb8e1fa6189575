"""Pairs, demonstrations and plain text, and the prompts that their files hold."""

import csv
import gzip
import io
import json
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from textenv.data import (
    Demonstration,
    Loaded,
    Pair,
    Prompt,
    load_demonstrations,
    load_pairs,
    load_prompts,
    load_texts,
)
from textenv.errors import InputError

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


def chat(*turns):
    return [{"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate(turns)]


def reply(text):
    return [{"role": "assistant", "content": text}]


def transcript(*turns):
    return "".join(f"\n\n{('Human', 'Assistant')[n % 2]}: {turn}" for n, turn in enumerate(turns))


def pair(chosen, rejected, **others):
    return {"chosen": chosen, "rejected": rejected, **others}


def shown(source, *columns):
    return [(item.prompt.content, item.answer) for item in load_demonstrations(source, *columns).items]


def save(folder, rows, name, encoding="utf-8", delimiter=","):
    """As Windows would: with CRLF, and for a table with a title and a blank row."""
    out = io.StringIO()
    if "json" in name:
        lines = [json.dumps(row, ensure_ascii=False) for row in rows]
        out.write("\n".join(lines) if "jsonl" in name else "[" + ",\n".join(lines) + "]")
    else:
        table = [["My export"], [], list(rows[0]), [], *(row.values() for row in rows)]
        csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows(table)
    data = out.getvalue().replace("\n", "\r\n").encode(encoding)
    (folder / name).write_bytes(gzip.compress(data, mtime=0) if name.endswith(".gz") else data)
    return folder / name


words = st.text("ab1 ,;\n\"'é", min_size=1, max_size=6).map(str.strip).filter(bool)


@seeded
@given(st.lists(words, min_size=1, max_size=5).filter(lambda turns: len(turns) % 2), words)
def test_every_layout_of_a_chat_pair_reads_the_same(turns, good):
    context, bad = chat(*turns), good + "?"
    for row in [
        pair(transcript(*turns, good), transcript(*turns, bad)),
        pair([*turns, good], [*turns, bad]),
        pair(chat(*turns, good), chat(*turns, bad)),
        pair(reply(good), reply(bad), prompt=context),
        pair(good, bad, prompt=context),
        pair(chat(*turns, good), chat(*turns, bad), prompt=context),
        pair(chat(*turns, good), chat(*turns, bad), prompt=turns[-1]),
    ]:
        rows, fields = [row | {"split": "test"}], {"split": "test"}
        prompt = Prompt(messages=context, fields=fields)
        assert load_pairs(rows) == Loaded([Pair(prompt, good, bad, fields)])
        assert load_demonstrations(rows) == Loaded([Demonstration(prompt, good)])
        if "prompt" not in row:
            assert load_prompts(rows) == [Prompt(messages=context, fields=pair(good, bad, **fields))]


def test_plain_pairs_keep_their_text_as_written():
    label = " Human: hm\n\nAssistant: no"
    [first, second] = load_pairs([pair(" blue", label, Prompt="The sky is"), pair(4, 5, Prompt="2+2=")]).items
    assert first == Pair(Prompt("The sky is"), " blue", label)
    assert (second.chosen, second.origin, second.prompt.origin) == ("4", "row 2", "row 2")
    assert load_pairs([pair("a", "b", split="test")]).items == [Pair(None, "a", "b", {"split": "test"})]


def test_a_prompt_column_with_an_unusual_name_is_not_dropped_in_silence():
    with pytest.warns(UserWarning, match="no prompt.*'post'.*prompt_column"):
        load_pairs([pair("a", "b", post="c")])
    assert load_pairs([pair("a", "b", post="c")], "POST").items == [Pair(Prompt("c"), "a", "b")]


def test_a_label_inside_an_earlier_answer_is_no_new_turn():
    turns = ["a", "b\n\nAssistant: c", "d"]
    [read] = load_pairs([pair(transcript(*turns, "e"), transcript(*turns, "f"))]).items
    assert read.prompt.messages == chat(*turns)


def test_a_transcript_may_have_windows_line_endings_and_no_leading_ones():
    sides = [transcript("a", answer).lstrip().replace("\n", "\r\n") for answer in "bc"]
    assert load_pairs([pair(*sides)]).items == [Pair(Prompt(messages=chat("a")), "b", "c")]


def test_unusable_pairs_are_counted_by_reason():
    rows = [
        pair("stray text", transcript("a", "c")),
        pair(transcript("a", "b"), transcript("a", "c")),
        pair(["a", "b", "c", "d"], ["a", "b"]),
        pair(transcript("a", "b"), transcript("a", "")),
        pair(None, ["a", "b"]),
        pair(["a", "b"], ["a", "b "]),
        pair(["a", " ", "c", "d"], ["a", " ", "c", "e"]),
        pair(["a", "b", "c"], ["a", "b", "d"]),
        pair(reply("a"), reply("b")),
    ]
    left_out = (
        "; left out 2 that differ before the last answer, 2 with an empty answer, 1 with the same answer twice, "
        "1 with an empty turn, 1 with no answer, 1 with no prompt"
    )
    assert load_pairs(rows).summary() == "1 pair" + left_out
    assert load_demonstrations(rows).summary() == "1 demonstration" + left_out
    with pytest.warns(UserWarning, match="1 prompt" + left_out) as caught:
        assert [prompt.messages for prompt in load_prompts(rows)] == [chat("a")]
    assert len(caught) == 1


def test_a_pair_file_with_a_prompt_column_gives_every_prompt_as_written():
    assert load_prompts([pair("a", "a", prompt="b")]) == [Prompt("b", fields=pair("a", "a"))]


def test_turn_lists_begin_with_the_human_and_a_last_answer_is_the_reference():
    assert load_prompts([["a", "b"], ["a", "b", "c"]]) == [
        Prompt(messages=chat("a"), fields={"reference": "b"}),
        Prompt(messages=chat("a", "b", "c")),
    ]


@pytest.mark.parametrize(
    ("row", "columns", "expected"),
    [
        ({"prompt": "a", "completion": " b", "answer": "c"}, (), [("a", " b")]),
        ({"prompt": chat("a", "b", "c"), "completion": reply("d")}, (), [(chat("a", "b", "c"), "d")]),
        ({"prompt": "a", "completion": reply("b")}, (), [(chat("a"), "b")]),
        ({"Question": "a", "ANSWER": 0, "topic": "c"}, (), [("a", "0")]),
        ({"text": "a", "summary": ["b", "c"]}, (), [("a", "b"), ("a", "c")]),
        ({"article": "a", "summary": "b", "split": "test"}, (), [("a", "b")]),
        ({"instruction": "a", "input": "b", "output": "c", "text": "abc"}, (), [("a\n\nb", "c")]),
        ({"instruction": "a", "input": None, "output": "c"}, (), [("a", "c")]),
        ({"input": "a", "output": "b"}, (), [("a", "b")]),
        ({"messages": chat(*"abcde")}, (), [(chat("a"), "b"), (chat(*"abc"), "d")]),
        ({"prompt": "a", "messages": chat("a", "b"), "answer": "c"}, (), [(chat("a"), "b")]),
        ({"messages": chat("a"), "answer": "c"}, (), [(chat("a"), "c")]),
        ({"dialog": chat("a", "b"), "source": "c"}, ("dialog",), [(chat("a"), "b")]),
        ({"dialog": chat("a", "b"), "source": "c"}, (None, "dialog"), [(chat("a"), "b")]),
        ([{"role": "User", "content": "a"}, {"role": "Assistant ", "content": "b"}], (), [(chat("a"), "b")]),
        (list("abcd"), (), [(chat("a"), "b"), (chat(*"abc"), "d")]),
        ({"en": "a", "to": {"de": "b"}, "prompt": "c"}, ("en", "to.de"), [("a", "b")]),
        (pair("b", "c", prompt="a"), (None, "rejected"), [("a", "c")]),
    ],
)
def test_each_layout_of_demonstrations(row, columns, expected):
    assert shown([row], *columns) == expected


def test_demonstrations_keep_other_columns_and_count_what_is_left_out():
    rows = [
        {"messages": turns, "split": "test"} for turns in (chat("a", "b", "c", ""), chat("a"), reply("a"))
    ]
    assert load_demonstrations(rows) == Loaded(
        [Demonstration(Prompt(messages=chat("a"), fields={"split": "test"}), "b")],
        {"with an empty answer": 1, "with no answer": 1, "with no prompt": 1},
    )
    rows = [{"question": "a", "answer": value} for value in (1.5, float("nan"))]
    assert load_demonstrations(rows).summary() == "1 demonstration; left out 1 with an empty answer"


def test_what_was_loaded_can_be_loaded_again():
    pairs = [Pair(Prompt("a", fields={"n": 1}), "b", "c", {"n": 1}), Pair(None, "d", "e")]
    assert load_pairs(pairs).items == pairs
    demonstrations = load_demonstrations(pairs).items
    assert (
        demonstrations == load_demonstrations(demonstrations).items == [Demonstration(pairs[0].prompt, "b")]
    )


def test_plain_text_comes_from_lines_or_from_one_column(tmp_path):
    (tmp_path / "a.txt").write_text(" a\n\nNA\n")
    assert load_texts(tmp_path / "a.txt") == [" a", "NA"]
    assert load_texts([{"Text": "a", "prompt": "b"}, {"Text": "", "prompt": "c"}]) == ["a"]
    assert load_texts([{"body": "a", "id": "1", "split": "train"}]) == ["a"]


@pytest.mark.parametrize(
    ("load", "rows", "message"),
    [
        (load_pairs, [], "has no pairs"),
        (load_pairs, [["a", "b"]], "line 1: a pair has 'chosen' and 'rejected'"),
        (load_pairs, [{"A": "a", "B": "b"}], "columns are 'A', 'B'.*'chosen'.*'rejected'"),
        (load_pairs, [pair("a", "b"), {"chosen": "a"}], "line 2: the row has no 'rejected'"),
        (load_pairs, [pair("a", "b"), "c"], "line 2: a pair has"),
        (load_pairs, [pair("a", "b", image="a.png")], "line 1: .*needs a prompt"),
        (load_pairs, [pair("a", True)], "line 1: the rejected answer must be text.*bool"),
        (load_pairs, [pair([{"role": "user"}], "b")], "line 1: chat message 1 needs a string 'content'"),
        (load_pairs, [pair(json.dumps(chat("a"))[:-3], "b")], "line 1: .*stored as one string"),
        (load_pairs, [pair("a", "a")], "0 usable rows; left out 1 with the same answer twice"),
        (load_demonstrations, [], "has no demonstrations"),
        (load_demonstrations, ["a"], "line 1: a demonstration is a dialogue"),
        (load_demonstrations, [{"en": "a", "de": "b"}], "holds the answers.*'en', 'de'.*answer_column"),
        (load_demonstrations, [{"prompt": "a", "answer": "b", "output": "c"}], "holds the answers"),
        (load_demonstrations, [{"a": "a", "b": "b", "answer": "c"}], "holds the prompts.*prompt_column"),
        (load_demonstrations, [{"prompt": "a", "answer": {"text": "b"}}], "line 1: the answer must be"),
        (load_demonstrations, [{"messages": json.dumps(chat("a", "b"))[:-3]}], "stored as one string"),
        (load_demonstrations, [pair("a", "b")], "left out 1 with no prompt"),
        (load_demonstrations, [["a"] * 1001], "line 1: .*limit of 1,000 turns"),
        (load_demonstrations, [["Question", "Answer"], ["a", "b"]], "line 1: .*looks like a header"),
        (load_prompts, [["prompt", "n"], ["a", "1"]], "line 1: .*looks like a header"),
        (load_prompts, [["a", "b", "c"]], "list of prompts or the turns of one dialogue"),
        (load_prompts, [pair("a", "b")], "cannot tell which column"),
        (load_texts, [{"file": "a", "prompt": {"text": "b"}}], "holds the text.*'file', 'prompt.text'"),
        (load_texts, ["a", ["b"]], "line 2: expected plain text"),
        (load_texts, [" "], "has no text"),
    ],
)
def test_bad_files_are_refused_with_the_file_line_and_cause(tmp_path, load, rows, message):
    with pytest.raises(InputError, match=f"a.jsonl.*{message}"):
        load(save(tmp_path, rows, "a.jsonl"))


@pytest.mark.parametrize(
    ("columns", "message"),
    [(("c",), "no column 'c'"), (("a", "A"), "the same column"), ((None, 1), "must be a name")],
)
def test_bad_column_names_are_refused(columns, message):
    with pytest.raises(InputError, match=message):
        load_demonstrations([{"a": "x", "b": "y"}], *columns)


cells = words | st.sampled_from(["NA", "007", "null"])


@pytest.mark.filterwarnings("ignore:.*Windows-1252")
@seeded
@given(
    st.lists(st.tuples(cells, cells), min_size=1, max_size=3),
    st.sampled_from(["a.csv", "a.tsv", "a.csv.gz", "a.json", "a.jsonl", "a.jsonl.gz"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(",;\t"),
)
def test_the_way_that_a_file_is_saved_changes_nothing(tmp_path, texts, name, encoding, delimiter):
    rows = [pair(good, good + "?", Prompt=prompt) for prompt, good in texts]
    expected = [Pair(Prompt(prompt), good, good + "?") for prompt, good in texts]
    assert load_pairs(save(tmp_path, rows, name, encoding, delimiter)) == Loaded(expected)
    rows = [{"Text": text, "Summary": summary} for text, summary in texts]
    path = save(tmp_path, rows, name, encoding, delimiter)
    assert shown(path) == texts
    assert load_texts(path) == [text for text, _ in texts]


def test_parquet_and_datasets_give_the_same_as_a_list_within_the_same_limit(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = [pair(reply("b"), reply("c"), prompt=chat("a"), n=1)]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    dataset = pytest.importorskip("datasets").Dataset.from_list(rows)
    for load in (load_pairs, load_demonstrations):
        assert load(tmp_path / "a.parquet") == load(dataset) == load(rows)
    parquet.write_table(pyarrow.table({"messages": [chat("a" * 1_000_001)]}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match="row 1: the row is over the limit"):
        load_demonstrations(tmp_path / "a.parquet")


VALUES = [None, "", "a", "b", 1, True, [], [None], {}, {"text": "a"}, ["a"], ["a", "b"], ["a", "c"], [{}]]
VALUES += [chat("a"), chat("a", "b"), chat("a", "c"), reply("b"), transcript("a", "b"), transcript(*"abc")]
NAMES = ["prompt", "completion", "messages", "instruction", "input", "output", "text", "other"]
values = st.sampled_from(VALUES)
others = st.dictionaries(st.sampled_from(NAMES), values, max_size=3)
any_rows = others | st.builds(lambda a, b, rest: pair(a, b, **rest), values, values, others) | values


@pytest.mark.filterwarnings("ignore:The (data|prompt source)")
@settings(seeded, max_examples=150)
@given(st.lists(any_rows, max_size=3))
def test_any_rows_give_usable_items_or_an_input_error(rows):
    before = json.dumps(rows)
    with suppress(InputError):
        loaded = load_pairs(rows)
        assert len(loaded.items) + sum(loaded.skipped.values()) == len(rows)
        assert all(item.chosen.strip() and item.rejected.strip() for item in loaded.items)
    with suppress(InputError):
        assert all(prompt and answer.strip() for prompt, answer in shown(rows))
    with suppress(InputError):
        assert all(prompt.content for prompt in load_prompts(rows))
    with suppress(InputError):
        assert all(text.strip() for text in load_texts(rows))
    assert json.dumps(rows) == before
