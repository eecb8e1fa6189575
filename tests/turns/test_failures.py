"""Environments that fail, and closing them."""

import asyncio
import gc
import math
import signal
import subprocess
import sys
import threading

import games
import pytest
import tiny
import torch
from games import say, says, scripted
from gymnasium.error import ResetNeeded

from textenv import EnvironmentFailure, InputError, TrainingWarning
from textenv.agents import GRPO
from textenv.core import user_code
from textenv.data import Prompt
from textenv.turns import Tool, session
from textenv.wrappers.vector import Score


@pytest.mark.parametrize(
    ("step", "told"),
    [
        (KeyError("x"), "raised in step KeyError: 'x'"),
        (SystemExit(1), "SystemExit"),
        (("x", 0.0, False, {}), "where (text, reward, terminated, truncated, info) is expected"),
        (says(5), "the observation 5"),
        (says(None), "the observation None"),
        (says([{"role": "assistant", "content": "x"}]), "only the model writes"),
        (says([{"role": "user", "content": [{"type": "audio"}]}]), "where text or a list of messages"),
        (says("x", math.nan), "the reward nan"),
        (says("x", "1"), "the reward '1'"),
        (says("x", None), "the reward None"),
        (says("x", 0.0, "no"), "terminated='no'"),
    ],
    ids=range(11),
)
def test_a_failure_names_the_environment_the_turn_and_the_line(step, told):
    env = games.env(environment=scripted(says("on"), step))
    env.reset(seed=0)
    say(env, "1")
    with pytest.raises(EnvironmentFailure) as caught:
        say(env, "2")
    for part in (told, "environment Scripted", "at turn 2, on the text '2'", 'games.py", line'):
        assert part in str(caught.value)
    with pytest.raises(ResetNeeded):
        env.step(games.END)


@pytest.mark.slow
@pytest.mark.parametrize("is_async", [False, True])
def test_a_hang_shows_where(is_async):
    release = threading.Event()

    class Hangs(games.Echo):
        def step(self, text):
            release.wait()

    class Awaits(games.Echo):
        async def step(self, text):
            await asyncio.Event().wait()

    env = games.env(environment=Awaits if is_async else Hangs)
    env.reset(seed=0)
    object.__setattr__(env.task.spec, "environment_timeout", 0.2)
    with pytest.raises(
        EnvironmentFailure, match=r"(?s)hung in step.*environment_timeout.*at turn 1"
    ) as caught:
        say(env, "1")
    release.set()
    assert "test_failures.py" in str(caught.value)


def test_a_wrong_reset_or_class_is_named():
    class Old(games.Echo):
        def reset(self, *, seed=None, options=None):
            return "Go"

    with pytest.raises(EnvironmentFailure, match=r"(?s)Old returned from reset 'Go'.*before turn 1"):
        games.env(environment=Old).reset()
    with pytest.raises(InputError, match="no method 'reset'"):
        games.env(environment=object).reset()


def flaky(closed):
    class Flaky(games.Echo):
        def reset(self, *, seed=None, options=None):
            self.seed = seed
            assert seed % 3 != 0
            return super().reset(seed=seed)

        def step(self, text):
            assert self.seed % 3 != 1
            return super().step(text)

        def close(self):
            closed.append(self)

    return Flaky


def test_a_failure_stops_before_the_update_and_closes_every_row():
    closed = []
    agent = tiny.agent(games.envs(8, environment=flaky(closed)), games.model(), tokenizer=games.tokenizer())
    before = tiny.weights(agent)
    with pytest.raises(EnvironmentFailure):
        agent.learn(10)
    assert torch.equal(tiny.weights(agent), before)
    assert len(set(closed)) == len(closed) > 0


def test_an_instance_that_is_still_being_made_is_closed_too(monkeypatch):
    monkeypatch.setattr(session, "CLOSE_GRACE", 0)
    begun, may_end = threading.Event(), threading.Event()
    closed = []

    class Slow(games.Echo):
        def __init__(self):
            begun.set()
            may_end.wait()

        def close(self):
            closed.append(self)

    row = session.Session(games.env(environment=Slow, workers="threads").task.spec)
    row.open(Prompt(messages=[]), seed=0)
    begun.wait()
    threading.Timer(0.02, may_end.set).start()
    row.close()
    assert len(closed) == 1


