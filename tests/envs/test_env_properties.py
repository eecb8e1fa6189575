"""The envs on random prompts, limits and actions, against the rules written out plainly."""

import numpy as np
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import EOS, WORDS, A, B, C

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=25)
prompts = st.lists(st.sampled_from("abcdefghi"), min_size=1, max_size=6).map(" ".join)
scripts = st.lists(st.sampled_from([A, B, C, EOS, len(WORDS) - 1]), min_size=5, max_size=5)
limits = st.fixed_dictionaries(
    {"max_new_tokens": st.integers(1, 5), "stop_tokens": st.sampled_from([(), (C,)])}
)


def attended(observation):
    return observation["input_ids"][observation["attention_mask"] == 1].tolist()


@seeded
@given(prompts, scripts, limits)
def test_an_episode_is_its_prompt_and_actions_and_is_paid_once(prompt, script, options):
    env = tiny.env(prompts=[prompt], **options)
    stops = {EOS, *options["stop_tokens"]}
    start = [WORDS.index(word) for word in prompt.split()]
    observations = [env.reset(seed=0)[0]]
    for count, token in enumerate(script, 1):
        observation, reward, terminated, truncated, info = env.step(token)
        observations.append(observation)
        assert terminated == (token in stops or count == options["max_new_tokens"]) and not truncated
        assert reward == (script[:count].count(A) / 4 if terminated else 0)
        if terminated:
            break
    assert info["finish_reason"] == ("stop_token" if token in stops else "length")
    assert info["completion"] == " ".join(WORDS[token] for token in script[:count] if token not in stops)
    # Checked only now, so that an observation which a later step changed is caught.
    assert [attended(seen) for seen in observations] == [start + script[:n] for n in range(count + 1)]
    assert all(seen in env.observation_space for seen in observations)


@seeded
@given(st.lists(st.tuples(prompts, scripts), min_size=1, max_size=4), limits, st.booleans())
def test_a_row_of_the_vector_env_does_not_depend_on_its_neighbours(rows, options, lockstep):
    envs, env = tiny.envs(len(rows), **options), tiny.env(**options)
    envs.reset(seed=0, options={"prompt": [prompt for prompt, _ in rows], "lockstep": lockstep})
    lasts = {}
    for actions in zip(*(script for _, script in rows), strict=True):
        observations, rewards, terminated, _, info = envs.step(np.array(actions))
        assert observations in envs.observation_space
        for row in np.flatnonzero(terminated):
            observation = {name: array[row] for name, array in observations.items()}
            lasts.setdefault(row, (observation, rewards[row], info["completion"][row]))
    for row, (prompt, script) in enumerate(rows):
        env.reset(options={"prompt": prompt})
        observation, reward, _, _, info = next(step for step in map(env.step, script) if step[2])
        np.testing.assert_equal(lasts[row], (observation, reward, info["completion"]))
