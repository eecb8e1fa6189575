"""Several tasks in one env."""

from collections import Counter

import games
import gymnasium as gym
import pytest
import tiny
import tiny_vision
import torch
from gymnasium.utils.env_checker import check_env
from stable_baselines3.common.env_checker import check_env as sb3_check_env

import textenv
from textenv import InputError
from textenv.agents import GRPO, PPO
from textenv.agents.callbacks import Validation
from textenv.wrappers import Score

pytestmark = pytest.mark.filterwarnings("ignore::textenv.TrainingWarning")


def counting(word):
    return {word: lambda completions: [text.split().count(word) / 2 for text in completions]}


def words(rows=8, **options):
    tasks = {
        "as": {"id": "TextGen-v0", "prompts": ["c", "c c", "c c c"], "scorer": counting("a"), "weight": 3},
        "bs": {"id": "TextGen-v0", "prompts": ["d", "d d", "d d d"], "scorer": counting("b")},
    }
    for task, budget in zip(tasks.values(), (2, 3), strict=True):
        task["max_new_tokens"] = budget
    return gym.make_vec("TextGen-Mix-v0", rows, tokenizer=tiny.tokenizer(), tasks=tasks, **options)


def with_turns(make, *rows):
    tasks = {
        "game": {"id": "TextGen-Turns-v0", "environment": games.Echo, "max_new_tokens": 3, "max_turns": 3},
        "text": {
            "id": "TextGen-v0",
            "prompts": list("abcdefghijkl"),
            "scorer": tiny.one,
            "max_new_tokens": 5,
        },
    }
    return make("TextGen-Mix-v0", *rows, tokenizer=games.tokenizer(), tasks=tasks)


def test_tasks_are_drawn_by_weight_and_a_group_is_of_one_task():
    envs = words(400)
    names = envs.reset(seed=0, options={"group_size": 2})[1]["task"]
    assert (names[::2] == names[1::2]).all()
    names = [name for seed in range(10) for name in envs.reset(seed=seed)[1]["task"]]
    assert Counter(names)["as"] / len(names) == pytest.approx(0.75, abs=0.02)


def test_each_task_keeps_its_scorers_and_limits_and_both_are_learned():
    agent = tiny.agent(words(32), None, GRPO, group_size=4, learning_rate=5e-3, kl_coef=0)
    infos = agent.learn(total_rollouts=40).collect_rollout().infos
    for name, term, budget in ("as", "a", 2), ("bs", "b", 3):
        own = [info for info in infos if info["task"] == name]
        assert {tuple(info["scores"]) for info in own} == {(term,)}
        assert max(len(info["sample"].completion_ids) for info in own) == budget
        assert sum(info["score"] for info in own) / len(own) > 0.8 * budget / 2


def test_a_mix_of_turns_and_texts_passes_the_checkers_and_resumes_exactly(tmp_path):
    check_env(with_turns(gym.make))
    sb3_check_env(with_turns(gym.make))

    def agent():
        return tiny.agent(
            with_turns(gym.make_vec, 4), games.model(), tokenizer=games.tokenizer(), n_episodes=8
        )

    unbroken = agent().learn(total_rollouts=3)
    agent().learn(total_rollouts=1).save(tmp_path / "first")
    resumed = PPO.load(tmp_path / "first", with_turns(gym.make_vec, 4))
    assert torch.equal(
        tiny.weights(resumed.learn(total_rollouts=2, reset_num_timesteps=False)), tiny.weights(unbroken)
    )
    rollout = unbroken.collect_rollout()
    assert {(info["task"], "turns" in info) for info in rollout.infos} == {("game", True), ("text", False)}


def test_validation_and_evaluation_play_each_tasks_share():
    agent = tiny.agent(words())
    validation = Validation(words(), every=1, n_episodes=4)
    agent.learn(total_rollouts=1, callback=validation)
    assert Counter(prompt.task for prompt in validation.prompts) == {"as": 3, "bs": 1}
    assert textenv.evaluate(agent, words(), n_prompts=4, perplexity_model=None)["after"]["score"]["mean"] >= 0


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ({}, "Pass `tasks`"),
        ({"one": {"prompts": ["a"]}}, "'one'.*`id`"),
        ({"one": {"id": "TextGen-v0", "prompts": ["a"], "weight": 0}}, "weight"),
        ({"one": {"id": "TextGen-v0", "promts": ["a"]}}, "'one'.*prompts"),
        ({"one": {"id": "TextGen-Mix-v0"}}, "another"),
        ({"one": {"id": "TextGen-v0", "processor_kwargs": {}}}, "`processor_kwargs` to the mix"),
    ],
)
def test_a_bad_task_is_named(tasks, message):
    with pytest.raises(InputError, match=message):
        gym.make("TextGen-Mix-v0", tokenizer=tiny.tokenizer(), tasks=tasks)


def test_processor_options_reach_each_task():
    task = {"prompts": [[tiny_vision.ask(tiny_vision.picture(0))]], "max_new_tokens": 1}
    shared = {"tokenizer": tiny_vision.processor(), "processor_kwargs": {"do_image_splitting": False}}
    mixed = gym.make("TextGen-Mix-v0", tasks={"only": {"id": "TextGen-v0", **task}}, **shared)
    alone = gym.make("TextGen-v0", **task, **shared)
    split = gym.make("TextGen-v0", **task, tokenizer=shared["tokenizer"])
    assert mixed.task.prompt_ids == alone.task.prompt_ids != split.task.prompt_ids


def test_a_score_wrapper_hides_no_term_of_a_task():
    tasks = {"only": {"id": "TextGen-v0", "prompts": ["a"], "scorer": tiny.one, "max_new_tokens": 1}}
    env = Score(gym.make("TextGen-Mix-v0", tokenizer=tiny.tokenizer(), tasks=tasks), tiny.one)
    *_, info = tiny.play(env, [tiny.A])
    assert info["score"] == sum(info["scores"].values()) == 2
