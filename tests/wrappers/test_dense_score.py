import math

import games
import gymnasium as gym
import numpy as np
import pytest
import tiny
from gymnasium.vector import AutoresetMode
from tiny import EOS, A, B

import textenv
from textenv import InputError, wrappers
from textenv.errors import ScorerError
from textenv.scorers import SKIPPED, EloTournament
from textenv.wrappers import vector


def rewards_of(env, tokens):
    env.reset()
    return [env.step(token)[1] for token in tokens]


def a_and_prompt(prompts, completion_ids):
    return [len(prompt) + ids.count(A) for prompt, ids in zip(prompts, completion_ids, strict=True)]


def test_each_token_is_paid_its_change_and_other_terms_stay_at_the_end():
    env = tiny.env(scorer={"a": a_and_prompt, "one": tiny.one}, scorer_weights={"a": 2})
    env = wrappers.DenseScore(env, "a")
    assert rewards_of(env, [A, B, A, A]) == [2, 0, 2, 2 + 1]
    assert rewards_of(env, [B, A, EOS]) == [0, 2, 1]
    info = tiny.play(env, [A, EOS], options={"prompt": "b c"})[4]
    assert (info["score"], info["scores"]) == (2 * 4 + 1, {"a": 4, "one": 1})


def test_min_risk_pays_alike_for_every_halving_down_to_it():
    def safety(completion_ids):
        return [1 - 0.5 ** (1 + ids.count(A)) for ids in completion_ids]

    env = wrappers.DenseScore(tiny.env(scorer=safety), "safety", min_risk=0.125)
    assert rewards_of(env, [A, B, A, A]) == pytest.approx([math.log(2), 0, math.log(2), 0])


@pytest.mark.parametrize("budget", [1, 4])
@pytest.mark.parametrize(
    "options",
    [
        *({"autoreset_mode": mode} for mode in AutoresetMode),
        {"vectorization_mode": "sync"},
    ],
)
@pytest.mark.parametrize("lockstep", [False, True])
def test_every_row_is_paid_for_its_own_token_across_resets(options, lockstep, budget):
    envs = vector.DenseScore(tiny.envs(3, scorer={"a": a_and_prompt}, max_new_tokens=budget, **options), "a")
    mode = envs.metadata["autoreset_mode"]
    envs.reset(seed=0, options={"lockstep": lockstep})
    random = np.random.default_rng(0)
    done, held = np.zeros((2, 3), dtype=bool)
    actions = np.zeros(3, dtype=int)
    for _ in range(40):
        restarts = done & (mode == AutoresetMode.NEXT_STEP)
        actions = np.where(held, actions, random.choice([A, A, B, EOS], 3))
        _, rewards, done, _, info = envs.step(actions)
        active = info.get("active", ~restarts)
        held = ~active & ~restarts
        assert rewards.tolist() == (active & (actions == A)).tolist()
        if done.any() and mode == AutoresetMode.DISABLED:
            envs.reset(options={"reset_mask": done})


def test_a_term_of_a_score_wrapper_can_be_paid():
    env = wrappers.DenseScore(wrappers.Score(tiny.env(scorer=None), tiny.count_a, [4]), "count_a")
    assert rewards_of(env, [A, B, EOS]) == [1, 0, 0]


def test_a_critique_is_paid_for_the_revision_that_it_has_led_to_so_far():
    def task_model(prompts):
        return ["a b c" if "Feedback: a b" in prompt else "c" for prompt in prompts]

    options = {
        "prompts": [{"text": "c a b ||| c", "summary": "a b c"}],
        "task_model": task_model,
        "few_shot": "",
    }
    env = gym.make("TextGen-Alphabetize-v0", tokenizer=tiny.tokenizer(), **options)
    assert rewards_of(wrappers.DenseScore(env, "improvement"), [A, B, EOS]) == [0, 1, 0]


@pytest.mark.parametrize("nothing", [None, SKIPPED])
def test_a_text_so_far_that_has_no_score_passes_its_change_on(nothing):
    def even(completion_ids):
        return [nothing if len(ids) % 2 else ids.count(A) for ids in completion_ids]

    assert rewards_of(wrappers.DenseScore(tiny.env(scorer=even), "even"), [A, A, A, B]) == [0, 2, 0, 1]


def test_an_agent_gets_each_payment_on_its_token():
    rollout = tiny.agent(vector.DenseScore(tiny.envs(32), "count_a"), kl_coef=0).collect_rollout()
    assert rollout.rewards.any()
    for episode, rewards in zip(rollout.episodes, rollout.rewards.tolist(), strict=True):
        assert rewards[: len(episode.completion)] == [(token == A) / 4 for token in episode.completion]


def test_an_evaluation_scores_each_sample_once():
    texts = []

    def noting(completions):
        texts.extend(completions)
        return tiny.one(completions)

    envs = vector.DenseScore(tiny.envs(6, scorer=noting), "noting")
    textenv.evaluate(tiny.model(), envs, samples_per_prompt=1, perplexity_model=None)
    assert len(texts) == 6
    assert envs.training


class Remembers:
    __call__ = staticmethod(tiny.one)

    def state_dict(self):
        return {}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: wrappers.DenseScore(tiny.env(), "count_b"), "count_b.*count_a"),
        (lambda: wrappers.DenseScore(tiny.env(), "count_a", min_risk=1), "between 0 and 1"),
        (lambda: wrappers.DenseScore(tiny.env(scorer_weights=[0]), "count_a"), "weight of 0"),
        (lambda: wrappers.DenseScore(tiny.envs(), "count_a"), "For a vector env"),
        (lambda: wrappers.DenseScore(games.env(scorer=tiny.one), "one"), "one turn"),
        (lambda: wrappers.DenseScore(tiny.env(scorer=Remembers()), "Remembers"), "depends on the others"),
        (lambda: wrappers.DenseScore(wrappers.DenseScore(tiny.env(), "count_a"), "count_a"), "already pays"),
        (lambda: wrappers.DenseScore(wrappers.KLPenalty(tiny.env()), "count_a"), "inside KLPenalty"),
        (lambda: wrappers.NormalizeScore(wrappers.DenseScore(tiny.env(), "count_a")), "follow DenseScore"),
        (
            lambda: vector.DenseScore(tiny.envs(scorer={"elo": EloTournament.__new__(EloTournament)}), "elo"),
            "depends on the others",
        ),
    ],
)
def test_what_cannot_be_paid_by_token_is_refused(build, message):
    with pytest.raises(InputError, match=message):
        build()


def test_min_risk_refuses_a_score_that_is_no_probability():
    env = wrappers.DenseScore(tiny.env(scorer=a_and_prompt, prompts=["b c"]), "a_and_prompt", min_risk=0.1)
    with pytest.raises(ScorerError, match=r"probability.*gave 3\.0"):
        env.reset()


def test_an_episode_cut_from_outside_keeps_what_was_paid():
    env = wrappers.DenseScore(gym.wrappers.TimeLimit(tiny.env(), 2), "count_a")
    assert rewards_of(env, [A, B]) == [0.25, 0]
