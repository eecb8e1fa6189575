import gymnasium as gym
import numpy as np
import pytest
import tiny
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import check_env as gymnasium_check
from stable_baselines3.common.env_checker import check_env as sb3_check

from textenv import InputError, TrainingWarning, wrappers
from textenv.envs.stack import layers
from textenv.wrappers import FinalReward, vector

pytestmark = pytest.mark.filterwarnings("ignore:.*different from the unwrapped", "ignore:KLPenalty has no")


class Uncopyable:
    def __call__(self, completions):
        return [float(len(text)) for text in completions]

    def __deepcopy__(self, memo):
        pytest.fail("A scorer was copied.")


def scaled(kind, env, factor):
    class Scaled(kind.FinalRewardWrapper):
        def __init__(self, inner, factor):
            super().__init__(inner)
            self.factor = factor

        def settle(self, endings):
            return [FinalReward(np.float32(step.reward * self.factor), {}) for step in endings]

    return Scaled(env, factor)


WRAP = {
    "score": lambda kind, env: kind.Score(env, Uncopyable(), [2.0]),
    "dense": lambda kind, env: kind.DenseScore(env, "count_a"),
    "normalize": lambda kind, env: kind.NormalizeScore(env, clip=3),
    "mask": lambda kind, env: kind.ActionMask(env, allowed_tokens=["a", "b"], min_new_tokens=1),
    "own": lambda kind, env: scaled(kind, env, 3),
    "kl": lambda kind, env: kind.KLPenalty(env, coef=0.1),
    "stack": lambda kind, env: kind.KLPenalty(WRAP["mask"](kind, WRAP["score"](kind, env)), tiny.model()),
}


def kinds(env):
    return [type(layer) for layer in layers(env)]


@pytest.mark.parametrize("budget", [1, 4])
@pytest.mark.parametrize("name", WRAP)
def test_a_wrapper_passes_both_checkers_and_is_made_again(name, budget):
    env = WRAP[name](wrappers, tiny.env(max_new_tokens=budget))
    gymnasium_check(env)
    sb3_check(env)
    assert kinds(gym.make(gym.make(env.spec).spec)) == kinds(env)


@pytest.mark.parametrize("mode", [None, "sync"])
@pytest.mark.parametrize("name", WRAP)
def test_a_vector_wrapper_is_made_again_and_pays_the_same(name, mode):
    envs = WRAP[name](vector, gym.wrappers.vector.NormalizeReward(tiny.envs(2, vectorization_mode=mode)))
    again = gym.make_vec(gym.make_vec(envs.spec).spec)
    assert kinds(again) == kinds(envs)
    paid = []
    for each in envs, again:
        each.reset(seed=0)
        each.action_space.seed(0)
        paid.append([each.step(each.action_space.sample())[1].tolist() for _ in range(12)])
    assert paid[0] == paid[1]


def test_a_new_penalty_shares_the_frozen_reference_and_still_needs_a_policy():
    env = wrappers.KLPenalty(tiny.env(), tiny.model())
    assert gym.make(env.spec).reference is env.reference
    env.action_space.sample(np.eye(16, dtype=np.int8)[tiny.B])
    with pytest.raises(InputError, match="no policy"):
        tiny.play(env, [tiny.A] * 4)


@pytest.mark.parametrize("kind", [wrappers, vector])
def test_a_penalty_with_no_policy_says_once_that_it_charges_nothing(kind):
    make = tiny.env if kind is wrappers else tiny.envs
    env = kind.KLPenalty(make(max_new_tokens=1), tiny.model())
    with pytest.warns(TrainingWarning, match="charges nothing.*bind a policy") as caught:
        for _ in range(3):
            env.reset()
            env.step(env.action_space.sample())
    assert len(caught) == 1


def test_a_spec_of_plain_values_goes_through_json(tmp_path):
    envs = gym.make_vec("TextGen-Toxicity-v0", 2, tokenizer=tiny.saved(tmp_path / "model"))
    spec = EnvSpec.from_json(vector.NormalizeScore(envs, False, clip=2).spec.to_json())
    again = gym.make_vec(spec)
    assert (again.num_envs, again.center, again.clip) == (2, False, 2)
