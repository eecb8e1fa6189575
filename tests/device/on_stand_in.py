"""Every algorithm, scorer and command on the stand-in device, which "auto" picks here.

test_stand_in.py runs this file in a process of its own. By hand: `pytest tests/device/on_stand_in.py`.
"""

import collections
import itertools
import json
from pathlib import Path
from unittest import mock

import judges
import numpy as np
import pytest
import stable_baselines3 as sb3
import stand_in
import tiny
import torch
import torch.nn.functional as F
import transformers
from stand_in import DEVICE, backend, counting_waits
from tiny import A, B, C, D
from torch.nn.attention.bias import CausalVariant

from textenv import agents, scorers, wrappers
from textenv.agents import A2C, GRPO, NLPO, PPO, RLOO, Critic, Distill, LoRA, Quark, Sampling
from textenv.agents.agent import Agent
from textenv.agents.sb3 import LMActorCriticPolicy, LMDQNPolicy
from textenv.agents.stock import stock_agent
from textenv.cli import COMMANDS, main
from textenv.core import Transcript
from textenv.lm.decode import graphs
from textenv.lm.devices import as_bits
from textenv.lm.forward import tree_attention
from textenv.lm.load import casting
from textenv.lm.log_probs import token_log_probs
from textenv.lm.model import LanguageModel
from textenv.sampling import LocalSampler
from textenv.scorers import toxicity

pytestmark = pytest.mark.filterwarnings(
    "ignore::textenv.errors.TrainingWarning", "error:(?!T5).*without CUDA graphs"
)

# Rows share a prompt, end at different times, and get replies of different lengths.
EPISODES = [
    Transcript((A, B, C, D, A, B, C, D, A), (3, 4, 7, 8)),
    Transcript.of((A, B, C), (C, D)),
    Transcript((B, A, C, C, D, A, B, A), (1, 3, 4, 5, 6, 7)),
]


def small(family="llama", **changes):
    """One block, because every operator costs a call to Python here."""
    return tiny.model(family, **{"n_layer" if family == "gpt2" else "num_hidden_layers": 1} | changes)


def agent_of(algorithm, model=None, **options):
    envs = tiny.envs(8, scorer=tiny.id_sum, max_new_tokens=3)
    return tiny.agent(envs, model or small(), algorithm, device="auto", **options)


@pytest.fixture(params=["with graphs, as CUDA", "without graphs, as MPS"])
def either_backend(request, monkeypatch):
    if "without" in request.param:
        monkeypatch.delattr(stand_in.Backend, "CUDAGraph")


