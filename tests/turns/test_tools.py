"""Tools, and TRL's environments."""

import asyncio
import functools
import threading

import games
import pytest
from games import add, call, say, seen

from textenv import InputError, wrappers
from textenv.scorers import Length
from textenv.tasks.math.answers import correct
from textenv.turns import Tool


def tool_env(*tools, **options):
    defaults = {"prompts": [{"prompt": "1 + 2?", "answer": 3}], "max_new_tokens": 200}
    env = games.env(tools=list(tools or [add]), **defaults | options)
    env.reset(seed=0)
    return env


def test_a_call_is_answered_and_a_turn_with_none_is_the_last():
    given = []

    def record(prompts, completions):
        given.append((prompts[0], completions[0]))
        return [1.0]

    env = tool_env(scorer=record)
    observation, *rest = say(env, "So. " + call() + call(arguments='{"a": 5, "b": 5}'))
    assert rest == [0.0, False, False, {}]
    assert '"name": "add", "description": "Adds."' in seen(observation)
    results = "<tool_response>3</tool_response>\n<tool_response>10</tool_response>"
    assert seen(observation).endswith(f"<|im_start|>user\n{results}<|im_end|>\n<|im_start|>assistant\n")
    _, reward, terminated, _, info = say(env, "3")
    assert (reward, terminated, info["finish_reason"]) == (1.0, True, "stop_token")
    assert (info["tool_calls"], info["failed_tool_calls"]) == (2, 0)
    [(prompt, (calling, first, second, answer))] = given
    assert prompt == [{"role": "user", "content": "1 + 2?"}]
    assert calling["content"] == "So. "
    assert calling["tool_calls"][0] == {
        "type": "function",
        "function": {"name": "add", "arguments": {"a": 1, "b": 2}},
    }
    assert (first, second["content"]) == ({"role": "tool", "name": "add", "content": "3"}, "10")
    assert answer == {"role": "assistant", "content": "3"}


@pytest.mark.parametrize("max_turns", [1, 2])
def test_what_a_tool_wrote_is_not_the_answer(max_turns):
    def last_message(completions):
        return [float("3" in each[-1]["content"]) for each in completions]

    env = wrappers.Score(
        tool_env(scorer=[correct, last_message], max_turns=max_turns), Length(unit="characters")
    )
    steps = [say(env, text) for text in [call(), ""][:max_turns]]
    assert steps[-1][4]["scores"] == {"correct": 0.0, "last_message": 0.0, "Length": 0.0}
    assert steps[-1][4]["messages"][2]["content"] == "3"


def raises(kind: str) -> str:
    """Fails.

    Args:
        kind: How.
    """
    raise {"value": ValueError("no good"), "exit": SystemExit(3)}[kind]


@pytest.mark.parametrize(
    ("written", "told"),
    [
        (call("raises", '{"kind": "value"}'), "ValueError: no good"),
        (call("raises", '{"kind": "exit"}'), "SystemExit"),
        (call("sub"), "no tool 'sub'. The tools are: add, raises."),
        (call(arguments='{"c": 1}'), "unexpected keyword argument 'c'"),
        (call(arguments="{a: 1}"), "cannot be read"),
        (call(arguments="[1]"), "must be an object"),
        ("<tool_call>7", "needs the tool's name"),
        ("<tool_call>", "cannot be read"),
        (call("\\ud800"), "no tool"),
    ],
)
def test_a_failure_goes_back_to_the_model(written, told):
    env = tool_env(add, raises)
    assert told in seen(say(env, written)[0]).rpartition("<tool_response>")[2]
    assert say(env, call())[2:4] == (False, False)
    info = say(env, "3")[4]
    assert (info["tool_calls"], info["failed_tool_calls"]) == (2, 1)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_tool_that_hangs_is_left_behind(is_async):
    release = threading.Event()
    hangs = (lambda: asyncio.Event().wait()) if is_async else release.wait
    env = tool_env(Tool(hangs, {"type": "function", "function": {"name": "hangs"}}), tool_timeout=0.01)
    assert "no answer within 0.01 s" in seen(say(env, call("hangs", "{}"))[0])
    assert say(env, "3")[4]["failed_tool_calls"] == 1
    env.close()
    release.set()


