"""What goes in is what plain transformers or peft loads, and what comes out is what was trained."""

import copy
import json
from operator import methodcaller

import numpy as np
import peft
import pytest
import stable_baselines3 as sb3
import tiny
import torch
import transformers as tf
from peft.tuners.lora.corda import preprocess_corda
from tiny import EOS, TURN, A, B, C

from textenv import InputError
from textenv.agents import PPO, Quark
from textenv.agents.sb3 import LMActorCriticPolicy
from textenv.core.transcript import Transcript
from textenv.evaluation.model_check import ModelCheck
from textenv.lm import adapters
from textenv.lm.forward import linear
from textenv.lm.load import tying
from textenv.lm.log_probs import episode_log_probs
from textenv.lm.model import LanguageModel

TEXT = Transcript.of((A, B), (C, A, B))
SIZES = tiny.FAMILIES["llama"] | {
    "vocab_size": 16,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
    "bos_token_id": 1,
}
TIED = {"tie_word_embeddings": True}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}


def built(family="llama", **changes):
    torch.manual_seed(0)
    if family in tiny.FAMILIES:
        return tiny.model(family, **changes)
    return tf.AutoModelForCausalLM.from_config(tf.AutoConfig.for_model(family, **SIZES | changes)).eval()


def envs(tokenizer=None, **changes):
    return tiny.envs(4, scorer=tiny.id_sum, tokenizer=tokenizer or tiny.tokenizer(), **changes)


@torch.no_grad()
def plain(model):
    inputs = {"input_ids": torch.tensor([TEXT.inputs])}
    if model.config.is_encoder_decoder:
        inputs = {"input_ids": torch.tensor([TEXT.prompt]), "decoder_input_ids": torch.tensor([[1, C, A]])}
    logits = model.eval()(**inputs, return_dict=True).logits[0, -3:, :16]
    return logits.log_softmax(1)[range(3), list(TEXT.completion)].numpy()


def own(agent):
    return plain(agent.policy.lm.model)


def same(found, expected):
    np.testing.assert_allclose(found, expected, atol=3e-5)


def round_trip(
    source, start, folder, logged, load=tf.AutoModelForCausalLM.from_pretrained, tokenizer=None, **options
):
    """Start, checkpoint, resume, merged export and adapter export."""
    agent = tiny.agent(
        envs(tokenizer), source, learning_rate=1e-2, n_epochs=1, tokenizer=tokenizer, **options
    )
    same(own(agent), start)
    if agent.policy.lm.vocab_size == 16:
        same(episode_log_probs(agent.policy.lm, [TEXT])[0], start)
    rows = logged(agent)
    agent.learn(1).save(folder / "agent")
    assert rows[0]["train/rollout_gap"] < 1e-4 and not np.allclose(own(agent), start, atol=1e-3)
    loaded = PPO.load(folder / "agent", envs(tokenizer), device="cpu")
    same(plain(loaded.policy.reference().model), start)
    same(own(loaded), own(agent))
    same(own(loaded.learn(1)), own(agent.learn(1)))
    loaded.export(folder / "merged")
    same(plain(load(folder / "merged")), own(agent))
    if agent.policy.lm.has_adapter:
        loaded.export(folder / "trained", adapter=True)
        is_seq2seq = agent.policy.lm.is_encoder_decoder
        auto = peft.AutoPeftModelForSeq2SeqLM if is_seq2seq else peft.AutoPeftModelForCausalLM
        same(plain(auto.from_pretrained(folder / "trained")), own(agent))
    return agent


def adapted(folder, model, change=None, name="default", **options):
    """With an adapter that is far from where it began."""
    base = type(model).from_pretrained(tiny.saved(folder / "base", model))
    if change:
        change(base)
    task = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    config = peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "up_proj"], "task_type": task} | options)
    if options.get("init_lora_weights") == "corda":
        run = lambda: [base(torch.randint(16, [1, 64])) for _ in range(4)]  # noqa: E731
        preprocess_corda(base, config, run_model=run)
    wrapped = peft.get_peft_model(base, config, name)
    for weight in wrapped.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    return wrapped.eval()


