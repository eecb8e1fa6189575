import numpy as np
import pytest
import tiny
import torch
from tiny import EOS, A, B, C, D

from textenv import InputError, ScorerError, wrappers
from textenv.agents import PPO, losses
from textenv.agents.policy_gradient import Outputs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {}),
        ("gpt2", {"trainable_blocks": 1}),
        ("llama", {}),
        ("t5", {}),
        ("bart", {"trainable_blocks": 1}),
    ],
)
def test_ppo_learns(family, options, logged):
    agent = tiny.agent(tiny.envs(32), tiny.model(family), learning_rate=5e-3, kl_coef=0.01, **options)
    rows = logged(agent)
    agent.learn(2400)
    assert rows[0]["rollout/score"] < 0.2
    assert rows[-1]["rollout/score"] > rows[0]["rollout/score"] + 0.12


def test_gae_against_a_sum_written_out():
    rewards, values = torch.tensor([[1.0, 2.0, 0.0]]), torch.tensor([[0.5, 0.25, 9.0]])
    found = losses.gae(rewards, values, torch.tensor([[True, True, False]]), torch.tensor([4.0]), 0.9, 0.5)
    first, second = 1 + 0.9 * 0.25 - 0.5, 2 + 0.9 * 4 - 0.25
    assert found[0].tolist() == pytest.approx([first + 0.45 * second, second, 0])


def test_the_loss_against_values_worked_out_by_hand():
    agent = tiny.agent(
        tiny.envs(1, max_new_tokens=4), clip_range=0.1, vf_coef=0.25, sampling={"min_new_tokens": 4}
    )
    batch = agent.collect_rollout().replace(
        advantages=torch.tensor([[2.0, 2.0, -2.0, -2.0]]), returns=torch.tensor([[0.0, 0.0, 0.0, 3.0]])
    )
    ratio, values = torch.tensor([[1.5, 0.5, 1.5, 0.5]]), torch.tensor([[0.0, 0.0, 0.0, 1.0]])
    assert agent.loss(batch, Outputs(None, ratio, None, values))[0].tolist() == pytest.approx(
        [-2.2, -1, 3, 1.8 + 1]
    )


def trained_with(**options):
    return tiny.weights(tiny.agent(**{"learning_rate": 1e-3} | options).learn(80))


@pytest.fixture(scope="module")
def trained_by_default():
    weights = trained_with()
    assert torch.equal(weights, trained_with())
    return weights


@pytest.mark.slow
@pytest.mark.parametrize(
    "option",
    [
        {"learning_rate": 2e-3},
        pytest.param({"learning_rate": lambda remaining: 1e-3 * remaining}, id="a falling rate"),
        {"n_epochs": 3},
        {"n_episodes": 16},
        {"batch_size": 4},
        {"clip_range": 0.001},
        {"gamma": 0.5},
        {"gae_lambda": 0.5},
        {"ent_coef": 0.5},
        {"vf_coef": 50},
        {"normalize_advantage": False},
        {"max_grad_norm": 1e-7},
        {"kl_coef": 5},
        {"kl_target": 1e-6},
        {"critic": {"head_learning_rate": 0.5}},
        {"sampling": {"top_p": 0.5}},
        {"seed": 1},
    ],
    ids=str,
)
def test_every_option_changes_the_result(option, trained_by_default):
    assert not torch.equal(trained_by_default, trained_with(**option))


def test_the_schedule_warms_up_by_step_and_decays_by_token(logged):
    schedule = {"warmup_steps": 2, "decay": "linear"}
    agent = tiny.agent(learning_rate=1e-3, schedule=schedule, n_epochs=1, sampling={"min_new_tokens": 4})
    rows = logged(agent)
    agent.learn(128)
    assert [row["train/learning_rate"] for row in rows] == pytest.approx([5e-4, 7.5e-4, 5e-4, 2.5e-4])


def test_a_subclass_that_reshapes_advantages_leaves_the_critics_target_alone():
    seen = []

    class Signs(PPO):
        def advantages(self, rollout):
            return super().advantages(rollout).sign()

        def loss(self, batch, now):
            seen.append(batch)
            return super().loss(batch, now)

    tiny.agent(tiny.envs(scorer=tiny.id_sum), algorithm=Signs, kl_coef=0, gae_lambda=1.0).learn(1)
    torch.testing.assert_close(seen[0].returns[:, 0], seen[0].task_returns)


def test_only_the_top_blocks_are_trained_if_asked():
    agent = tiny.agent(trainable_blocks=1).learn(60)
    start = tiny.model().state_dict()
    moved = {
        name
        for name, weight in agent.policy.lm.model.state_dict().items()
        if not torch.equal(weight, start[name])
    }
    assert moved and all(name.startswith("transformer.h.1.") for name in moved)


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_micro_batches_do_not_change_the_gradient(family):
    # https://github.com/verl-project/verl/issues/3741
    scripts = {(A,): [EOS], (B,): [A, EOS], (C,): [B, A] * 3 + [EOS], (D,): [A, C, D] * 10}

    def by(size):
        envs = tiny.envs(4, prompts=list("abcd"), max_new_tokens=30)
        agent = tiny.agent(envs, tiny.model(family), micro_batch_size=size, ent_coef=0.1, max_grad_norm=1e9)
        return tiny.gradient(agent, tiny.scripted(agent, scripts).collect_rollout())

    whole = by(4)
    for size in (1, 3):
        assert (by(size) - whole).norm() < 1e-5 * whole.norm()