def test_rows_close_side_by_side():
    together = threading.Barrier(4, timeout=5)

    class Waits(games.Echo):
        def close(self):
            together.wait()

    envs = games.envs(4, environment=Waits, workers="threads")
    envs.reset()
    envs.close()
    assert not together.broken


@pytest.mark.filterwarnings("ignore:.* ran past")
def test_a_close_that_waits_for_a_hung_step_is_given_up(monkeypatch):
    monkeypatch.setattr(session, "CLOSE_GRACE", 0)
    monkeypatch.setattr(session, "CLOSE_TIMEOUT", 0.01)
    monkeypatch.setattr(user_code, "GRACE_SECONDS", 0.01)
    stepping, release = threading.Event(), threading.Event()

    class Stuck(games.Echo):
        def step(self, text):
            stepping.set()
            release.wait()

        def close(self):
            release.wait()

    envs = games.envs(2, environment=Stuck, workers="threads")
    envs.reset(options={"lockstep": True})
    envs.step([games.END, 9])
    stepping.wait()
    with pytest.warns(UserWarning, match="not (be )?closed"):
        envs.close()
    release.set()


def test_first_messages_that_do_not_fit_are_the_environments_failure():
    options = {"environment": scripted(first="x" * 99), "max_total_tokens": 50}
    with pytest.raises(EnvironmentFailure, match=r"(?s)too long.*with seed"):
        games.env(**options).reset()
    env = games.env(**options, on_error="skip")
    with pytest.warns(TrainingWarning, match="skipped.*too long"):
        env.reset()
    assert env.step(games.END)[4]["finish_reason"] == "environment_error"


def test_skipped_episodes_are_counted_and_teach_nothing():
    closed = []
    envs = games.envs(24, environment=flaky(closed), on_error="skip", scorer=tiny.one)
    envs = Score(envs, lambda completions: [len(each[-1]["content"]) for each in completions])
    agent = tiny.agent(envs, games.model(), GRPO, tokenizer=games.tokenizer(), group_size=2)
    with pytest.warns(TrainingWarning, match="An episode is skipped. The environment Flaky raised"):
        rollout = agent.collect_rollout()
    failed = [info["seed"] % 3 < 2 for info in rollout.infos]
    assert {info["seed"] % 3 for info in rollout.infos} >= {0, 1, 2}
    assert [info["finish_reason"] == "environment_error" for info in rollout.infos] == failed
    assert (~rollout.mask.any(1)).tolist() == failed
    assert agent.logger.name_to_value["rollout/skipped"] == sum(failed) == len(closed)
    agent.train(rollout)
    assert tiny.weights(agent).isfinite().all()


@pytest.mark.slow
def test_closing_and_forgetting_an_env_close_what_it_opened():
    closed = []

    class Closes(games.Echo):
        def __init__(self):
            self.thread = threading.get_ident()

        def close(self):
            closed.append(self.thread == threading.get_ident())

    tool = Tool(games.add, {"function": {"name": "add"}}, close=lambda: closed.append("tool"))
    envs = games.envs(2, environment=Closes, tools=[tool])
    envs.reset()
    envs.close()
    assert closed == [True, True, "tool"]
    env = games.env(environment=Closes)
    env.reset()
    del env
    gc.collect()
    assert closed[3:] == [True]


SCRIPT = """
import threading, gymnasium as gym, spelling, textenv

class Stuck:
    def reset(self, *, seed=None, options=None):
        return "Go", {}
    def step(self, text):
        print("stepping", flush=True)
        threading.Event().wait()
    def close(self):
        print("closed", flush=True)

idle, env = (gym.make("TextGen-Turns-v0", tokenizer=spelling.tokenizer(), environment=Stuck) for _ in "ab")
idle.reset()
env.reset()
env.step(2)
"""


@pytest.mark.slow
def test_ctrl_c_closes_environments_and_exits():
    folder = games.__file__.rpartition("/")[0]
    script = f"import signal, sys; sys.path.append({folder!r}); signal.signal(2, signal.default_int_handler){SCRIPT}"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "stepping\n"
        process.send_signal(signal.SIGINT)
        assert process.stdout.read() == "closed\nclosed\n"


def test_a_key_in_the_failing_line_is_hidden():
    class Leaks(games.Echo):
        def step(self, text):
            raise ValueError(len("https://host/v1?api_key=MADE-UP-SECRET"))

    env = games.env(environment=Leaks)
    env.reset()
    with pytest.raises(EnvironmentFailure, match=r"api_key=\[key\]"):
        say(env, "1")