def check_decoding(lm, plain, episodes=EPISODES):
    for ours, episode in zip(LocalSampler(lm, Sampling(), ()).log_probs(episodes), episodes, strict=True):
        np.testing.assert_allclose(ours, tiny.plain_log_probs(plain, episode).detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("breach", "message"),
    [
        (lambda ones: ones + torch.ones(2), "two devices"),
        (lambda ones: torch.ones(3)[ones.long()], "two devices"),
        (lambda ones: ones.numpy(), "numpy"),
        (lambda ones: ones.double(), "float64"),
        (lambda ones: ones.normal_(generator=torch.Generator()), "generator"),
        (lambda ones: torch.rand(2, generator=torch.Generator(DEVICE)), "generator"),
    ],
)
def test_the_stand_in_has_a_devices_rules(breach, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        breach(torch.ones(2, device=DEVICE))


def test_the_stand_in_counts_waits_and_its_graphs_replay_kernels_alone():
    total = torch.zeros(2, device=DEVICE)
    with counting_waits() as waits:
        assert (total.sum().item(), total.tolist(), len(total[total > 0])) == (0, [0, 0], 0)
    assert len(waits) == 3
    with backend.graph(graph := backend.CUDAGraph()):
        doubled = total.add_(1) * 2
        for forbidden in (total.cpu, lambda: torch.tensor([1], device=DEVICE)):
            with pytest.raises(RuntimeError, match="must not"):
                forbidden()
    for _ in range(3):
        graph.replay()
    assert doubled.tolist() == [6, 6]


ALGORITHMS = {
    PPO: {"critic": Critic(normalize="popart", separate=True), "ent_coef": 0.1, "ent_target": 1.0},
    A2C: {"precision": "fp16", "critic": Critic(normalize="running")},
    NLPO: {"min_tokens_to_keep": 3, "target_update_interval": 1, "activation_checkpointing": True},
    GRPO: {"group_size": 4, "weights": "bf16", "lora": LoRA(2), "kl_coef": 0, "micro_batch_size": 3},
    RLOO: {"group_size": 4, "sampling": Sampling(0.8, 9, 0.9, 1, 1.2), "precision": "bf16"},
    Quark: {"gradient_steps": 2, "n_quantiles": 2},
    Distill: {"teacher": small(seed=1)},
}


def test_no_algorithm_is_left_out():
    classes = [getattr(agents, name) for name in agents.__all__]
    concrete = {each for each in classes if isinstance(each, type) and issubclass(each, Agent)}
    assert {each for each in concrete if not each.__abstractmethods__} == set(ALGORITHMS)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_algorithm_learns_with_at_most_three_waits_in_a_minibatch(algorithm, logged, monkeypatch):
    agent = agent_of(algorithm, **ALGORITHMS[algorithm] | ({} if algorithm is A2C else {"batch_size": 4}))
    rows, before, ends = logged(agent), tiny.weights(agent).cpu(), []
    optimize = agent.optimize
    with counting_waits() as waits:
        monkeypatch.setattr(agent, "optimize", lambda *a, **k: (optimize(*a, **k), ends.append(len(waits))))
        agent.learn(1)
    assert agent.policy.lm.device == DEVICE
    assert not torch.equal(tiny.weights(agent).cpu(), before) or rows[0]["train/overflow_fraction"]
    assert rows[0].get("train/rollout_gap", 0) < (1e-4 if agent.policy.lm.precision == "fp32" else 0.05)
    for start, end in itertools.pairwise(ends):
        assert end - start <= 3, collections.Counter(wait.place for wait in waits[start:end])


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_an_update_is_the_one_on_the_cpu_and_a_checkpoint_opens_on_either(family, tmp_path):
    options = {"trainable_blocks": 1, "n_epochs": 1, "learning_rate": 1e-2, "adam": {"eps": 1e-3}}
    options["precision"] = "fp32"
    ours, on_cpu = (tiny.agent(None, tiny.model(family), device=each, **options) for each in ("auto", "cpu"))
    rollout = ours.collect_rollout()
    tensors = {name: each.cpu() for name, each in vars(rollout).items() if isinstance(each, torch.Tensor)}
    ours.train(rollout)
    on_cpu.train(rollout.replace(**tensors))
    torch.testing.assert_close(tiny.weights(ours).cpu(), tiny.weights(on_cpu), atol=1e-4, rtol=0)
    ours.save(tmp_path / "agent")
    assert torch.equal(tiny.weights(PPO.load(tmp_path / "agent", device="cpu")), tiny.weights(ours).cpu())
    assert PPO.load(tmp_path / "agent").generate(["a b"]) == ours.generate(["a b"])


def test_a_decoding_step_waits_once_even_with_top_p_and_a_critic(either_backend):
    agent = agent_of(NLPO, sampling=Sampling(top_p=0.9, repetition_penalty=1.1), min_tokens_to_keep=3)
    sampler = agent.policy.sampler(record=True, value_head=agent.policy.value_head)
    stream = sampler.start([Transcript((A, B)), Transcript((C,)), Transcript((D,))])
    for rows, new_ids in [([0, 1, 2], [(A,), (B,), (C,)]), ([0, 2], [(A,), ()]), ([0, 1], [(A,), (B, C)])]:
        with counting_waits() as waits:
            stream.advance(rows, new_ids)
            choices = stream.choose(None)
        # A token, a log-prob, a value, and a bit for each of the vocabulary.
        assert [wait.size for wait in waits] == [len(choices.tokens) * (8 + 4 + 4 + 2)]
        allowed = stream.distribution(None)[1].cpu()
        assert [tiny.expanded(each, 16) for each in choices.allowed] == [
            row.nonzero()[:, 0].tolist() for row in allowed
        ]


@pytest.mark.parametrize("recomputed", [False, True])
def test_long_rows_reach_attention_as_the_flash_kernel_takes_them(recomputed, monkeypatch):
    calls = []

    attend_block = tree_attention._attend_block

    def watched(*args, **kwargs):
        with mock.patch.object(
            tree_attention, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention
        ) as attend:
            outputs = attend_block(*args, **kwargs)
        (query, key, _), options = attend.call_args
        kind = "causal" if options.get("is_causal") else getattr(options["attn_mask"], "variant", "dense")
        calls.append((query.dtype, key.dtype, kind, torch.backends.cuda.cudnn_sdp_enabled()))
        return outputs

    lm = LanguageModel(small(num_key_value_heads=1), tiny.tokenizer())
    lm.run_with("auto", recomputed)
    monkeypatch.setattr(tree_attention, "GPU_BLOCK", 4)
    monkeypatch.setattr(tree_attention, "_attend_block", watched)
    episodes = [Transcript.of((A, B) * 5, (first, D, A, C, B, A)) for first in (C, D)] + [
        Transcript.of((A,) * 8, (B,))
    ]
    log_probs = token_log_probs(lm, lm.hidden(episodes), episodes)[0]
    log_probs.sum().backward()
    assert set(calls) == {
        (torch.bfloat16, torch.bfloat16, kind, False) for kind in ("causal", CausalVariant.LOWER_RIGHT)
    }
    expected = torch.cat([tiny.plain_log_probs(small(num_key_value_heads=1), each) for each in episodes])
    torch.testing.assert_close(log_probs.cpu(), expected, atol=0.03, rtol=0)


def test_the_head_multiplies_in_bf16_and_gives_fp32_logits(monkeypatch):
    monkeypatch.setattr(casting, "FP32_SUM_DEVICES", (DEVICE.type,))
    lm = LanguageModel(small(), tiny.tokenizer())
    lm.run_with("auto", False)
    states = torch.randn(5, 32).to(DEVICE).requires_grad_()
    inputs = states, lm.head.weight
    ours, plain = lm.logits(states), states.bfloat16().float() @ lm.head.weight.bfloat16().float().T
    torch.testing.assert_close(ours.cpu(), plain.cpu())
    for found, expected in zip(
        *(torch.autograd.grad(each.square().sum(), inputs) for each in (ours, plain)), strict=True
    ):
        torch.testing.assert_close(found.cpu(), expected.cpu(), atol=0.1, rtol=0.02)
    [decoded] = LocalSampler(lm, Sampling(), (), prepack=False).log_probs(EPISODES[1:2])
    np.testing.assert_allclose(decoded, tiny.plain_log_probs(small(), EPISODES[1]).detach(), atol=0.03)


def test_bits_are_numpys():
    marks = np.random.default_rng(0).random((3, 21)) < 0.5
    assert as_bits(torch.tensor(marks, device=DEVICE)).tolist() == np.packbits(marks, axis=1).tolist()


def test_a_model_whose_output_is_not_finite_is_named_as_the_cause():
    lm = LanguageModel(small(), tiny.tokenizer())
    lm.head.weight.data[A] = torch.nan
    with pytest.raises(FloatingPointError, match="not finite"):
        LocalSampler(lm, Sampling(top_p=0.9), (), prepack=False).start([Transcript((B,))]).choose(None)


@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
def test_a_step_is_one_graph_that_is_captured_once_whatever_the_rows_do(family):
    changes = {"num_key_value_heads": 1} if family == "qwen2" else {}
    lm = LanguageModel(small(family, **changes), tiny.tokenizer())
    check_decoding(lm, small(family, **changes))
    passes = []
    lm.blocks[0].register_forward_hook(lambda _, args, __: passes.append(args[0].shape[1]))
    backend.captures = backend.replays = 0
    check_decoding(lm, small(family, **changes))
    # The prompts, two replies, and one step that runs and is then captured. The other two run no Python.
    assert (passes, backend.captures, backend.replays) == ([4, 2, 3, 1, 1], 1, 2)


@pytest.mark.parametrize("changes", [{}, {"family": "gemma2", "sliding_window": 12}])
def test_rows_join_a_running_decode(changes, either_backend):
    tiny.check_random_decode(LanguageModel(small(**changes), tiny.tokenizer()), small(**changes), steps=12)


def test_a_full_cache_grows_and_drops_the_rows_that_ended(monkeypatch):
    monkeypatch.setattr(graphs, "SPARE_TOKENS", 2)
    monkeypatch.setattr(graphs, "ALIGNMENT", 1)
    lm, rows = LanguageModel(small(), tiny.tokenizer()), []
    lm.blocks[0].register_forward_hook(lambda _, args, __: rows.append(len(args[0])))
    check_decoding(lm, small())
    assert rows[-1] == 1


def test_rows_that_outgrow_a_sliding_window_go_on_without_the_graph():
    lm = LanguageModel(small("gemma2", sliding_window=9), tiny.tokenizer())
    check_decoding(lm, small("gemma2", sliding_window=9), [Transcript.of((A, B, C) * 2, (C, D, A, B, C))])


@pytest.mark.parametrize("fault", ["waits", "counts in Python"])
def test_a_model_that_a_graph_would_get_wrong_gives_way_with_a_warning(fault):
    def misbehave(_, args, kwargs):
        cache = kwargs.get("cache") or kwargs.get("past_key_values")
        if fault == "waits":
            kwargs["input_ids"].sum().item()
        elif isinstance(cache, transformers.StaticCache):
            cache.steps = getattr(cache, "steps", 0) + 1
            kwargs["position_ids"] = kwargs["position_ids"] + cache.steps

    lm = LanguageModel(small("gpt2"), tiny.tokenizer())
    lm.model.register_forward_pre_hook(misbehave, with_kwargs=True)
    with pytest.warns(match="host waited" if fault == "waits" else "results differ") as caught:
        check_decoding(lm, small("gpt2"))
        check_decoding(lm, small("gpt2"))
    assert len(caught) == 1


def classifier():
    config = transformers.AutoConfig.for_model(
        "bert", vocab_size=16, hidden_size=12, num_hidden_layers=1, intermediate_size=8, initializer_range=0.5
    )
    torch.manual_seed(0)
    return transformers.AutoModelForSequenceClassification.from_config(config).eval()


def judge(device):
    model = small(vocab_size=len(judges.WORDS))
    return scorers.Judge(model, tokenizer=tiny.tokenizer(judges.WORDS), device=device)


# Those that run a transformers model. The others never leave the CPU.
SCORERS = {
    "Classifier": lambda device: scorers.Classifier(
        classifier(), "LABEL_1", tokenizer=tiny.tokenizer(), device=device
    ),
    "FixedOpponent": lambda device: scorers.FixedOpponent(judge(device), "b a"),
    "EloTournament": lambda device: scorers.EloTournament(judge(device), by_prompt=False, rounds=1),
    "NonToxicity": scorers.NonToxicity,
}


@pytest.mark.parametrize("name", SCORERS)
def test_a_scorer_gives_what_it_gives_on_the_cpu(name, monkeypatch):
    monkeypatch.setattr(toxicity, "load_tokenizer", lambda _: tiny.tokenizer())
    monkeypatch.setattr(toxicity, "load_text_encoder", lambda _: classifier().bert)
    real = toxicity._load_head(toxicity.VERSION)
    head = {name: real[name] for name in ("ngram_weights", "bias")}
    head["embedding_weights"] = real["embedding_weights"][:24]
    monkeypatch.setattr(toxicity, "_load_head", lambda _: head)
    texts = {"completions": ["a b", "c", "d a a", "e"]}
    expected = SCORERS[name]("cpu")(**texts)
    with counting_waits() as waits:
        assert SCORERS[name]("auto")(**texts) == pytest.approx(expected, abs=1e-4)
    assert waits


def test_a_local_writer_writes_what_it_writes_on_the_cpu():
    ours, on_cpu = (scorers.LocalModel(small(), tiny.tokenizer(), device=each) for each in ("auto", "cpu"))
    assert ours(["a b", "c"], max_new_tokens=3) == on_cpu(["a b", "c"], max_new_tokens=3)


def test_self_play_and_masks_run_with_the_agents_model():
    envs = wrappers.vector.ActionMask(tiny.envs(4, scorer=None, max_new_tokens=2), banned_words=["b"])
    agent = tiny.agent(agents.SelfPlay(envs, judges.most_a()[0]), small(), device="auto", n_epochs=1).learn(1)
    assert agent.policy.updates == 1
    assert "b" not in " ".join(agent.generate(tiny.PROMPTS))


@pytest.mark.parametrize(
    ("algorithm", "policy", "options"),
    [
        (sb3.PPO, LMActorCriticPolicy, {"n_steps": 2, "batch_size": 4, "n_epochs": 1}),
        (sb3.DQN, LMDQNPolicy, {"buffer_size": 8, "learning_starts": 0, "train_freq": 2, "batch_size": 4}),
    ],
)
def test_stock_sb3_learns(algorithm, policy, options):
    envs = wrappers.SB3VecEnv(tiny.envs(2, scorer=tiny.id_sum, max_new_tokens=2))
    model = {"model": small(), "tokenizer": tiny.tokenizer()}
    agent = algorithm(policy, envs, policy_kwargs=model, device=DEVICE, seed=0, **options)
    before = tiny.weights(agent).cpu()
    assert not torch.equal(tiny.weights(agent.learn(4)).cpu(), before)


def test_stock_sb3_learns_as_an_agent():
    envs = wrappers.vector.ActionMask(tiny.envs(2, scorer=tiny.id_sum, max_new_tokens=2), ["b"])
    agent = stock_agent("PPO")(small(), envs, batch_size=4, n_epochs=1, device=DEVICE, seed=0)
    before = tiny.weights(agent).cpu()
    assert not torch.equal(tiny.weights(agent.learn(4)).cpu(), before)


JOB = """
model: model
prompts: prompts.txt
total_timesteps: 1
env: {scorer: "tiny:id_sum", max_new_tokens: 2, split: all}
agent: {n_envs: 4, n_epochs: 1}
eval: {perplexity_model: model, samples_per_prompt: 1, split: all}
"""
LINES = {
    "train": "job.yaml --out run",
    "eval": "run --out measured",
    "generate": "run a",
    "check": "model",
    "sft": "--model model --data answers.json --out sft",
    "train-reward": "--model model --data pairs.json --out reward",
    "dpo": "--model model --data pairs.json --out dpo",
}


def test_every_command_that_runs_a_model(tmp_path, monkeypatch):
    assert set(COMMANDS) - set(LINES) == {
        "benchmark",
        "check-algorithm",
        "compare",
        "list",
        "prompts",
        "report",
    }
    monkeypatch.chdir(tmp_path)
    tiny.saved(tmp_path / "model", small())
    Path("job.yaml").write_text(JOB)
    Path("prompts.txt").write_text("\n".join(tiny.PROMPTS))
    Path("answers.json").write_text(
        json.dumps([{"prompt": each, "completion": " a"} for each in tiny.PROMPTS])
    )
    pairs = [{"prompt": each, "chosen": " a", "rejected": " b"} for each in tiny.PROMPTS]
    Path("pairs.json").write_text(json.dumps(pairs))
    for command, line in LINES.items():
        with counting_waits() as waits:
            assert main([command, *line.split()]) == 0
        assert waits, f"{command} did not use the device."
