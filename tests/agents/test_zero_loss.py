"""Episodes whose loss is zero are not read, and the update is the same as if they were."""

import pytest
import tiny
import torch

from textenv.agents import GRPO, RLOO


def first_group_varies(completion_ids):
    return [float(row < 2) for row in range(len(completion_ids))]


def trained(algorithm, scorer=first_group_varies, **options):
    options = {"group_size": 4, "kl_coef": 0, "learning_rate": 1e-2, "adam": {"eps": 1e-3}} | options
    agent = tiny.agent(tiny.envs(12, scorer=scorer), None, algorithm, **options)
    read = []
    evaluate = agent.evaluate
    agent.evaluate = lambda batch: read.append(len(batch)) or evaluate(batch)
    return agent, read


def reading_all(algorithm):
    class Plain(algorithm):
        def loss(self, batch, now):
            return super().loss(batch, now)

    return Plain


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [(GRPO, {"micro_batch_size": 3}), (GRPO, {"loss_type": "cispo", "ratio": "sequence"}), (RLOO, {})],
)
def test_flat_groups_are_not_read_and_the_update_is_the_same(algorithm, options, logged):
    (fast, few), (plain, many) = (trained(each, **options) for each in (algorithm, reading_all(algorithm)))
    ours, theirs = logged(fast), logged(plain)
    torch.testing.assert_close(tiny.weights(fast.learn(1)), tiny.weights(plain.learn(1)), atol=1e-5, rtol=0)
    assert (sum(few), sum(many)) == (4, 12)
    for name in ("loss", "grad_norm", "entropy_loss", "policy_gradient_loss"):
        assert ours[0][f"train/{name}"] == pytest.approx(theirs[0][f"train/{name}"], abs=1e-5)


def test_a_minibatch_of_flat_groups_still_takes_adams_step():
    (fast, few), (plain, _) = (trained(each, batch_size=4, n_epochs=2) for each in (GRPO, reading_all(GRPO)))
    torch.testing.assert_close(tiny.weights(fast.learn(1)), tiny.weights(plain.learn(1)), atol=1e-5, rtol=0)
    assert sorted(few) == [1, 1, 1, 1, 4, 4]


@pytest.mark.parametrize("options", [{"ent_coef": 0.1}, {"kl_coef": 0.1}])
def test_an_entropy_or_kl_term_gives_flat_groups_a_loss(options):
    agent, read = trained(GRPO, **options)
    agent.learn(1).learn(1)
    assert read[-1] == 12
