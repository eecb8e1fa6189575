"""Checkpoints that name their starting model instead of holding it."""

import shutil
import zipfile

import peft
import pytest
import tiny
import torch
import transformers

from textenv.agents import GRPO, PPO, Quark
from textenv.errors import InputError
from textenv.supervised import SFT, RewardTrainer

pytestmark = pytest.mark.filterwarnings("ignore::textenv.errors.TrainingWarning")
LORA = {"lora": {"rank": 2}, "learning_rate": 0.01}


def trained(model, algorithm=PPO, **options):
    return tiny.agent(tiny.envs(scorer=tiny.id_sum), model, algorithm, **options).learn(1)


def holds_base(path):
    return "model/model.safetensors" in zipfile.ZipFile(path).namelist()


def assert_goes_on_alike(agent, path, **options):
    resumed = type(agent).load(path, tiny.envs(scorer=tiny.id_sum), device="cpu", **options)
    for each in (agent, resumed):
        each.learn(1, reset_num_timesteps=False)
    assert torch.equal(tiny.weights(agent), tiny.weights(resumed))
    return resumed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (PPO, LORA),
        (GRPO, LORA | {"weights": "nf4", "kl_coef": 0, "group_size": 4}),
        (Quark, LORA | {"weights": "bf16", "gradient_steps": 2}),
        (PPO, {"trainable_blocks": 1, "weights": "bf16"}),
    ],
)
def test_a_run_goes_on_exactly_without_its_base_in_the_checkpoint(tmp_path, algorithm, options):
    agent = trained(tiny.saved(tmp_path / "base"), algorithm, **options)
    agent.save(tmp_path / "first", base=False)
    resumed = assert_goes_on_alike(agent, tmp_path / "first")
    resumed.save(tmp_path / "second", base=False)
    assert not holds_base(tmp_path / "first.zip") and not holds_base(tmp_path / "second.zip")
    assert_goes_on_alike(agent, tmp_path / "second")


@pytest.mark.slow
def test_a_base_is_found_after_a_move_and_refused_after_a_change(tmp_path):
    project, moved = tmp_path / "project", tmp_path / "moved"
    agent = trained(tiny.saved(project / "base"), **LORA)
    agent.save(project / "runs" / "saved", base=False)
    shutil.move(project, moved)
    path = moved / "runs" / "saved.zip"
    assert_goes_on_alike(agent, path).export(tmp_path / "adapter", adapter=True)
    assert peft.PeftConfig.from_pretrained(tmp_path / "adapter").base_model_name_or_path == str(
        moved / "base"
    )

    shutil.move(moved / "base", tmp_path / "elsewhere")
    with pytest.raises(InputError, match=r"There is no model at .*moved/base"):
        PPO.load(path)
    tiny.saved(moved / "base", tiny.model(seed=1))
    with pytest.raises(InputError, match="moved/base have changed since it was saved"):
        PPO.load(path)
    assert PPO.load(path, base=tmp_path / "elsewhere").policy.updates


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["fp32", "nf4"])
def test_a_loaded_model_is_named_only_if_its_files_still_give_it(tmp_path, weights):
    tiny.model().save_pretrained(tmp_path / "base", max_shard_size="40KB")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    agent = trained(model, weights=weights, **LORA)
    agent.save(tmp_path / "same", base=False)
    assert_goes_on_alike(agent, tmp_path / "same")

    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model.transformer.h[1].mlp.c_fc.weight.data *= 1.1
    agent = trained(model, weights=weights, **LORA)
    with pytest.raises(InputError, match=r"h.1.mlp.c_fc.weight is not the one in .*base=True"):
        agent.save(tmp_path / "changed", base=False)
    assert not (tmp_path / "changed.zip").exists()


@pytest.mark.slow
def test_a_base_that_changes_during_the_run_is_held_instead(tmp_path):
    agent = trained(tiny.saved(tmp_path / "base"), **LORA)
    agent.save(tmp_path / "before", base=None)
    shutil.rmtree(tmp_path / "base")
    tiny.saved(tmp_path / "base", tiny.model(seed=1))
    with pytest.warns(UserWarning, match="holds the model instead"):
        agent.save(tmp_path / "after", base=None)
    assert not holds_base(tmp_path / "before.zip")
    assert_goes_on_alike(agent, tmp_path / "after")
    with pytest.raises(InputError, match="holds its starting model"):
        PPO.load(tmp_path / "after", base=tmp_path / "base")


@pytest.mark.slow
def test_a_run_from_an_adapter_names_that_adapters_base(tmp_path):
    trained(tiny.saved(tmp_path / "base"), **LORA).export(tmp_path / "adapter", adapter=True)
    agent = trained(str(tmp_path / "adapter"), weights="bf16")
    agent.save(tmp_path / "saved", base=False)
    shutil.rmtree(tmp_path / "adapter")
    assert_goes_on_alike(agent, tmp_path / "saved")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "row"), [(SFT, {"completion": "a"}), (RewardTrainer, {"chosen": "a", "rejected": "b"})]
)
def test_a_trainer_refuses_to_go_on_over_another_base(tmp_path, trainer, row):
    def build(seed, **options):
        base = tiny.saved(tmp_path / str(seed), tiny.model(seed=seed))
        return trainer(base, [{"prompt": "b ", **row}], test_share=0, **LORA, **options)

    build(0).learn().save(tmp_path / "saved")
    with pytest.raises(InputError, match="another starting model"):
        build(1).restore(tmp_path / "saved")
    with pytest.raises(InputError, match="weights='fp32'"):
        build(0, weights="bf16").restore(tmp_path / "saved")


def test_a_model_with_no_name_cannot_be_named(tmp_path):
    with pytest.raises(InputError, match="not loaded from a name or a folder"):
        tiny.agent().save(tmp_path / "saved", base=False)
