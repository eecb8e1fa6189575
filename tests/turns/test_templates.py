"""Transcripts against `apply_chat_template`, for every template that TRL ships."""

import importlib.util
import warnings
from pathlib import Path

import games
import pytest
import spelling
from games import says

from textenv import InputError
from textenv.core.answers import AnswerFormat
from textenv.data import Demonstration, Prompt

pytestmark = pytest.mark.slow
TEMPLATES = sorted(Path(importlib.util.find_spec("trl").origin).with_name("chat_templates").glob("*.jinja"))
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}
THOUGHTS = dict.fromkeys(["reasoning_content", "reasoning", "thinking"], "Hmm.")


@pytest.fixture(scope="module", params=TEMPLATES, ids=lambda path: path.stem)
def tokenizer(request):
    return spelling.for_template(request.param.read_text(encoding="utf-8"))


def make(tokenizer, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        env = games.env(
            tokenizer=tokenizer, max_new_tokens=400, max_turns=4, max_total_tokens=6000, **options
        )
    return env, any("rewrites earlier turns" in str(each.message) for each in caught)


def play(env, messages, answer, **fields):
    """Samples `answer` as the template writes it at the end of `messages`."""
    answers = AnswerFormat(env.prompt_format, env.rules.stop_ids)
    [written] = answers.encode([Demonstration(Prompt(messages=messages), "", [answer])])
    return [env.step(token) for token in written.ids][-1]


def served(tokenizer, messages, **options):
    parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
    for form in (messages, parts):
        try:
            text = tokenizer.apply_chat_template(form, tokenize=False, add_generation_prompt=True, **options)
        except Exception:
            continue
        if "Go" in text:
            return text
    return None


def test_a_transcript_is_the_templates_rendering_or_the_template_is_detected(tokenizer):
    env, is_detected = make(tokenizer, environment=games.scripted(says("R1"), says("R2")))
    agrees = []
    for more in ({}, THOUGHTS, {"content": "<think>\nHmm.\n</think>\n\nA1"}):
        messages = env.reset()[1]["prompt"]
        for reply in ("R1", "R2"):
            answer = {"role": "assistant", "content": "A1"} | more
            observation, *_ = play(env, messages, answer)
            messages = [*messages, answer, {"role": "user", "content": reply}]
            found = list(games.transcript(observation).ids)
            expected = tokenizer.encode(served(tokenizer, messages))
            agrees.append(tokenizer.decode(found) == tokenizer.decode(expected))
            # The ids differ only where the rendering joins a prompt's last newline to the answer's first.
            joins = tokenizer.decode(found).count("<think>\n\n")
            assert not agrees[-1] or found == expected or joins
            # Whatever it does to earlier turns, the newest reply stands as it would when served.
            assert (
                tokenizer.decode(found).rpartition(reply)[1:]
                == served(tokenizer, messages).rpartition(reply)[1:]
            )
    assert all(agrees) != is_detected


def test_a_tool_call_is_read_and_answered_in_the_templates_own_form(tokenizer):
    try:
        env, is_detected = make(tokenizer, tools=[games.add], prompts=["Go"])
    except InputError as error:
        assert "Set tokenizer.response_template" in str(error)
        return
    messages = env.reset()[1]["prompt"]
    identified = CALL | {"id": "call00001"}
    calling = {"role": "assistant", "content": "", "tool_calls": [identified]}
    observation, _, terminated, *_ = play(env, messages, calling)
    assert not terminated
    messages = [
        *messages,
        calling,
        {"role": "tool", "name": "add", "content": "3", "tool_call_id": "call00001"},
    ]
    [expected] = env.prompt_format.encode([Prompt(messages=messages)])
    assert is_detected or tokenizer.decode(games.transcript(observation).ids) == tokenizer.decode(expected)
    info = play(env, messages, {"role": "assistant", "content": "It is 3."})[4]
    assert (info["tool_calls"], info["failed_tool_calls"]) == (1, 0)
    assert info["messages"][-3]["tool_calls"][0]["function"] == CALL["function"]
    assert info["messages"][-1]["content"].strip().endswith("It is 3.")
    # Whatever a model writes, the run goes on.
    env.reset()
    written = games.transcript(observation).completion
    for token in [*written[: len(written) - 6], written[-1]]:
        env.step(token)


@pytest.mark.parametrize("keep", [False, True])
def test_a_response_template_sets_the_reasoning_apart(keep):
    from trl.chat_template_utils import add_response_schema

    [path] = [path for path in TEMPLATES if path.stem == "qwen3_training"]
    tokenizer = add_response_schema(spelling.for_template(path.read_text(encoding="utf-8")))
    env, _ = make(tokenizer, environment=games.scripted(says("", terminated=True)), keep_special_tokens=keep)
    env.reset()
    for token in tokenizer.encode("<think>\nHmm.\n</think>\n\n5<s><|im_end|>"):
        *_, info = env.step(token)
    assert info["messages"][-1]["reasoning_content"] == "Hmm."
    assert info["completion"] == ("5<s>" if keep else "5")
