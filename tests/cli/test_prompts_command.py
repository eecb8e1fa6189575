import json
import os
import subprocess
import sys

import pytest

from textenv import InputError
from textenv.cli.prompts import run

PROGRAM = (
    "import sys; from textenv.cli.prompts import run; run(sys.argv[1:]);"
    "assert not {'torch', 'transformers'} & set(sys.modules)"
)


def test_each_prompt_is_one_line_of_strict_json(tmp_path, capsys):
    chat = [{"role": "user", "content": "Hi"}]
    text = "é\n\u2028\x9b\U000e0001"
    rows = [{"prompt": text, "n": "007"}, {"prompt": chat, "n": float("nan")}]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    run([str(tmp_path / "a.json")])
    lines = capsys.readouterr().out.splitlines()
    assert list(map(json.loads, lines)) == [
        {"text": text, "fields": {"n": "007"}},
        {"messages": chat, "fields": {"n": None}},
    ]
    assert "é" in lines[0] and lines[0].isprintable()


def test_the_column_can_be_named(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("title,body\na,b\n")
    with pytest.raises(InputError, match=r"'title', 'body'.*prompt_column"):
        run([str(tmp_path / "a.csv")])
    run([str(tmp_path / "a.csv"), "--prompt_column", "body"])
    assert json.loads(capsys.readouterr().out) == {"text": "b", "fields": {"title": "a"}}


def test_it_needs_no_torch_suits_an_ascii_terminal_and_is_quiet_on_a_closed_pipe(tmp_path):
    (tmp_path / "a.txt").write_text("café\n" * 20_000, encoding="utf-8")
    command = [sys.executable, "-c", PROGRAM, tmp_path / "a.txt"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, **pipes) as process:
        assert json.loads(process.stdout.readline())["text"] == "café"
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
