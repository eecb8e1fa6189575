"""Three processes, so that the shards are uneven. A launch is dear, so there is one."""

import json
import warnings
import zipfile
from pathlib import Path

import peft
import pytest
import tiny
import torch
import transformers
from processes import assert_same_export, in_processes, keep, kept, stored, weights
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from textenv import distributed
from textenv.agents import GRPO, PPO
from textenv.core import Transcript
from textenv.errors import InputError
from textenv.lm.load import deferred
from textenv.lm.model import LanguageModel
from textenv.lm.sharding import is_sharded, local
from textenv.training import checkpoint

FIXTURE = Path(__file__).parents[1] / "releases/format3/sharded.zip"
EPISODE = Transcript.of((tiny.A, tiny.B), (tiny.C, tiny.A, tiny.EOS))
DEPTH = 5
# Two matrices in each block have this shape, and nothing else does.
WIDE = (50, 32)
OPTIONS = {"learning_rate": 1e-2, "adam": {"eps": 1e-2}, "n_epochs": 1}
NARROW = OPTIONS | {"weights": "bf16", "lora": {"rank": 2}, "group_size": 2}


class WholeMatrices(TorchDispatchMode):
    """Counts the most matrices of the shape `WIDE` that were in memory at once."""

    def __init__(self):
        super().__init__()
        self.storages, self.most = set(), 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        result = operation(*args, **kwargs or {})
        for each in tree_leaves((args, result)):
            if type(each) in (torch.Tensor, torch.nn.Parameter) and each.shape == WIDE and each.is_cpu:
                self.storages.add(StorageWeakRef(each.untyped_storage()))
                # `fully_shard` frees a weight by making its storage empty.
                alive = (torch.UntypedStorage._new_with_weak_ptr(seen.cdata) for seen in self.storages)
                self.most = max(self.most, sum(bool(one is not None and one.nbytes()) for one in alive))
        return result


def envs(rows=2):
    return tiny.envs(rows, scorer=tiny.id_sum, max_new_tokens=2)


def experts():
    """transformers stores each expert by itself, and joins them as it loads."""
    sizes = tiny.FAMILIES["llama"] | {
        "num_local_experts": 4,
        "vocab_size": len(tiny.WORDS),
        "eos_token_id": 0,
    }
    torch.manual_seed(0)
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes)).bfloat16()


def whole_run():
    checkpoint.BYTES_PER_SHARD = 2**12
    with WholeMatrices() as counter:
        tiny.agent(envs(), "deep", sharding="full", **OPTIONS).learn(1).save("deep")
        agent = PPO.load("deep.zip", envs(), device="cpu", sharding="full")
        agent.export("deep-model")
        texts = agent.generate(["a"], deterministic=True) if distributed.rank() == 0 else None
        distributed.barrier()
        in_a_run = counter.most
        agent.policy.lm.unsharded()
    keep("deep", (in_a_run, counter.most, weights(agent.policy), texts))


def narrow_run():
    agent = tiny.agent(envs(), "experts", GRPO, sharding="full", **NARROW)
    rollout = agent.collect_rollout()
    agent.train(rollout)
    ours, theirs = (dict(each.named_parameters()) for each in (agent.policy.lm, agent.policy.reference()))
    for name, weight in ours.items():
        assert weight.dtype == (torch.float32 if weight.requires_grad else torch.bfloat16)
        assert is_sharded(weight) == is_sharded(theirs[name]) == (weight.dim() > 1)
        if not weight.requires_grad and len(weight) % distributed.size() == 0:
            assert local(weight).data_ptr() == local(theirs[name]).data_ptr()
    agent.save("named", base=False)
    agent.save("held")
    agent.export("narrow-model", dtype="base")
    agent.export("narrow-adapter", adapter=True)
    assert torch.equal(
        weights(GRPO.load("named", device="cpu", sharding="full").policy), weights(agent.policy)
    )
    adapted = tiny.agent(envs(), "narrow-adapter", GRPO, sharding="full", **NARROW)
    assert torch.equal(weights(adapted.policy), weights(agent.policy))
    keep("narrow", (rollout, weights(agent.policy)))
    with pytest.raises(InputError, match="nf4 cannot be sharded"):
        tiny.agent(envs(), "experts", sharding="full", weights="nf4", lora={})


