"""What validation logs besides its score."""

import numpy as np
import pytest
import tiny

from textenv.agents.callbacks import Validation
from textenv.core import Transcript

pytestmark = pytest.mark.filterwarnings("ignore::textenv.TrainingWarning")


@pytest.mark.parametrize(
    "options", [{"deterministic": True, "sampling": {"temperature": 0.5}}, {"sampling": {"top_k": 1}}]
)
def test_it_logs_each_term_the_length_and_the_kl_by_its_own_sampling(options, logged):
    agent = tiny.agent(tiny.envs(scorer=tiny.id_sum), learning_rate=1e-2)
    rows = logged(agent)
    envs = tiny.envs(4, scorer=[tiny.id_sum, tiny.one], scorer_weights=[1, 2])
    agent.learn(1, Validation(envs, every=1, **options))

    model, episodes = agent.policy.lm.model, []
    for prompt in tiny.PROMPTS:
        inputs = tiny.tokenizer()(prompt, return_tensors="pt")
        [ids] = model.generate(**inputs, max_new_tokens=4, do_sample=False).tolist()
        episodes.append(Transcript.of(tuple(ids[: len(prompt.split())]), tuple(ids[len(prompt.split()) :])))
    temperature = options["sampling"].get("temperature", 1)

    def log_prob(model):
        return np.mean([tiny.plain_log_probs(model, each, temperature).sum().item() for each in episodes])

    id_sum = np.mean(tiny.id_sum([each.completion for each in episodes]))
    expected = {
        "eval/score": id_sum + 2,
        "eval/scores/id_sum": id_sum,
        "eval/scores/one": 1,
        "eval/ep_len_mean": np.mean([len(each.actions) for each in episodes]),
        # With top_k=1, each token is certain.
        "eval/kl": (log_prob(model) if "deterministic" in options else 0) - log_prob(tiny.model()),
    }
    assert {name: rows[-1][name] for name in expected} == pytest.approx(expected, abs=1e-4)
