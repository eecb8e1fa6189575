"""`lora=peft.LoraConfig(...)` against what peft makes of the same config."""

import peft
import pytest
import tiny
import torch

from textenv import InputError
from textenv.agents import PPO, LoRA
from textenv.core import Transcript
from textenv.lm.load import deferred
from textenv.lm.model import LanguageModel

pytestmark = pytest.mark.filterwarnings("ignore::textenv.TrainingWarning")


def adapter_of(model):
    shapes = {name: weight.shape for name, weight in model.named_parameters() if weight.requires_grad}
    return shapes, [layer.scaling for layer in model.modules() if hasattr(layer, "lora_A")]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"task_type": "CAUSAL_LM"},
        {"target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"up_proj": 3}},
        {"target_modules": ["k_proj", "o_proj"], "use_dora": True, "modules_to_save": ["norm"]},
    ],
    ids=str,
)
def test_the_adapter_is_pefts_and_goes_on_from_a_checkpoint(options, tmp_path):
    config = peft.LoraConfig(r=2, lora_alpha=4, **options)
    agent = tiny.agent(tiny.envs(scorer=tiny.id_sum), tiny.model("llama"), lora=config, learning_rate=1e-2)
    assert config == peft.LoraConfig(r=2, lora_alpha=4, **options)
    assert adapter_of(agent.policy.lm.model) == adapter_of(
        peft.get_peft_model(tiny.model("llama"), config).get_base_model()
    )
    agent.learn(1).save(tmp_path / "agent")
    loaded = PPO.load(tmp_path / "agent", tiny.envs(scorer=tiny.id_sum), device="cpu")
    for each in (agent, loaded):
        each.learn(1, reset_num_timesteps=False)
    assert torch.equal(tiny.weights(loaded), tiny.weights(agent))


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"init_lora_weights": "mica"},
        {"modules_to_save": ["down_proj"], "target_modules": ["q_proj"]},
    ],
    ids=str,
)
def test_a_new_adapter_that_begins_from_its_base_gets_the_real_weights(options, tmp_path):
    folder = tiny.saved(tmp_path, tiny.model("llama").bfloat16())

    def adapted(weights, for_sharding=False):
        with deferred.deferring(for_sharding):
            lm = LanguageModel(folder, None, "cpu", weights)
        lm.add_adapter(LoRA(2, peft_options=options), None, seed=0)
        lm.train_only(None)
        deferred.load(lm)
        return lm

    def added(lm):
        return {
            name: each.float() for name, each in lm.named_parameters() if "lora_" in name or "_save" in name
        }

    expected = adapted("fp32")
    text = [Transcript.of((7, 8), (9, 10))]
    for lm in adapted("bf16"), adapted("fp32", for_sharding=True):
        torch.testing.assert_close(added(lm), added(expected), atol=0.01, rtol=0)
        torch.testing.assert_close(lm.hidden(text), expected.hidden(text), atol=0.1, rtol=0)
    with pytest.raises(InputError, match="cannot be in nf4"):
        adapted("nf4")


def test_what_cannot_be_kept_is_named():
    with pytest.warns(UserWarning, match="lora_dropout is left out"):
        tiny.agent(lora=peft.LoraConfig(lora_dropout=0.05))
    refused = [
        (peft.IA3Config(), "not a IA3Config"),
        (peft.LoraConfig(init_lora_weights="pissa"), "get_peft_model yourself"),
        ({"peft_options": {"use_rs_lora": True}}, "Did you mean 'use_rslora'"),
    ]
    for lora, message in refused:
        with pytest.raises(InputError, match=message):
            tiny.agent(lora=lora)