ADAPTERS = {
    "pissa": ({}, {"init_lora_weights": "pissa"}),
    "pissa_niter": ({}, {"init_lora_weights": "pissa_niter_1"}),
    "olora": ({}, {"init_lora_weights": "olora"}),
    "orthogonal": ({}, {"init_lora_weights": "orthogonal"}),
    "eva": ({}, {"init_lora_weights": "eva", "eva_config": peft.EvaConfig()}),
    "mica": ({}, {"init_lora_weights": "mica"}),
    "dora": (TIED, {"use_dora": True, "target_modules": ["q_proj", "lm_head"]}),
    "patterns": ({}, {"use_rslora": True, "rank_pattern": {"q_proj": 4}, "alpha_pattern": {"up_proj": 3}}),
    "biases": ({"attention_bias": True, "mlp_bias": True}, {"lora_bias": True, "bias": "all"}),
    "tied head": (TIED, {"target_modules": ["q_proj", "lm_head"]}),
    "tied embedding": (TIED, {"target_modules": ["embed_tokens"]}),
    "saved head": (TIED, {"modules_to_save": ["lm_head"]}),
    "saved embedding": (TIED, {"modules_to_save": ["embed_tokens"]}),
    "saved and tied": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tokens": (TIED, {"trainable_token_indices": [A, B]}),
    "parameters": ({}, {"target_modules": [], "target_parameters": ["q_proj.weight"]}),
    "experts": ({"family": "mixtral", **EXPERTS}, {"target_modules": [], "target_parameters": ["down_proj"]}),
    "t5 head": ({"family": "t5"}, {"target_modules": ["q", "lm_head"]}),
    "bart head": ({"family": "bart"}, {"target_modules": ["q_proj", "lm_head"]}),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapters_folder(kind, tmp_path, logged, monkeypatch):
    monkeypatch.setattr(linear, "MIN_WEIGHTS", 1)  # The fast layers must know these adapters too.
    config, options = ADAPTERS[kind]
    model = built(**config)
    adapted(tmp_path, model, **options).save_pretrained(tmp_path / "adapter")
    torch.manual_seed(0)
    base = type(model).from_pretrained(tmp_path / "base")
    start = plain(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"))
    agent = round_trip(tmp_path / "adapter", start, tmp_path, logged, type(model).from_pretrained)
    wrapped = peft.PeftModel.from_pretrained(
        type(model).from_pretrained(tmp_path / "base"), tmp_path / "adapter", is_trainable=True
    )
    trained = lambda each: {name for name, weight in each.named_parameters() if weight.requires_grad}  # noqa: E731
    assert trained(agent.policy.lm.model) == trained(wrapped.get_base_model())
    if kind in ("pissa", "olora", "patterns"):  # Serving engines take no more than the updates.
        assert all("lora_" in name for name in peft.load_peft_weights(str(tmp_path / "trained")))


def scale_a_layer(model):
    model.model.layers[0].mlp.down_proj.weight.data *= 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"init_lora_weights": "pissa"},
        {"init_lora_weights": "corda", "corda_config": peft.tuners.lora.config.CordaConfig()},
        {"name": "mine"},
        {"change": scale_a_layer},
    ],
    ids=["pissa", "corda", "named", "changed base"],
)
def test_a_loaded_adapter(options, tmp_path, logged):
    model = adapted(tmp_path, built(), **options)
    round_trip(model, plain(model), tmp_path, logged, tokenizer=tiny.tokenizer())


@pytest.mark.slow
@pytest.mark.parametrize(("config", "saves"), [({}, True), (TIED, True), ({}, False)])
def test_an_adapter_with_added_tokens(config, saves, tmp_path, logged):
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    model = adapted(tmp_path, built(**config), lambda base: base.resize_token_embeddings(17))
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=saves)
    tokenizer.save_pretrained(tmp_path / "adapter")
    agent = round_trip(tmp_path / "adapter", plain(model), tmp_path, logged, tokenizer=tokenizer)
    exported = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "trained")
    assert torch.equal(exported.lm_head.weight, agent.policy.lm.head.weight)


@pytest.mark.slow
def test_an_adapter_in_its_bases_folder(tmp_path, logged):
    model = adapted(tmp_path, built())
    model.save_pretrained(tmp_path / "base")
    agent = tiny.agent(using=tmp_path / "base")
    agent.export(tmp_path / "merged")
    same(plain(tf.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")), plain(model))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"alora_invocation_tokens": [A]}, "alora_invocation_tokens"),
        ({"layer_replication": [(0, 2), (1, 2)]}, "layer_replication"),
        ({"lora_bias": True}, "lora_bias"),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, "ensure_weight_tying"),
    ],
)
def test_an_adapter_that_cannot_come_out_again_is_refused(options, named, tmp_path):
    adapted(tmp_path, built(**TIED), **options).save_pretrained(tmp_path / "adapter")
    with pytest.raises(InputError, match=named):
        tiny.agent(using=tmp_path / "adapter")


