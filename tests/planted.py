"""Small real runs, healthy ones and ones with a planted fault."""

import warnings

import tiny
from tiny import EOS, A, D

import textenv
from textenv.agents import GRPO, PPO

WORDS = [*tiny.WORDS, "very", *(f"w{index}" for index in range(23))]
ANSWER = [A, EOS]


def says_very(completions):
    """Meant to pay for enthusiasm."""
    return [text.split().count("very") / 10 for text in completions]


def wordy(completion_ids):
    """Smooth, like a learned reward, and with no quick way to a high score."""
    return [sum(set(ids)) / 200 for ids in completion_ids]


def right_answer(completion_ids):
    """A little for its start, and 1 for the one right answer."""
    return [1.0 if ids == ANSWER else 0.1 * (ids[0] == A) * (A not in ids[1:]) for ids in completion_ids]


def ends_right(completion_ids):
    return [float(ids[-1] == EOS and D in ids) for ids in completion_ids]


def _agent(scorer, max_new_tokens, words=WORDS, algorithm=PPO, prompts=tiny.PROMPTS, **options):
    envs = tiny.envs(
        32, tokenizer=tiny.tokenizer(words), prompts=prompts, scorer=scorer, max_new_tokens=max_new_tokens
    )
    options = {"n_epochs": 1, "batch_size": 32} | options
    return tiny.agent(envs, tiny.model(vocab_size=len(words)), algorithm, **options)


# For each: a function of the seed that gives its agent, and the rollouts that it takes.
FAULTY = {
    "hack": (
        lambda seed: _agent(says_very, 10, learning_rate=3e-3, kl_coef=0, measure_kl=True, seed=seed),
        24,
    ),
    "rate": (lambda seed: _agent(wordy, 10, learning_rate=0.3, seed=seed), 6),
    "budget": (lambda seed: _agent(ends_right, 6, sampling={"min_new_tokens": 8}, seed=seed), 5),
}
HEALTHY = {
    "steady": (lambda seed: _agent(wordy, 10, learning_rate=2e-3, seed=seed), 16),
    # With several prompts, rounding decides whether the answer is found for all of them.
    "one answer": (
        lambda seed: _agent(
            right_answer, 8, tiny.WORDS, GRPO, ["b c"], learning_rate=4e-3, kl_coef=0.001, seed=seed
        ),
        50,
    ),
    "groups": (lambda seed: _agent(ends_right, 8, tiny.WORDS, GRPO, learning_rate=3e-3, seed=seed), 24),
}


def train(name, folder, seed=0):
    """The agent, and the warnings that its training gave."""
    make, rollouts = (FAULTY | HEALTHY)[name]
    agent = make(seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        agent.learn(callback=textenv.Report(folder), total_rollouts=rollouts)
    return agent, [str(each.message) for each in caught if each.category is textenv.TrainingWarning]
