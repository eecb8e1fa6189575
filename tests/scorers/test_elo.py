import itertools

import numpy as np
import pytest
import tiny
from judges import most_a

from textenv import InputError
from textenv.agents import RLOO
from textenv.core.batching import batched
from textenv.errors import TrainingWarning
from textenv.scorers.elo import EloTournament, FixedOpponent, rate, round_robin


def ladder(size):
    return [" ".join("a" * count + "b") for count in range(size)]


def test_ratings_against_values_worked_out_by_hand():
    # Then 8 points ahead, the first player is expected to take 1 / (1 + 10^-0.02) of the second match.
    change = 16 * (0.25 - 0.511511)
    assert rate(3, [(0, 1), (0, 2)], [1, 0.25], 16) == pytest.approx([8 + change, -8, -change], abs=1e-4)


@pytest.mark.parametrize("size", range(1, 9))
def test_in_a_full_schedule_all_meet_once_and_nobody_plays_twice_in_a_round(size):
    rounds = batched(list(round_robin(range(size), 100)), max(1, size // 2))
    met = sorted(tuple(sorted(match)) for matches in rounds for match in matches)
    assert met == list(itertools.combinations(range(size), 2))
    assert all(len({*itertools.chain(*matches)}) == size // 2 * 2 for matches in rounds)


def test_ratings_follow_the_judge_and_are_standardised_for_each_prompt():
    judge, writer = most_a()
    texts = [text for text in ladder(5) for _ in "pq"]
    ratings = np.reshape(EloTournament(judge)(texts, list("pq" * 5)), (5, 2))
    assert (np.diff(ratings, axis=0) > 0).all()
    assert ratings.mean(0) == pytest.approx([0, 0]) and ratings.std(0, ddof=1) == pytest.approx([1, 1])
    assert [len(call) for call in writer.calls] == [2 * 2 * 10]
    assert not any("Context of" in question for question in writer.questions)


def test_across_prompts_the_whole_batch_plays_and_rounds_bound_the_cost():
    judge, writer = most_a()
    ratings = EloTournament(judge, by_prompt=False, rounds=3)(ladder(10), list("0123456789"))
    assert len(set(writer.questions)) == len(writer.questions) == 3 * 10
    assert ratings[0] < -1 and ratings[-1] > 1


def test_the_same_batch_gives_the_same_ratings_and_seed_and_k_change_them():
    def ratings(**options):
        return EloTournament(most_a()[0], rounds=3, **options)(ladder(12))

    assert ratings() == ratings()
    assert ratings(seed=1) != pytest.approx(ratings()) != ratings(k=200)


def test_duplicates_keep_their_rows_and_equal_ratings_are_zero():
    tournament = EloTournament(most_a()[0])
    assert tournament(["a", "b", "a", "b"]) == pytest.approx(np.array([1, -1, 1, -1]) * 0.866, abs=0.05)
    assert tournament(["a"] * 3) == tournament(["b", "c", ""]) == [0, 0, 0]
    assert tournament(["a", "b", "a"], list("ppq"))[2] == 0
    assert tournament([]) == []


def test_a_spread_of_rounding_errors_is_not_blown_up():
    # Dividing by a spread near 0 makes huge advantages: https://github.com/NVIDIA-NeMo/RL/pull/4161
    judge, _ = most_a()
    judge.compare = lambda texts, *_: [0.5 + 1e-8] * len(texts)
    assert EloTournament(judge)(ladder(4)) == [0] * 4


def test_where_no_match_can_be_played_it_says_what_to_do():
    judge, writer = most_a()
    with pytest.warns(TrainingWarning, match="lockstep"):
        assert EloTournament(judge)(["a"]) == [0]
    with pytest.warns(TrainingWarning, match="by_prompt=False"):
        assert EloTournament(judge)(["a", "b"], ["p", "q"]) == [0, 0]
    assert not writer.calls
    with pytest.raises(InputError, match=r"single env cannot form a tournament.*make_vec"):
        tiny.env(scorer=EloTournament(judge))


@pytest.mark.parametrize("options", [{"rounds": 0}, {"k": 0}, {"k": float("nan")}])
def test_bad_settings_are_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        EloTournament(most_a()[0], **options)


def test_a_fixed_opponent_needs_no_batch():
    env = tiny.env(scorer=FixedOpponent(most_a()[0], "a b"))
    rewards = [tiny.play(env, [*tokens, tiny.EOS])[1] for tokens in ([tiny.A] * 2, [tiny.A], [tiny.B])]
    assert rewards == [1, 0.5, 0]


def test_a_rollout_is_one_call_to_the_judge():
    judge, writer = most_a()
    agent = tiny.agent(tiny.envs(16, scorer=EloTournament(judge)), algorithm=RLOO, group_size=4, kl_coef=0)
    returns = agent.collect_rollout().task_returns.reshape(4, 4)
    assert len(writer.calls) == 1
    assert returns.sum(1).abs().max() < 1e-5 < returns.abs().max()