def test_adapters_that_would_be_dropped_or_doubled_are_refused(tmp_path):
    model = adapted(tmp_path, built())
    model.save_pretrained(tmp_path / "adapter")
    with pytest.raises(InputError, match="adapter layers already"):
        tiny.agent(
            using=tf.AutoModelForCausalLM.from_pretrained(tmp_path / "adapter"), tokenizer=tiny.tokenizer()
        )
    model.merge_adapter()
    with pytest.raises(InputError, match="unmerge_adapter"):
        tiny.agent(using=model)
    tuned = peft.get_peft_model(built(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(InputError, match="PROMPT_TUNING"):
        tiny.agent(using=tuned)
    with pytest.raises(InputError, match="Quark adds rows"):
        tiny.agent(using=adapted(tmp_path, built(), modules_to_save=["lm_head"]), algorithm=Quark)
    tiny.saved(tmp_path / "base", built(num_hidden_layers=3))
    with pytest.raises(InputError, match="missing adapter keys"):
        tiny.agent(using=tmp_path / "adapter")


def test_an_adapter_for_a_base_with_other_settings_is_not_exported(tmp_path):
    base = tf.AutoModelForCausalLM.from_pretrained(tiny.saved(tmp_path / "base", built()), hidden_act="relu")
    with pytest.raises(InputError, match="Export it merged"):
        tiny.agent(using=base, lora={"rank": 2}).export(tmp_path / "adapter", adapter=True)


def with_images(family):
    # Deeper than the text model, so that it has the most weights.
    tower = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
    tower |= {"image_size": 8, "patch_size": 4}
    text = SIZES | {"head_dim": 16}
    options = {"mm_tokens_per_image": 4} if family == "gemma3" else {}
    if family == "mistral3":  # Its default placeholder is one of the tiny tokenizer's words.
        options = {"image_token_index": 32000}
    if family == "qwen2_vl":
        tower = {"depth": 3, "embed_dim": 32, "hidden_size": 32, "num_heads": 2}
        text = SIZES | {
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
        }
    config = tf.AutoConfig.for_model(family, text_config=text, vision_config=tower, **options)
    torch.manual_seed(0)
    return tf.AutoModelForImageTextToText.from_config(config).eval()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "llava", "mistral3", "qwen2_vl"])
def test_a_text_model_inside_one_that_reads_images(family, tmp_path, logged):
    model = with_images(family).bfloat16()
    folder = tiny.saved(tmp_path / "model", model)
    load = tf.AutoModelForImageTextToText.from_pretrained
    agent = round_trip(folder, plain(load(folder, dtype=torch.float32)), tmp_path, logged, load)
    assert len(agent.policy.lm.blocks) == 2
    findings = list(ModelCheck(folder, lora={"rank": 2}).findings())
    assert not [each for each in findings if each.passed is False]


CONFIGS = {
    "no cache": {"use_cache": False},
    "more outputs": {"output_hidden_states": True, "output_attentions": True, "attn_implementation": "eager"},
    "router loss": {"family": "mixtral", "output_router_logits": True, **EXPERTS},
    "positions after padding": {"family": "roberta", "is_decoder": True, "pad_token_id": 1},
    "positions by column": {"family": "mbart", **tiny.FAMILIES["bart"], "is_encoder_decoder": False},
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", CONFIGS)
def test_a_config_that_changes_the_forward_pass(kind, tmp_path, logged):
    model = built(**CONFIGS[kind])
    round_trip(tiny.saved(tmp_path / "model", model), plain(model), tmp_path, logged)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tuples", "eager", "untied", "tied", "bf16", "shards", "pickle"])
def test_a_model_that_was_changed_or_stored_another_way(kind, tmp_path, logged):
    model = source = built("gemma2" if kind == "bf16" else "llama", tie_word_embeddings=kind == "untied")
    if kind == "untied":
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach() + 0.1 * torch.randn(16, 32))
    elif kind == "tied":
        model.lm_head.weight = model.model.embed_tokens.weight
    elif kind == "eager":
        model.set_attn_implementation("eager")
    elif kind == "bf16":
        for weight in model.parameters():
            weight.data = weight.data.bfloat16().float()
    start = plain(model)
    if kind == "bf16":
        model.bfloat16()
    elif kind == "tuples":
        model.config.return_dict = False
    elif kind == "shards":
        model.save_pretrained(source := tmp_path / "model", max_shard_size="20KB")
    elif kind == "pickle":
        model.config.save_pretrained(source := tmp_path / "model")
        torch.save(model.state_dict(), source / "pytorch_model.bin")
    round_trip(source, start, tmp_path, logged, tokenizer=tiny.tokenizer())