@pytest.mark.parametrize("case", ["only stop tokens", "only masked rows", "one token"])
def test_empty_responses_leave_everything_finite(case, logged):
    # A mean over no tokens is 0 / 0: https://github.com/huggingface/trl/pull/3248
    agent = tiny.agent(tiny.envs(1 if case == "one token" else 4, prompts=["b"], scorer=tiny.one))
    rows = logged(tiny.scripted(agent, {(B,): [EOS]}))
    rollout = agent.collect_rollout()
    agent.train(rollout.replace(mask=rollout.mask & (case != "only masked rows")))
    agent.dump_logs()
    assert tiny.weights(agent).isfinite().all()
    assert np.isfinite([value for value in rows[0].values() if not isinstance(value, str)]).all()


def test_masked_rows_do_not_change_the_gradient():
    # Masked tokens must leave the denominator too: https://github.com/huggingface/trl/pull/6439
    rollout = tiny.agent().collect_rollout()
    masked = rollout.replace(mask=rollout.mask & (torch.arange(8) < 5)[:, None])
    torch.testing.assert_close(
        tiny.gradient(tiny.agent(), masked), tiny.gradient(tiny.agent(), rollout[range(5)])
    )


def test_a_huge_log_ratio_leaves_loss_and_weights_finite():
    # The k3 estimator overflows: https://github.com/OpenRLHF/OpenRLHF/pull/1335
    logits = torch.zeros(len(tiny.WORDS))
    logits[A] = -200
    envs = wrappers.vector.KLPenalty(tiny.envs(2, prompts=["b"]), tiny.fixed_model(torch.eye(16)[A] * 2.2))
    agent = tiny.scripted(tiny.agent(envs, tiny.fixed_model(logits)), {(B,): [A, EOS]})
    rollout = agent.collect_rollout()
    assert rollout.infos[0]["kl"] < -190
    for shift in (0, 199, -199):
        agent.train(rollout.replace(log_probs=rollout.log_probs + shift * rollout.mask))
    assert tiny.weights(agent).isfinite().all()


def test_a_rollout_holds_nothing_as_large_as_the_vocabulary():
    # Logits for every position can exhaust memory: https://github.com/OpenRLHF/OpenRLHF/pull/718
    envs = tiny.envs(tokenizer=tiny.tokenizer(tiny.words(5000)))
    rollout = tiny.agent(envs, tiny.model(vocab_size=5000), sampling={"top_k": 5}).collect_rollout()
    assert max(value.numel() for value in vars(rollout).values() if torch.is_tensor(value)) == 8 * 4
    assert {tokens.data.size for episode in rollout.allowed for tokens in episode} == {5}


@pytest.mark.parametrize("failure", [lambda n: [np.nan] * n, lambda n: [1.0], lambda n: 1 / 0])
def test_a_failing_scorer_stops_the_run_before_the_weights_change(failure):
    # A failure counted as 0 would be trained on: https://github.com/huggingface/trl/pull/5902
    before = []

    def flaky(completion_ids):
        before.append(tiny.weights(agent))
        return failure(len(completion_ids)) if len(before) == 2 else tiny.count_a(completion_ids)

    agent = tiny.agent(tiny.envs(scorer=flaky))
    with pytest.raises(ScorerError, match="'flaky'"):
        agent.learn(1000)
    assert not torch.equal(before[0], before[1])
    assert torch.equal(tiny.weights(agent), before[1])
    assert agent.learn(1).num_timesteps > 0


def test_a_loss_that_is_not_finite_never_reaches_the_weights():
    agent = tiny.agent(tiny.envs(scorer=lambda completions: [1e30] * len(completions)))
    before = tiny.weights(agent)
    with pytest.raises(FloatingPointError, match="step was not taken"):
        agent.learn(1)
    assert torch.equal(tiny.weights(agent), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_epoch": 1}, "Did you mean 'n_epochs'"),
        ({"temperature": 0.5}, "Did you mean 'sampling.temperature'"),
        ({"sampling": {"temprature": 0.5}}, "Did you mean 'temperature'"),
        ({"batch_size": 0}, "batch_size"),
        ({"n_episodes": 12}, "multiple of the env's 8 rows"),
        ({"n_envs": 4}, "the env has 8 rows"),
        ({"trainable_blocks": 3}, "has 2 blocks"),
        ({"gamma": 2}, "gamma"),
        ({"kl_coef": 0, "kl_target": 1}, "kl_target"),
        ({"device": "gpu"}, "Unknown device"),
        ({"using": "./missing"}, "no such model folder"),
        ({"on": "TextGen-Toxic-v0", "tokenizer": tiny.tokenizer()}, "Did you mean 'TextGen-Toxicity-v0'"),
        ({"tokenizer": tiny.tokenizer(tiny.WORDS[::-1])}, "another vocabulary"),
        ({"on": wrappers.KLPenalty(tiny.env()), "kl_coef": 0.1}, "applied twice"),
    ],
)
def test_bad_settings_are_refused_by_name(options, message):
    with pytest.raises(InputError, match=message):
        tiny.agent(**options)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_auto_takes_the_gpu_and_its_checkpoint_loads_on_a_cpu(family, tmp_path):
    agent = tiny.agent(using=tiny.model(family), device="auto", trainable_blocks=1, sampling={"top_p": 0.9})
    rollout = agent.collect_rollout()
    assert rollout.log_probs.is_cuda
    assert (agent.evaluate(rollout).ratio - 1).abs().max() < 1e-3
    agent.learn(60).save(tmp_path / "agent")
    assert torch.equal(tiny.weights(PPO.load(tmp_path / "agent", device="cpu")), tiny.weights(agent).cpu())
