"""Drawing more often the prompts whose episodes still differ in score."""

import itertools
from collections import Counter

import games
import pytest
import tiny
import torch

from textenv import InputError
from textenv.agents import GRPO, PPO

pytestmark = pytest.mark.filterwarnings("ignore::textenv.TrainingWarning")
PROMPTS = [f"{first} {second}" for first in "abcd" for second in "ab"]


def only_a_differs(prompts, completion_ids):
    """Prompts that begin with "b" are too easy, and those with "c" or "d" too hard."""
    pairs = zip(prompts, completion_ids, strict=True)
    return [float(ids[0] % 2 if prompt[0] == "a" else prompt[0] == "b") for prompt, ids in pairs]


def envs(sampling="learnable", rows=8):
    return tiny.envs(rows, prompts=PROMPTS, scorer=only_a_differs, max_new_tokens=1, prompt_sampling=sampling)


@pytest.mark.parametrize("options", [{}, {"algorithm": GRPO, "group_size": 4}])
def test_prompts_whose_scores_differ_are_drawn_more_often_and_none_is_dropped(options):
    agent = tiny.agent(envs(rows=40), n_episodes=400, kl_coef=0, **options)
    agent.collect_rollout()
    played = Counter(info["sample"].prompt.text for _ in range(3) for info in agent.collect_rollout().infos)
    assert played.keys() == set(PROMPTS)
    assert (played["a a"] + played["a b"]) / played.total() > 0.7


def play(scorer, prompts, rollouts):
    """Returns how often each prompt was dealt, to groups of two that write different tokens."""
    played = tiny.envs(20, prompts=prompts, scorer=scorer, max_new_tokens=1, prompt_sampling="learnable")
    options = {"lockstep": True, "group_size": 2}
    dealt = Counter()
    for rollout in range(rollouts):
        dealt.update(played.reset(seed=None if rollout else 0, options=options)[1]["prompt"][::2])
        played.step([2, 3] * 10)
    return dealt


def test_a_prompt_that_teaches_comes_back_before_all_others_are_tried():
    prompts = [" ".join(words) for words in itertools.product("abcd", repeat=4)]
    dealt = play(only_a_differs, prompts, rollouts=25)
    assert sum(count for prompt, count in dealt.items() if prompt[0] == "a") > 0.4 * dealt.total()


def test_one_prompt_with_huge_scores_does_not_take_over():
    def scorer(prompts, completion_ids):
        pairs = zip(prompts, completion_ids, strict=True)
        return [ids[0] * (1e6 if prompt == "a a" else 1.0) for prompt, ids in pairs]

    dealt = play(scorer, [" ".join(words) for words in itertools.product("abcd", repeat=2)], rollouts=40)
    assert len(dealt) == 16
    assert 0.4 < dealt["a a"] / dealt.total() < 0.9


def test_prompts_are_played_alike_while_no_scores_differ():
    dealt = play(lambda prompts: [0.1 * ord(prompt[0]) for prompt in prompts], PROMPTS, rollouts=8)
    assert dealt == dict.fromkeys(PROMPTS, 10)


def test_checkpoints_keep_what_is_known_of_the_prompts(tmp_path):
    unbroken = tiny.agent(envs()).learn(total_rollouts=12)
    tiny.agent(envs()).learn(total_rollouts=6).save(tmp_path / "half")
    resumed = PPO.load(tmp_path / "half", envs()).learn(total_rollouts=6, reset_num_timesteps=False)
    assert torch.equal(tiny.weights(resumed), tiny.weights(unbroken))
    assert not torch.equal(
        tiny.weights(tiny.agent(envs("shuffled")).learn(total_rollouts=12)), tiny.weights(unbroken)
    )


def test_prompts_that_are_given_to_reset_teach_it_nothing():
    played = envs()
    played.reset(seed=0, options={"prompt": PROMPTS})
    before = played.state_dict()["statistics"]
    played.step(list(range(8)))
    assert (played.state_dict()["statistics"] == before).all()


def test_it_needs_prompts_and_a_score():
    for make in (games.env, lambda **options: tiny.env(scorer=None, **options)):
        with pytest.raises(InputError, match="learnable"):
            make(prompt_sampling="learnable")