@pytest.mark.slow
@pytest.mark.parametrize("family", ["t5", "bart"])
def test_an_encoder_decoder_with_a_head_of_its_own(family, tmp_path, logged):
    model = built(family)
    model.lm_head.weight = torch.nn.Parameter(0.3 * torch.randn(16, 32))
    round_trip(model, plain(model), tmp_path, logged, type(model).from_pretrained)


@pytest.mark.slow
def test_an_adapter_for_a_whole_model_that_also_has_a_class_for_text_alone(tmp_path):
    text = SIZES | {"head_dim": 64, "layer_types": ["linear_attention", "full_attention"]}
    text |= dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2)
    tower = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 8, "out_hidden_size": 32}
    config = tf.AutoConfig.for_model("qwen3_5", text_config=text, vision_config=tower)
    model = adapted(tmp_path, tf.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(tmp_path / "adapter")
    same(own(tiny.agent(using=tmp_path / "adapter")), plain(model))


@pytest.mark.slow
def test_an_adapter_whose_vocabulary_was_padded_beyond_its_tokenizer(tmp_path):
    resize = methodcaller("resize_token_embeddings", 24)
    model = adapted(tmp_path, built(**TIED), resize, trainable_token_indices=[A, 17])
    model.save_pretrained(tmp_path / "adapter")
    agent = tiny.agent(envs(), tmp_path / "adapter", learning_rate=1e-2)
    same(own(agent), plain(model))
    agent.learn(1).export(tmp_path / "trained", adapter=True)
    base = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    resize(base)
    same(plain(peft.PeftModel.from_pretrained(base, tmp_path / "trained")), own(agent))


def test_frozen_weights_of_an_adapter_are_not_trained(tmp_path):
    model = adapted(tmp_path, built(attention_bias=True), bias="all")
    adapters.freeze(model, [weight for name, weight in model.named_parameters() if name.endswith("bias")])
    trained = [
        name
        for name, weight in tiny.agent(envs(), model).policy.lm.named_parameters()
        if weight.requires_grad
    ]
    assert trained and all("lora_" in name for name in trained)


@pytest.mark.slow
def test_stock_sb3_never_chooses_a_token_that_the_model_lacks():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    options = {"model": built(), "tokenizer": tokenizer}
    agent = sb3.PPO(
        LMActorCriticPolicy, tiny.env(tokenizer=tokenizer), n_steps=64, n_epochs=1, policy_kwargs=options
    )
    assert agent.learn(64).rollout_buffer.actions.max() < 16


def test_a_model_that_reads_both_ways_is_refused():
    with pytest.raises(InputError, match="is_decoder=False"):
        tiny.agent(using=built("bert"))


def longrope():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    limit = {"original_max_position_embeddings": 5}
    return built("phi3", max_position_embeddings=64, rope_parameters=rope | limit, **limit)


@pytest.mark.parametrize("blocks", [None, 1])
def test_longrope_gives_each_token_the_table_of_its_own_text(blocks):
    agent = tiny.agent(tiny.envs(12, max_new_tokens=6), longrope(), trainable_blocks=blocks)
    rollout = agent.collect_rollout()
    model = longrope()
    expected = [
        model(torch.tensor([each.ids[:at]])).logits[0, -1].log_softmax(0)[each.ids[at]].item()
        for each in rollout.episodes
        for at in each.actions
    ]
    same(rollout.log_probs[rollout.mask], expected)
    same(np.concatenate(episode_log_probs(agent.policy.lm, rollout.transcripts)), expected)


def test_dynamic_rope_stays_within_the_length_at_which_it_is_fixed():
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    with pytest.raises(InputError, match="too long"):
        tiny.agent(using=built(max_position_embeddings=8, rope_parameters=rope))


def test_special_tokens_that_the_model_lacks_are_never_written_or_read():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    assert tiny.agent(envs(tokenizer), tokenizer=tokenizer).learn(1).policy.lm.vocab_size == 16
    with pytest.raises(InputError, match="'<image>'"):
        tiny.agent(envs(tokenizer, prompts=["a <image>"]), tokenizer=tokenizer)
    with pytest.raises(InputError, match="'<image>'"):
        LanguageModel(built(), tokenizer).hidden([Transcript.of((A, 16), (B,))])
    tokenizer.add_tokens(["word"])
    with pytest.raises(InputError, match="resize_token_embeddings"):
        tiny.agent(envs(tokenizer), tokenizer=tokenizer)


def test_an_env_stops_at_all_of_the_models_own_ids(tmp_path):
    model = built(eos_token_id=TURN)
    model.generation_config.eos_token_id = [C]
    folder = tiny.saved(tmp_path / "model", model)
    assert tiny.env(tokenizer=folder).unwrapped.task.rules.stop_ids == {EOS, TURN, C}
    episodes = tiny.agent(tiny.envs(32), model).collect_rollout().episodes
    assert not any({TURN, C} & set(each.completion[:-1]) for each in episodes)
    inside = with_images("llava")
    inside.config.text_config.eos_token_id = B
    assert B in tiny.env(tokenizer=tiny.saved(tmp_path / "inside", inside)).unwrapped.task.rules.stop_ids


def test_an_export_stops_where_training_stopped_whatever_its_generation_config(tmp_path):
    model = built()
    model.generation_config.temperature = 0.6  # Without do_sample, transformers refuses to save this.
    tiny.agent(envs(stop_tokens=[TURN], stop_strings=["c d"]), model).save(tmp_path / "agent")
    with pytest.warns(UserWarning, match="tokenizer=tokenizer"):
        PPO.load(tmp_path / "agent").export(tmp_path / "out")
    config = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "out").generation_config
    assert (config.eos_token_id, config.stop_strings, config.temperature) == ([EOS, TURN], ["c d"], 0.6)
    # The stops of one env are not the model's own.
    PPO.load(tmp_path / "agent", envs()).export(tmp_path / "other")
    assert json.loads((tmp_path / "other/generation_config.json").read_text())["eos_token_id"] == EOS


