"""Training with `weights` in bf16 and NF4, through checkpoints and exports."""

import warnings

import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file

from textenv.agents import NLPO, PPO, Quark
from textenv.core import Transcript
from textenv.errors import InputError
from textenv.lm import memory
from textenv.scorers import Classifier
from textenv.supervised import SFT, RewardTrainer

pytestmark = pytest.mark.filterwarnings("ignore::textenv.errors.TrainingWarning")
LORA = {"lora": {"rank": 2}}
EPISODE = Transcript.of((7, 8, 9), (10, 11, 7))
ANSWERS = [{"prompt": prompt, "completion": "a b"} for prompt in tiny.PROMPTS]
PAIRS = [{"prompt": f"{prompt} ", "chosen": "a a", "rejected": "b c"} for prompt in tiny.PROMPTS]


def envs():
    return tiny.envs(scorer=tiny.id_sum)


def dtypes(weights):
    return {weight.dtype for weight in weights}


@pytest.mark.parametrize(
    ("options", "frozen"),
    [
        ({"weights": "bf16"}, set()),
        ({"weights": "bf16", "trainable_blocks": 1}, {torch.bfloat16}),
        ({"weights": "nf4", **LORA}, {torch.bfloat16, torch.int8}),
    ],
)
def test_only_what_trains_is_in_fp32_and_the_reference_starts_equal(options, frozen):
    agent = tiny.agent(envs(), tiny.model("llama"), **options)
    weights = list(agent.policy.lm.parameters())
    assert dtypes(each for each in weights if each.requires_grad) == {torch.float32}
    assert dtypes(each for each in weights if not each.requires_grad) == frozen
    reference = agent.policy.reference()
    assert torch.float32 not in dtypes(
        each for name, each in reference.named_parameters() if "lora_" not in name
    )
    assert torch.equal(reference.hidden([EPISODE]), agent.policy.lm.hidden([EPISODE]))


def test_steps_too_small_for_bf16_still_move_the_masters():
    agent = tiny.agent(envs(), weights="bf16", learning_rate=1e-6)
    weight = agent.policy.lm.blocks[0].mlp.c_fc.weight
    before = weight.detach().clone()
    agent.learn(1)
    assert (weight != before).float().mean() > 0.9
    assert (weight.bfloat16() != before).float().mean() < 0.1


@pytest.mark.parametrize("weights", ["fp32", "nf4"])
def test_the_reference_of_a_new_adapter_is_the_base_itself(weights):
    agent = tiny.agent(envs(), weights=weights, **LORA)
    reference = agent.policy.reference()
    own = set(agent.policy.lm.parameters())
    assert all(each in own for name, each in reference.named_parameters() if "lora_" not in name)
    expected = reference.hidden([EPISODE])
    for name, weight in reference.named_parameters():
        if "lora_" in name:
            weight.fill_(torch.nan)
    assert torch.equal(reference.hidden([EPISODE]), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (PPO, {"weights": "bf16", "critic": {"separate": True}}),
        (PPO, {"weights": "nf4", "activation_checkpointing": True, **LORA}),
        (NLPO, {"weights": "bf16", "target_update_interval": 1}),
        (Quark, {"weights": "nf4", "precision": "fp16", "gradient_steps": 2, **LORA}),
    ],
)
def test_a_resumed_run_is_the_unbroken_one(tmp_path, algorithm, options):
    agent = tiny.agent(envs(), algorithm=algorithm, learning_rate=0.01, **options).learn(1)
    agent.save(tmp_path / "saved")
    resumed = algorithm.load(tmp_path / "saved", envs(), device="cpu")
    for each in (agent, resumed):
        each.learn(1, reset_num_timesteps=False)
    assert torch.equal(tiny.weights(agent), tiny.weights(resumed))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"weights": "bf16"}, {"weights": "nf4", **LORA}])