def overflow_in_one_process():
    agent = tiny.agent(envs(), sharding="full", precision="fp16", **OPTIONS)
    agent.learner.loss_scale = 4
    rollout = agent.collect_rollout()
    spoil = torch.inf if distributed.rank() == 1 else 1
    with agent.policy.lm.head.weight.register_hook(lambda gradient: gradient * spoil):
        agent.train(rollout)
    assert (agent.policy.updates, agent.learner.loss_scale) == (0, 2)
    agent.train(rollout)
    assert (agent.policy.updates, agent.learner.loss_scale) == (1, 2)


def everything():
    warnings.simplefilter("ignore")
    whole_run()
    narrow_run()
    overflow_in_one_process()
    keep("fixture", PPO.load(FIXTURE, device="cpu", sharding="full").policy.log_probs([EPISODE])[0])


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("sharded"))
        tiny.saved("deep", tiny.model("llama", num_hidden_layers=DEPTH, intermediate_size=WIDE[0]))
        tiny.saved("experts", experts())
        assert in_processes(3, everything) == [0, 0, 0]
        return Path.cwd()


@pytest.fixture
def results(launched, monkeypatch):
    monkeypatch.chdir(launched)


@pytest.mark.slow
def test_no_process_holds_the_whole_model_to_start_train_save_resume_export_or_generate(results):
    for in_a_run, when_gathered, _, _ in kept("deep"):
        assert 2 <= in_a_run < 2 * DEPTH <= when_gathered


@pytest.mark.slow
def test_one_process_opens_the_shards_and_transformers_the_export(results):
    _, _, found, texts = kept("deep")[0]
    agent = PPO.load("deep.zip", device="cpu")
    assert torch.equal(weights(agent.policy), found)
    assert agent.generate(["a"], deterministic=True) == texts
    assert sum(name.startswith("shards/") for name in zipfile.ZipFile("deep.zip").namelist()) > DEPTH
    exported = transformers.AutoModelForCausalLM.from_pretrained("deep-model")
    assert torch.equal(weights(exported), weights(agent.policy.lm))


@pytest.mark.slow
def test_bf16_weights_with_lora_train_and_export_as_in_one_process(results):
    rollout, found = kept("narrow")[0]
    alone = tiny.agent(envs(6), "experts", GRPO, **NARROW)
    start = weights(alone.policy)
    alone.train(rollout)
    assert (found - weights(alone.policy)).norm() < 0.05 * (found - start).norm()
    loaded = GRPO.load("held", device="cpu")
    loaded.export("alone-model", dtype="base")
    assert_same_export("narrow-model", "alone-model")
    assert stored("narrow-model").keys() == stored("experts").keys()
    base = transformers.AutoModelForCausalLM.from_pretrained("experts", dtype=torch.float32)
    assert torch.equal(weights(peft.PeftModel.from_pretrained(base, "narrow-adapter")), found)


@pytest.mark.slow
def test_three_processes_open_the_shards_that_two_wrote(results):
    expected = json.loads(FIXTURE.with_suffix(".json").read_text())["as_saved"]
    assert kept("fixture")[1] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("damage", ["missing", "swapped", "cut"])
def test_a_damaged_shard_is_refused(damage, tmp_path):
    with zipfile.ZipFile(FIXTURE) as whole, zipfile.ZipFile(tmp_path / "damaged.zip", "w") as damaged:
        files = {name: whole.read(name) for name in whole.namelist()}
        second = files.pop("shards/00002.safetensors")
        if damage != "missing":
            files["shards/00002.safetensors"] = (
                second[:-9] if damage == "cut" else files["shards/00001.safetensors"]
            )
        for name, content in files.items():
            damaged.writestr(name, content)
    with pytest.raises(InputError, match="is damaged"):
        PPO.load(tmp_path / "damaged.zip")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma2", "cohere", "bloom", "bart"])
def test_a_model_read_layer_by_layer_is_the_one_read_whole_and_gets_the_same_fast_paths(family, tmp_path):
    tiny.model(family).bfloat16().save_pretrained(tmp_path, max_shard_size="10KB")
    whole = LanguageModel(tmp_path, tiny.tokenizer(), "cpu")
    with deferred.deferring():
        parts = LanguageModel(tmp_path, tiny.tokenizer(), "cpu")
    assert all(weight.is_meta == (weight.dim() > 1) for weight in parts.blocks.parameters())
    deferred.load(parts)
    torch.testing.assert_close(parts.state_dict(), whole.state_dict(), atol=0, rtol=0)
    for name in ("has_plain_head", "can_pack", "can_cache"):
        assert getattr(parts, name) == getattr(whole, name)
    assert parts.model.config.to_dict() == whole.model.config.to_dict()
    assert parts.model.generation_config == whole.model.generation_config