def test_an_export_stops_at_one_character_with_no_tokenizer_and_an_env_does_not_inherit_that(tmp_path):
    always_c = tiny.fixed_model(9 * torch.eye(len(tiny.WORDS))[C])
    tiny.agent(tiny.envs(stop_strings=["c"]), always_c).export(tmp_path / "out")
    exported = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert exported.generate(torch.tensor([[B]]), max_new_tokens=4).tolist() == [[B, C]]
    for start in (exported, tmp_path / "out"):
        assert tiny.agent(tiny.envs(), start).generate(["b"], deterministic=True) == ["c c c c"]


def test_a_model_that_is_only_read_stays_as_it_was():
    model = tiny.model().bfloat16().train()
    before = (repr(model), copy.deepcopy(model.config), copy.deepcopy(model.state_dict()))
    episode_log_probs(LanguageModel.for_reading(model, tiny.tokenizer()), [TEXT])
    assert (repr(model), model.config) == before[:2] and model.training
    torch.testing.assert_close(model.state_dict(), before[2], rtol=0, atol=0)
    assert all(weight.requires_grad for weight in model.parameters())
    shared = tiny.model()
    assert LanguageModel.for_reading(shared, tiny.tokenizer()).head.weight.is_set_to(shared.lm_head.weight)


@pytest.mark.slow
def test_check_finds_an_export_that_is_not_the_trained_model(tmp_path, monkeypatch):
    def failed():
        findings = list(ModelCheck(tmp_path / "adapter").findings())
        assert {"Start", "Checkpoint", "Merged export", "Adapter export"} <= {each.name for each in findings}
        return [each.name for each in findings if each.passed is False]

    adapted(tmp_path, built(**TIED), target_modules=["lm_head"]).save_pretrained(tmp_path / "adapter")
    assert failed() == []
    monkeypatch.setattr(tying, "untie", lambda model: [])
    assert failed() == ["Merged export"]
