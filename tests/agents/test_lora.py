import sys

import numpy as np
import peft
import pytest
import tiny
import torch
import transformers as tf
from tiny import A, B, C

from textenv import InputError
from textenv.agents import NLPO, PPO, Quark
from textenv.core.transcript import Transcript
from textenv.lm.log_probs import episode_log_probs
from textenv.supervised import SFT
from textenv.wrappers.vector import KLPenalty

TEXT = Transcript.of((A, B), (C, A, B))
LORA = {"lora": {"rank": 2}, "learning_rate": 1e-2}


def log_probs(model):
    return tiny.plain_log_probs(model, TEXT).detach().numpy()


def own(lm):
    return episode_log_probs(lm, [TEXT])[0]


def adapted(model, **options):
    """With an adapter that is far from zero, as after supervised training."""
    config = peft.LoraConfig(
        r=3, lora_alpha=6, target_modules=["q_proj", "up_proj"], init_lora_weights=False, **options
    )
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize(("family", "blocks"), [("gpt2", None), ("llama", 1), ("t5", None)])
def test_only_the_adapter_learns_and_the_reference_shares_the_rest(family, blocks):
    agent = tiny.agent(
        tiny.envs(scorer=tiny.id_sum), tiny.model(family), trainable_blocks=blocks, **LORA
    ).learn(60)
    lm, reference = agent.policy.lm, agent.policy.reference()
    shared = {weight.data_ptr() for weight in reference.parameters()}
    apart = [name for name, weight in lm.named_parameters() if weight.data_ptr() not in shared]
    assert apart == [name for name, weight in lm.named_parameters() if weight.requires_grad]
    assert apart and all("lora_" in name and (blocks is None or ".1." in name) for name in apart)
    np.testing.assert_allclose(own(reference), log_probs(tiny.model(family)), atol=1e-5)
    assert not np.allclose(own(lm), own(reference), atol=1e-3)


def test_rank_alpha_and_targets_give_the_update_that_lora_defines(tmp_path):
    agent = tiny.agent(using=tiny.model("llama"), lora={"rank": 2, "alpha": 10, "target_modules": ["v_proj"]})
    layer = agent.policy.lm.blocks[0].self_attn.v_proj
    layer.lora_A.default.weight.data.fill_(0.5)
    layer.lora_B.default.weight.data.fill_(0.25)
    agent.export(tmp_path / "merged")
    start, merged = (
        tiny.model("llama").state_dict(),
        tf.AutoModelForCausalLM.from_pretrained(tmp_path / "merged"),
    )
    changes = {
        name: weight - start[name]
        for name, weight in merged.state_dict().items()
        if not weight.equal(start[name])
    }
    torch.testing.assert_close(
        changes, {"model.layers.0.self_attn.v_proj.weight": torch.full([32, 32], 10 / 2 * 2 * 0.125)}
    )


@pytest.mark.slow
@pytest.mark.parametrize("given_as", ["object", "folder"])
def test_the_reference_is_the_starting_adapter_and_not_the_base(given_as, tmp_path, logged):
    # Dropout makes the update disagree with the rollout: https://github.com/huggingface/trl/issues/3500
    # Turning adapters off would also drop a supervised one from the reference:
    # https://github.com/huggingface/trl/issues/3194
    base = tiny.saved(tmp_path / "base", tiny.model("llama"))
    start = adapted(tf.AutoModelForCausalLM.from_pretrained(base), lora_dropout=0.5).eval()
    expected = log_probs(start)
    assert not np.allclose(expected, log_probs(tiny.model("llama")), atol=0.01)
    start.save_pretrained(tmp_path / "adapter")
    model = start.train() if given_as == "object" else tmp_path / "adapter"
    agent = tiny.agent(tiny.envs(scorer=tiny.id_sum), model, learning_rate=1e-2)
    rows = logged(agent)
    agent.learn(90).save(tmp_path / "agent")
    assert abs(rows[0]["rollout/kl"]) < 1e-5 and rows[0]["train/rollout_gap"] < 1e-5
    assert not np.allclose(own(agent.policy.lm), expected, atol=1e-3)
    for each in (agent, PPO.load(tmp_path / "agent")):
        np.testing.assert_allclose(own(each.policy.reference()), expected, atol=1e-5)


def test_a_loaded_model_carries_its_adapter_from_one_trainer_to_the_next():
    # Turning adapters off would also drop a supervised one from the reference:
    # https://github.com/huggingface/trl/issues/3194
    model = tiny.model("llama")
    SFT(model, [{"prompt": "a", "completion": "b"}], tokenizer=tiny.tokenizer(), test_share=0, **LORA).learn()
    expected = log_probs(model)
    assert not np.allclose(expected, log_probs(tiny.model("llama")), atol=1e-3)
    envs = KLPenalty(tiny.envs(scorer=tiny.id_sum), reference=model)
    agent = tiny.agent(envs, model, **LORA).learn(60)
    np.testing.assert_allclose(own(envs.reference), expected, atol=1e-5)
    assert agent.exports_adapter and not np.allclose(own(agent.policy.lm), expected, atol=1e-3)


def test_other_settings_than_the_starting_adapters_are_refused():
    with pytest.raises(InputError, match="adapter of rank 3"):
        tiny.agent(using=adapted(tiny.model("llama")), lora={"rank": 8})
    with pytest.raises(InputError, match="that a LoRA"):
        tiny.agent(using=peft.get_peft_model(tiny.model("llama"), peft.IA3Config()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (PPO, {"critic": {"separate": True}}),
        (PPO, {"kl_coef": 0}),
        (NLPO, {"min_tokens_to_keep": 3}),
        (Quark, {"gradient_steps": 2}),
    ],
)
def test_a_loaded_lora_agent_goes_on_as_if_it_had_never_stopped(algorithm, options, tmp_path):
    # https://github.com/huggingface/trl/issues/2707
    agent = tiny.agent(tiny.envs(scorer=tiny.id_sum), None, algorithm, **LORA, **options).learn(60)
    agent.save(tmp_path / "agent")
    loaded = algorithm.load(tmp_path / "agent", tiny.envs(scorer=tiny.id_sum), device="cpu")
    assert torch.equal(tiny.weights(loaded), tiny.weights(agent))
    assert torch.equal(tiny.weights(loaded.learn(60)), tiny.weights(agent.learn(60)))


def test_both_exports_load_without_textenv_and_change_nothing(tmp_path, monkeypatch):
    # https://github.com/huggingface/trl/issues/2707
    monkeypatch.chdir(tmp_path)
    agent = tiny.agent(tiny.envs(scorer=tiny.id_sum), tiny.saved("base"), **LORA).learn(60)
    agent.save("agent")
    before = tiny.weights(agent)
    agent.export("merged")
    PPO.load("agent").export("adapter", adapter=True)
    assert torch.equal(tiny.weights(agent), before)
    assert not (tmp_path / "adapter/model.safetensors").exists()
    monkeypatch.chdir(tmp_path.parent)
    for model in (
        tf.AutoModelForCausalLM.from_pretrained(tmp_path / "merged"),
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"),
    ):
        np.testing.assert_allclose(log_probs(model), own(agent.policy.lm), atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"algorithm": Quark, **LORA}])
def test_an_adapter_that_would_leave_trained_weights_out_is_refused(options, tmp_path):
    with pytest.raises(InputError, match="Export it merged"):
        tiny.agent(**options).export(tmp_path / "adapter", adapter=True)


def test_without_peft_the_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(InputError, match="pip install peft"):
        tiny.agent(**LORA)
