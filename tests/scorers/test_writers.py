import functools
import os
import pickle
import socket
import sqlite3
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import tiny
import torch
from mock_server import serving, without_waiting

from textenv import InputError, ScorerError
from textenv.scorers import writers
from textenv.scorers.writers import Cached, Endpoint, LocalModel, write

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ASKED = []


def shout(prompts):
    ASKED.append(prompts)
    return [prompt.upper() for prompt in prompts]


def whisper(prompts):
    return [prompt.lower() for prompt in prompts]


@pytest.fixture
def asked():
    ASKED.clear()
    return ASKED


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "new" / "answers.sqlite"


def local(model=None, **options):
    return LocalModel(model or tiny.model(), tiny.tokenizer(), device="cpu", **options)


def greedy(model, ids, count):
    """One prompt at a time, by transformers' own `generate`."""
    ids = torch.tensor([ids])
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)[
        0
    ]
    return tiny.tokenizer().decode(output[1 if model.config.is_encoder_decoder else ids.shape[1] :], True)


def shouting_server(request):
    if "messages" in request.body:
        return {"choices": [{"message": {"content": request.body["messages"][0]["content"].upper()}}]}
    return {"choices": [{"text": request.body["prompt"].upper()}]}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "llama", "t5", "bart"])
def test_a_local_model_writes_what_unbatched_greedy_decoding_does(family):
    model = tiny.model(family, seed=1, tie_word_embeddings=False)
    prompts = [*tiny.PROMPTS, "a"]
    expected = [greedy(model, tiny.tokenizer().encode(prompt), 6) for prompt in prompts]
    assert len(set(expected)) > 1
    # A checkpoint's own settings must not leak in: https://github.com/huggingface/trl/issues/5783
    model.generation_config.repetition_penalty = 5.0
    assert local(model, batch_size=4)(prompts, 6) == expected


def test_a_local_model_decodes_in_batches_and_stops_at_a_stop_string():
    writer, rows = local(batch_size=4), []
    whole = writer(tiny.PROMPTS, 5)
    assert any("g" in text for text in whole) and any("g" not in text for text in whole)
    assert writer(tiny.PROMPTS, 5, ["g", "zz"]) == [text.partition("g")[0] for text in whole]
    writer.model.transformer.wte.register_forward_hook(lambda _, ids, __: rows.append(len(ids[0])))
    writer(tiny.PROMPTS, 2)
    assert [count for count in rows if count > 1] == [4, 2]
    assert writer([], 1) == []


def test_threads_that_share_a_model_get_what_each_would_alone():
    model = tiny.model("llama", seed=1, tie_word_embeddings=False)
    pair = local(model), local(model)
    prompts = tiny.PROMPTS * 2
    alone = [pair[0]([prompt], 6) for prompt in prompts]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda row: pair[row % 2]([prompts[row]], 6), range(len(prompts)))) == alone


def test_a_local_model_can_use_the_chat_template_and_leaves_a_loaded_model_trainable():
    model = tiny.model(seed=1, tie_word_embeddings=False)
    expected = greedy(model, [tiny.BOS, tiny.USER, tiny.A, tiny.TURN, tiny.ASSISTANT], 6)
    assert local(model, chat=True)(["a"], 6) == [expected] != local(model)(["a"], 6)
    assert all(weight.requires_grad for weight in model.parameters())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a b"], "list of strings"),
        ([["a"], 0], "max_new_tokens"),
        ([["a"], 4, [""]], "empty string"),
        ([["a", ""], 4], "batch is empty"),
        ([["a " * 125], 4], "125 tokens.*room for 124"),
    ],
)
def test_a_writer_refuses_bad_input(arguments, message):
    with pytest.raises(InputError, match=message):
        local()(*arguments)


def test_an_endpoint_asks_for_greedy_text_once_a_prompt_and_cuts_it_itself(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "meant-for-another-server")
    with serving(shouting_server) as server:
        texts = Endpoint(f"{server.url}/v1/", "m", concurrency=1)(["a", "b5c", "a"], 9, list("12345"))
    assert texts == ["A", "B", "A"] and len(server.seen) == 2
    first = server.seen[0]
    assert first.path == "/v1/chat/completions" and "Authorization" not in first.headers
    settings = {"model": "m", "max_tokens": 9, "temperature": 0, "stop": list("1234")}
    assert first.body == settings | {"messages": [{"role": "user", "content": "a"}]}


def test_an_endpoint_takes_plain_completions_a_key_and_other_fields(monkeypatch):
    monkeypatch.setenv("MOCK_KEY", "made-up")
    options = {"api_key_header": "api-key", "extra_body": {"temperature": None, "seed": 1}}
    with serving(shouting_server) as server:
        writer = Endpoint(f"{server.url}/v1?api-version=2", "m", "MOCK_KEY", chat=False, **options)
        assert writer(["a"]) == ["A"]
    [seen] = server.seen
    assert seen.path == "/v1/completions?api-version=2" and seen.headers["api-key"] == "made-up"
    assert seen.body == {"model": "m", "prompt": "a", "max_tokens": 150, "seed": 1}
    assert "made-up" not in f"{writer!r} {writer.identity} {pickle.dumps(writer)}"


def test_an_endpoint_retries_and_never_takes_a_failure_for_empty_text():
    # A failure counted as 0 would be trained on: https://github.com/huggingface/trl/pull/5902
    no_text = {"choices": [{"message": {"content": 7}}]}
    with serving((429, "", {"Retry-After": "3"}), shouting_server, no_text, (500, "")) as server:
        writer = without_waiting(Endpoint(server.url, "m", retries=1, requests_per_second=2))
        assert writer(["a"]) == ["A"]
        with pytest.raises(ScorerError, match="no usable"):
            writer(["a"])
        assert writer.client.clock.waits == [3, 0.5]
        with pytest.raises(ScorerError, match="HTTP 500"):
            writer(["a"])
        with pytest.raises(InputError, match="base url"):
            Endpoint(f"{server.url}/v1/chat/completions", "m")