def test_sft_learns_and_exports_the_model_that_it_trained(tmp_path, options):
    base = tiny.saved(tmp_path / "start", tiny.model().bfloat16())
    trainer = SFT(base, ANSWERS, test_share=0, n_epochs=4, learning_rate=0.01, seed=0, **options)
    answer = trainer.examples[0]
    before = tiny.plain_log_probs(trainer.network.model, answer).sum()
    trained = tiny.plain_log_probs(trainer.learn().network.model, answer)
    assert trained.sum() > before + 1
    for choice, dtype, tolerance in [("fp32", torch.float32, 1e-4), ("base", torch.bfloat16, 0.1)]:
        trainer.export(tmp_path / choice, dtype=choice)
        assert dtypes(load_file(tmp_path / choice / "model.safetensors").values()) == {dtype}
        exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / choice)
        assert exported.dtype == dtype
        assert torch.allclose(tiny.plain_log_probs(exported, answer).float(), trained, atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("is_loaded", [False, True])
def test_an_adapter_that_was_trained_on_nf4_holds_nothing_of_its_base(tmp_path, is_loaded):
    base = tiny.saved(tmp_path / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(base) if is_loaded else base
    agent = tiny.agent(envs(), model, weights="nf4", learning_rate=0.01, **LORA).learn(1)
    with warnings.catch_warnings(action="error", category=UserWarning):
        agent.export(tmp_path / "adapter", adapter=True)
    assert all("lora_" in name for name in load_file(tmp_path / "adapter" / "adapter_model.safetensors"))
    assert peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter").peft_config["default"].r == 2
    again = tiny.agent(envs(), str(tmp_path / "adapter"), weights="nf4")
    assert torch.equal(again.policy.lm.hidden([EPISODE]), agent.policy.lm.hidden([EPISODE]))


@pytest.mark.slow
@pytest.mark.parametrize("is_encoder", [False, True])
@pytest.mark.parametrize("options", [{"weights": "bf16", "trainable_blocks": 1}, {"weights": "nf4", **LORA}])
def test_a_reward_model_learns_and_exports_in_its_bases_dtype(tmp_path, is_encoder, options):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=16, initializer_range=0.1, **sizes)
    model = transformers.BertForMaskedLM(config) if is_encoder else tiny.model("llama")
    base = tiny.saved(tmp_path / "base", model.bfloat16())
    trainer = RewardTrainer(
        base, PAIRS, test_share=0, n_epochs=6, learning_rate=0.01, seed=0, **options
    ).learn()
    assert dtypes(each for each in trainer.network.parameters() if each.requires_grad) == {torch.float32}
    trainer.export(tmp_path / "out", dtype="base")
    assert dtypes(load_file(tmp_path / "out" / "model.safetensors").values()) == {torch.bfloat16}
    scores = Classifier(str(tmp_path / "out"))(["a a", "b c"], ["a ", "a "])
    assert scores == pytest.approx(trainer.network.read(trainer.examples[0])[0].tolist(), abs=0.05)
    assert scores[0] > scores[1] + 0.2


def test_bf16_arithmetic_keeps_no_copy_of_frozen_weights_for_the_backward_pass():
    kept = {}
    for precision in ("fp32", "bf16"):
        model = tiny.model("llama", hidden_size=256, intermediate_size=256)
        lm = tiny.agent(envs(), model, precision=precision, **LORA).policy.lm
        own = sum(each.nbytes for each in lm.parameters())
        kept[precision] = memory._kept(lm, EPISODE)
    assert kept["bf16"] < 1.1 * own


def test_what_cannot_be_done_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"nf4 cannot be trained. Set lora"):
        tiny.agent(weights="nf4")
    with pytest.raises(InputError, match=r"weights.*'int8'"):
        tiny.agent(weights="int8")
    dora = peft.get_peft_model(tiny.model("llama"), peft.LoraConfig(use_dora=True))
    with pytest.raises(InputError, match="DoRA"):
        tiny.agent(using=dora, weights="nf4")
    agent = tiny.agent(**LORA)
    with pytest.raises(InputError, match="adapter is exported in fp32"):
        agent.export(tmp_path / "out", adapter=True, dtype="bf16")
    agent.policy.lm.embeddings.weight.data[0, 0] = 1e6
    with pytest.raises(InputError, match="too large for fp16"):
        agent.export(tmp_path / "out", dtype="fp16")
    assert not (tmp_path / "out").exists()
