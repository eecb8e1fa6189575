"""Vision-language models give the log-probs of plain transformers, and run their tower once for an image."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import tiny
import tiny_vision as vlm
import torch
import transformers as tf
from stable_baselines3.common.vec_env import DummyVecEnv
from tiny_vision import ask, picture

from textenv.agents import GRPO, PPO
from textenv.core import Transcript
from textenv.errors import InputError
from textenv.lm import vision
from textenv.lm.decode import choice
from textenv.lm.log_probs import episode_log_probs
from textenv.lm.model import LanguageModel
from textenv.wrappers import ActionMask, KLPenalty, vector

PICTURES = [picture(0), picture(1), picture(2, (8, 12))]
ROWS = [
    {"prompt": [ask(PICTURES[0], "what?")], "shown": [0]},
    {"prompt": [ask(PICTURES[1], "what?")], "shown": [1]},
    {"prompt": [ask("a", PICTURES[2], PICTURES[0], "b")], "shown": [2, 0]},
    {"prompt": [ask("no picture")], "shown": []},
]
# Without special tokens, the text of the sampled ids gives those ids again.
LETTERS = list(range(3, len(vlm.LETTERS)))


class Slides:
    """Begins with text, and shows a picture after each turn. Which ones depends on the seed."""

    def reset(self, *, seed=None, options=None):
        self.left = [seed % 3, (seed + 1) % 3]
        return "look", {}

    def step(self, text):
        if not self.left:
            return None, len(text) / 4, True, False, {}
        return [ask(PICTURES[self.left.pop(0)], "and?")], 0.0, False, False, {}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {family: vlm.saved(tmp_path_factory.mktemp(family), family) for family in vlm.MARKS}


def make(folder, rows=8, **options):
    options = {"prompts": ROWS, "scorer": tiny.id_sum, "max_new_tokens": 3} | options
    if rows is None:
        return gym.make("TextGen-v0", tokenizer=folder, **options)
    return gym.make_vec("TextGen-v0", rows, tokenizer=folder, **options)


def shown_in(episode):
    if "seed" in episode.info:
        return [PICTURES[(episode.info["seed"] + step) % 3] for step in range(2)]
    return [PICTURES[index] for index in episode.info["sample"].prompt.fields["shown"]]


def check_against_plain(agent, family, episodes):
    """Compares what was sampled, and what an update reads. Both envs mask all but `LETTERS` and the stop."""
    built, processor = vlm.model(family), vlm.processor(family)
    transcripts = [episode.transcripts[0] for episode in episodes]
    trained = episode_log_probs(agent.policy.lm, transcripts)
    for episode, transcript, read in zip(episodes, transcripts, trained, strict=True):
        assert len(episode.transcripts) == 1
        plain = vlm.plain_log_probs(built, processor, transcript, shown_in(episode)).detach().numpy()
        np.testing.assert_allclose(read, plain, atol=1e-4)
    sampled = agent.policy.sampler(masks=()).log_probs(transcripts)
    for one, other in zip(sampled, trained, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-4)
    for episode, again in zip(episodes, agent.policy.log_probs(episodes), strict=True):
        np.testing.assert_allclose(episode.log_probs, again, atol=1e-4)


def count_tower_runs(lm):
    runs = []
    tower = next(module for module in lm.modules() if isinstance(module, torch.nn.Conv2d | torch.nn.Conv3d))
    tower.register_forward_hook(lambda *_: runs.append(1))
    return runs


@pytest.mark.parametrize("family", vlm.MARKS)
def test_log_probs_equal_plain_transformers(family, folders):
    envs = vector.ActionMask(make(folders[family]), allowed_tokens=LETTERS)
    agent = GRPO(folders[family], envs, group_size=2, trainable_blocks=1, seed=0)
    episodes = agent.source.collect(8, 2)
    assert len({episode.prompt for episode in episodes}) == 4
    assert len({tuple(map(int, episode.prompt)) for episode in episodes}) == 3
    check_against_plain(agent, family, episodes)


@pytest.mark.parametrize("family", vlm.MARKS)
def test_an_image_in_a_later_turn(family, folders):
    envs = gym.make_vec(
        "TextGen-Turns-v0", 4, tokenizer=folders[family], environment=Slides, max_new_tokens=2
    )
    agent = PPO(folders[family], vector.ActionMask(envs, allowed_tokens=LETTERS), seed=0)
    episodes = agent.source.collect(4)
    assert [len(episode.transcripts[0].images) for episode in episodes] == [2] * 4
    check_against_plain(agent, family, episodes)


ENVS = {
    "single": lambda folder: ActionMask(make(folder, None), allowed_tokens=LETTERS),
    "nested KL": lambda folder: ActionMask(KLPenalty(make(folder, None), coef=0.1), allowed_tokens=LETTERS),
    "VecEnv": lambda folder: DummyVecEnv([lambda: ENVS["single"](folder)] * 2),
    "subprocess": lambda folder: gym.vector.AsyncVectorEnv(
        [lambda: ENVS["single"](folder)] * 2, context="fork"
    ),
}


@pytest.mark.parametrize("kind", ENVS)
def test_images_reach_the_model_through_any_kind_of_env(kind, folders):
    agent = PPO(folders["llava"], ENVS[kind](folders["llava"]), seed=0)
    episodes = agent.source.collect(4)
    agent.source.envs.close()
    assert any(episode.transcripts[0].images for episode in episodes)
    check_against_plain(agent, "llava", episodes)


def test_the_frozen_tower_runs_once_for_each_image(folders):
    agent = PPO(
        folders["idefics3"], make(folders["idefics3"]), kl_coef=0.1, n_epochs=2, learning_rate=1e-2, seed=0
    )
    before = copy.deepcopy(agent.policy.lm.model.state_dict())
    runs = count_tower_runs(agent.policy.lm), count_tower_runs(agent.policy.reference())
    agent.learn(total_rollouts=2)
    assert sum(map(len, runs)) == len(PICTURES) - 1  # The first was read when the env was attached.
    changed = [
        name for name, value in agent.policy.lm.model.state_dict().items() if not value.equal(before[name])
    ]
    assert changed and not [name for name in changed if "vision" in name or "connector" in name]


def test_the_cache_of_features_is_bounded(folders, monkeypatch):
    lm = LanguageModel(folders["llava"])
    texts = [Transcript.of(ids, (5,)) for ids in make(folders["llava"], 1).task.prompt_ids[:2]]
    monkeypatch.setattr(vision, "MAX_CACHE_BYTES", 4 * 32 * 4)
    first = lm.hidden(texts[:1])
    runs = count_tower_runs(lm)
    again = [lm.hidden([texts[index]]) for index in (0, 1, 0)][-1]
    assert len(runs) == 2 and again.equal(first)


def test_a_trained_tower_gets_the_gradient_of_plain_transformers(folders):
    lm, built = LanguageModel(folders["qwen3_vl"]), vlm.model("qwen3_vl")
    text = Transcript.of(make(folders["qwen3_vl"]).task.prompt_ids[2], (5, 6))
    lm.check_images([text])  # It reads an image while the tower is still frozen.
    lm.train_only(None, vision=True)
    lm.logits(lm.hidden([text])).log_softmax(1)[[0, 1], [5, 6]].sum().backward()
    vlm.plain_log_probs(built, vlm.processor("qwen3_vl"), text, [PICTURES[2], PICTURES[0]]).sum().backward()
    for name, weight in built.named_parameters():
        torch.testing.assert_close(lm.model.get_parameter(name).grad, weight.grad, atol=1e-4, rtol=1e-4)
    with pytest.raises(InputError, match="train_vision"):
        PPO(folders["llava"], None, train_vision=True, trainable_blocks=1)


def test_a_group_that_shares_its_prompts_keys_has_the_right_positions(folders, monkeypatch):
    monkeypatch.setattr(choice, "MIN_COPIED_TOKENS", 0)
    envs = vector.ActionMask(make(folders["qwen2_vl"]), allowed_tokens=LETTERS)
    agent = GRPO(folders["qwen2_vl"], envs, group_size=2, seed=0)
    check_against_plain(agent, "qwen2_vl", agent.source.collect(8, 2))
    assert agent.policy.lm.decoding_faults["GroupBatch"] is None


def test_a_sampled_placeholder_is_an_ordinary_token(folders):
    envs = vector.ActionMask(make(folders["qwen2_vl"]), allowed_tokens=[vlm.IMAGE], min_new_tokens=2)
    agent = PPO(folders["qwen2_vl"], envs, seed=0)
    transcripts = [episode.transcripts[0] for episode in agent.source.collect(8)]
    assert all(each.completion[:2] == (vlm.IMAGE, vlm.IMAGE) for each in transcripts)
    sampled = agent.policy.sampler(masks=()).log_probs(transcripts)
    read = episode_log_probs(agent.policy.lm, transcripts)
    np.testing.assert_allclose(np.concatenate(sampled), np.concatenate(read), atol=1e-4)


def test_a_resumed_run_equals_an_unbroken_one_and_exports_its_processor(folders, tmp_path):
    def envs():
        return make(folders["idefics3"], processor_kwargs={"do_image_splitting": False})

    agent = GRPO(folders["idefics3"], envs(), group_size=2, lora={"rank": 2}, learning_rate=1e-2, seed=0)
    agent.learn(total_rollouts=1)
    agent.save(tmp_path / "saved")
    agent.learn(total_rollouts=1, reset_num_timesteps=False)
    resumed = GRPO.load(tmp_path / "saved", envs())
    resumed.learn(total_rollouts=1, reset_num_timesteps=False)
    assert tiny.weights(resumed).equal(tiny.weights(agent))

    GRPO.load(tmp_path / "saved").export(tmp_path / "early")
    resumed.export(tmp_path / "model")
    assert not tf.AutoProcessor.from_pretrained(tmp_path / "early").image_processor.do_image_splitting
    processor = tf.AutoProcessor.from_pretrained(tmp_path / "model")
    model = tf.AutoModelForImageTextToText.from_pretrained(tmp_path / "model")
    chat = ROWS[2]["prompt"]
    inputs = processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    written = model.generate(**inputs, max_new_tokens=3, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    assert resumed.generate([chat], deterministic=True) == [
        processor.decode(written, skip_special_tokens=True)
    ]


def test_what_cannot_show_an_image_is_refused(folders):
    with pytest.raises(InputError, match=r"row 1.*text model"):
        make(tiny.tokenizer())
    text_model = tiny.model("llama", vocab_size=len(vlm.tokenizer()))
    with pytest.raises(InputError, match="text model"):
        PPO(text_model, make(folders["llava"]))
    agent = PPO(folders["llava"], make(folders["llava"], prompts=ROWS[:1]))
    with pytest.raises(InputError, match="not its image"):
        agent.predict(agent.source.envs.reset()[0])
    with pytest.warns(match="Cut"), pytest.raises(InputError, match="without losing an image"):
        make(folders["llava"], prompts=ROWS[:1], max_prompt_tokens=20, truncate_prompts=True)


def test_a_model_that_reads_images_in_another_way_is_refused(folders, monkeypatch):
    monkeypatch.setattr(vision, "_TOKEN_TYPES", ())
    with pytest.raises(InputError, match="another way"):
        PPO(folders["gemma3"], make(folders["gemma3"]))
