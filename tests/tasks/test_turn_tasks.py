"""The guess and calculator tasks."""

import games
import gymnasium as gym
import pytest
from games import say

from textenv.tasks import calculator


def test_halving_wins_every_game_and_blind_guessing_four_in_nine():
    env = gym.make("TextGen-Guess-v0", tokenizer=games.tokenizer())
    secrets, blind = set(), []
    for seed in range(60):
        env.reset(seed=seed)
        low, high, ended = 1, 9, False
        while not ended:
            guess = (low + high) // 2
            observation, reward, ended, *_ = say(env, f"{guess}?")
            is_higher = games.seen(observation).rpartition("user\n")[2].startswith("Higher")
            low, high = (guess + 1, high) if is_higher else (low, guess - 1)
        assert reward == 1
        secrets.add(guess)
        env.reset(seed=seed)
        blind.append(any(say(env, text)[1] for text in "1234") == (guess <= 4))
    assert secrets == set(range(1, 10))
    assert all(blind)


@pytest.mark.parametrize(("said", "reward"), [("It is {}.", 1.0), ("It is 7.", 0.0), ("", 0.0)])
def test_the_sum_counts_only_once_the_model_says_it(said, reward):
    rows = calculator.sums()[:1]
    env = gym.make("TextGen-Calculator-v0", tokenizer=games.tokenizer(), prompts=rows, max_new_tokens=99)
    env.reset(seed=0)
    a, b = rows[0]["prompt"].removeprefix("What is ").removesuffix("?").split(" + ")
    observation, *_ = say(env, games.call(arguments=f'{{"a": {a}, "b": {b}}}'))
    assert f">{int(a) + int(b)}<" in games.seen(observation)
    assert say(env, said.format(int(a) + int(b)))[1] == reward


def test_the_splits_share_no_sum_and_the_tool_takes_only_numbers():
    assert len({row["prompt"] for row in calculator.sums()}) == sum(calculator.SUMS.values())
    with pytest.raises(TypeError, match="numbers"):
        calculator.add("1", "2")