def test_a_function_gets_the_settings_that_it_takes_and_its_answer_is_checked():
    assert write(shout, ["a-b"], stop="-") == ["A"]
    assert write(lambda prompts, max_new_tokens: [str(max_new_tokens)], ["a"], 7) == ["7"]
    for wrong in "A", [], [None]:
        with pytest.raises(ScorerError, match="one string for each"):
            write(lambda _, wrong=wrong: wrong, ["a"])


def test_the_cache_asks_only_for_what_is_new_and_outlives_its_object(cache, asked):
    assert Cached(shout, cache)(["a", "b\ud800", "a"]) == ["A", "B\ud800", "A"]
    assert pickle.loads(pickle.dumps(Cached(shout, cache)))(["c", "b\ud800"]) == ["C", "B\ud800"]
    assert asked == [["a", "b\ud800"], ["c"]]


def test_the_cache_is_keyed_by_settings_name_and_function(cache, asked):
    for name, settings in [(None, ()), (None, (9,)), (None, (9, ["x"])), ("v2", ())] * 2:
        Cached(shout, cache, name)(["Ab"], *settings)
    assert len(asked) == 4
    assert Cached(whisper, cache)(["Ab"]) == ["ab"]


def test_the_cache_tells_models_and_endpoints_apart(cache):
    assert local().identity == local(batch_size=2).identity
    assert len({local().identity, local(chat=True).identity, local(tiny.model(seed=1)).identity}) == 3
    assert Cached(local(), cache)(tiny.PROMPTS, 4, ["g"]) == local()(tiny.PROMPTS, 4, ["g"])
    with serving(shouting_server) as server:
        for options in [{}, {"model": "n"}, {"chat": False}, {"extra_body": {"seed": 1}}, {"retries": 0}]:
            assert Cached(Endpoint(server.url, **{"model": "m"} | options), cache)(["a"]) == ["A"]
    assert len(server.seen) == 4


@pytest.mark.parametrize("writer", [lambda prompts: prompts, functools.partial(whisper)])
def test_a_writer_that_cannot_be_told_apart_needs_a_name(writer, cache):
    with pytest.raises(InputError, match="Name it"):
        Cached(writer, cache)
    assert Cached(writer, cache, name="mine")(["a"]) == ["a"]


def test_a_file_that_is_no_cache_is_refused_and_kept(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("my notes " * 50)
    with pytest.raises(InputError, match=r"notes\.txt as a cache"):
        Cached(shout, notes)
    assert notes.read_text() == "my notes " * 50


def test_answers_from_before_a_failure_are_kept(cache, asked, monkeypatch):
    monkeypatch.setattr(writers, "CACHE_CHUNK", 2)
    with pytest.raises(ScorerError):
        Cached(lambda prompts: [] if "c" in prompts else shout(prompts), cache, "w")(list("abc"))
    assert Cached(shout, cache, "w")(list("abc")) == list("ABC")
    assert asked == [["a", "b"], ["c"]]


HALF_WRITTEN = """
import sqlite3, sys
database = sqlite3.connect(sys.argv[1])
database.execute("PRAGMA cache_size = 1")
database.execute("UPDATE answers SET text = zeroblob(200000)")
print(flush=True)
sys.stdin.read()
"""


def test_the_cache_survives_a_process_killed_while_writing(cache, asked):
    Cached(shout, cache)(["a"])
    command = [sys.executable, "-c", HALF_WRITTEN, str(cache)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        with closing(sqlite3.connect(cache, timeout=0)) as other, pytest.raises(sqlite3.OperationalError):
            other.execute("SELECT * FROM answers")
        process.kill()
    assert Cached(shout, cache)(["a", "b"]) == ["A", "B"] and asked == [["a"], ["b"]]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_two_processes_fill_one_cache_at_once(cache, asked):
    prompts = [f"p{index}" for index in range(20)]

    def fill(share):
        for prompt in share:
            Cached(shout, cache)([prompt])

    if not (child := os.fork()):
        try:
            fill(prompts[::2])
        finally:
            os._exit(0)
    fill(prompts[1::2])
    os.waitpid(child, 0)
    asked.clear()
    assert Cached(shout, cache)(prompts) == [prompt.upper() for prompt in prompts] and not asked


@contextmanager
def transformers_serve(log):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", CHAT_MODEL, "--host", "127.0.0.1"]
    command += ["--port", str(port), "--device", "cpu", "--dtype", "float32"]
    settings = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=settings)
    try:
        deadline = time.monotonic() + 300
        while True:
            try:
                direct.open(f"http://127.0.0.1:{port}/health", timeout=10).close()
                break
            except OSError:
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        process.kill()
        process.wait()


@pytest.mark.slow
def test_a_real_server_writes_what_the_same_model_does_locally(tmp_path):
    writer = LocalModel(CHAT_MODEL, device="cpu", chat=True)
    questions = ["What is the capital of France?", "Name a colour."]
    with transformers_serve(tmp_path / "serve.log") as url:
        answers = Endpoint(url, CHAT_MODEL)(questions, 8)
        counted = Endpoint(url, CHAT_MODEL, chat=False)(["one, two, three,"], 8, stop=[" six"])
    assert "Paris" in answers[0] and answers == writer(questions, 8)
    assert counted == [" four, five,"]