def test_a_call_inside_the_reasoning_is_not_made():
    info = say(tool_env(), f"<think>{call()}</think>3")[4]
    assert info["tool_calls"] == 0


def test_tools_and_an_environment_share_the_turns():
    env = tool_env(environment=games.scripted(games.says("right", 1.0, True)))
    assert say(env, call())[1:3] == (0.0, False)
    assert say(env, "3")[1:3] == (1.0, True)


class Counter:
    def reset(self, target, **row):
        self.count, self.target = 0, target
        return f" Reach {target}."

    def increase(self, step: int) -> int:
        """Counts on.

        Args:
            step: How far.
        """
        self.count += step
        return self.count

    @property
    def never_read(self):
        raise AssertionError

    async def get_reward(self):
        return float(self.count == self.target)


class Silent:
    def reset(self, **row):
        assert "environment" not in row


@pytest.mark.parametrize("routed", [False, True])
def test_trls_environments(routed):
    def count(environments):
        return [each.count / 10 for each in environments]

    factory = {"counter": Counter, "silent": Silent} if routed else Counter
    rows = [{"prompt": "Count.", "target": 4, "environment": "counter"}]
    env = games.env(environment_factory=factory, prompts=rows, scorer=count, max_new_tokens=99, max_turns=4)
    for _ in range(2):
        observation, info = env.reset()
        assert info["prompt"] == [{"role": "user", "content": "Count. Reach 4."}]
        assert "increase" in seen(observation)
        assert "get_reward" not in seen(observation)
        say(env, call("increase", '{"step": 2}'))
        say(env, call("increase", '{"step": 2}'))
        _, reward, *_, info = say(env, "Done.")
        assert (reward, info["score"], info["scores"]) == (1.4, 1.4, {"environment": 1.0, "count": 0.4})
    if routed:
        observation, _ = env.reset(options={"prompt": {"prompt": "Hush.", "environment": "silent"}})
        assert "increase" not in seen(observation)


def test_a_model_neither_sees_nor_sets_what_a_partial_binds():
    env = tool_env(functools.partial(add, b=40))
    assert list(env.task.world.tools["add"].schema["function"]["parameters"]["properties"]) == ["a"]
    assert "<tool_response>42<" in seen(say(env, call("add", '{"a": 2}'))[0])
    assert "multiple values" in seen(say(env, call())[0])


def test_a_tool_that_no_call_could_use_is_refused():
    def by_position(a: int, /):
        """Takes it.

        Args:
            a: One.
        """

    def streams():
        """Yields."""
        yield 1

    for tool, told in [(by_position, "'a' by position"), (streams, "yields"), (lambda: 1, "docstring")]:
        with pytest.raises(InputError, match=told):
            tool_env(tool)
    with pytest.raises(InputError, match="A Tool's schema is"):
        Tool(add, {"name": "add"})


def test_a_method_that_timed_out_cannot_change_a_later_episode():
    release, changed = threading.Event(), threading.Event()

    class Late:
        def reset(self, **row):
            self.count = 0
            return [{"type": "text", "text": "Count."}]

        def increase(self):
            """Adds one."""
            release.wait()
            self.count += 1
            changed.set()

        def get_reward(self):
            return self.count

    env = games.env(environment_factory=Late, max_new_tokens=99, tool_timeout=0.01)
    assert env.reset()[1]["prompt"] == [{"role": "user", "content": "Count."}]
    say(env, call("increase", "{}"))
    env.reset()
    release.set()
    changed.wait()
    assert say(env, "Done.")[1] == 0


@pytest.mark.parametrize("keep", [False, True])
def test_keep_special_tokens_holds_beside_a_call(keep):
    info = say(tool_env(max_turns=1, keep_special_tokens=keep), f"So<s>{call()}")[4]
    assert info["completion"] == ("So<s>" if keep else "So")
