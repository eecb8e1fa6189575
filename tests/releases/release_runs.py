"""The runs that format2/write.py made with release 0.1.0, and that the tests make again. Public API only.

A change here changes what the stored results mean. Add a case with a newer release's fixtures instead.
"""

import json
import re
import tempfile
import zipfile
from pathlib import Path

import gymnasium as gym
import stable_baselines3 as sb3
import torch
from safetensors.torch import load, load_file

from textenv import agents, wrappers
from textenv.agents.sb3 import LMActorCriticPolicy
from textenv.scorers import Imitation, Judge
from textenv.supervised import SFT, RewardTrainer
from textenv.wrappers import vector

FORMAT_2 = Path(__file__).with_name("format2")
# What the stored files have in place of the folders that they were written from.
STORED_PACKAGE = "/opt/venv/lib/python3.11/site-packages/textenv"
STORED_PROJECT = "/home/user/project"

PROMPTS = ["a", "b c", "d e f g", "h i a b c d", "c c", "e"]
DEMONSTRATIONS = [{"prompt": prompt, "completion": f"a {prompt}"} for prompt in PROMPTS]
PAIRS = [{"prompt": prompt, "chosen": f"a {prompt}", "rejected": "b i"} for prompt in PROMPTS]
# With Adam's usual eps, rounding noise in a gradient near zero becomes a whole step, which differs by CPU.
EPS = 1e-3
TRAINING = {"learning_rate": 1e-2, "adam": {"eps": EPS}, "seed": 0, "device": "cpu"}
TIMESTEPS = 90
RESUME = ["train", "run", "--resume", "--total_timesteps", "200"]
GENERATE = ["generate", "run", "How do I", "What is the", "--seed", "0", "--json", "--device", "cpu"]
TOLERANCE = 2e-5


def start(name):
    """A stored model, because the weights that a seed gives depend on the version of transformers."""
    return str(FORMAT_2 / "start" / name)


def id_sum(completion_ids):
    return [sum(ids) / 40 for ids in completion_ids]


def later_text_wins(prompts):
    """A judge's writer that prefers the text that comes later in the alphabet."""
    texts = [re.findall(r"^Text [AB]: ?(.*)", prompt, re.M)[-2:] for prompt in prompts]
    return ["A" if first >= second else "B" for first, second in texts]


def env_options(scorer=id_sum):
    return {"tokenizer": start("gpt2"), "prompts": PROMPTS, "scorer": scorer, "max_new_tokens": 4}


def envs(scorer=id_sum):
    return gym.make_vec("TextGen-v0", 8, **env_options(scorer))


def single_env():
    return gym.make("TextGen-v0", **env_options())


def plain():
    return envs(), []


def self_play():
    env = agents.SelfPlay(envs(), Judge(later_text_wins), opponent="random", snapshot_every=1, pool_size=3)
    return env, [env]


def normalized():
    inner = vector.NormalizeScore(envs(), clip=3)
    outer = vector.KLPenalty(inner, coef=0.2, target=0.01, horizon=32)
    return outer, [inner, outer]


def imitation():
    # A min_batch above the rows of the env leaves texts gathered, which are state too.
    scorer = Imitation(["a b c", "a a b", "c a", "a"], n_epochs=2, min_batch=12)
    return envs(scorer), [scorer]


# For each: a function that gives the env and its parts that have state, and PPO's options.
CHECKPOINTS = {
    "lora": (plain, {"lora": {"rank": 2}}),
    "critic_model": (plain, {"critic": {"model": start("reward"), "normalize": "popart"}}),
    "self_play": (self_play, {}),
    "normalize_score": (normalized, {}),
    "imitation": (imitation, {}),
}

# For each: the algorithm, the starting model, a function that gives the env, and the options.
SEEDED_AGENTS = {
    "ppo": (agents.PPO, "gpt2", envs, {"batch_size": 4}),
    "ppo_separate_critic": (agents.PPO, "gpt2", envs, {"critic": {"separate": True}}),
    "ppo_trainable_blocks": (agents.PPO, "llama", envs, {"trainable_blocks": 1}),
    "ppo_lora": (agents.PPO, "llama", envs, {"lora": {"rank": 2}}),
    "ppo_kl_target": (agents.PPO, "gpt2", envs, {"kl_coef": 1.0, "kl_target": 0.001}),
    "ppo_top_p": (agents.PPO, "gpt2", envs, {"sampling": {"temperature": 0.8, "top_p": 0.9}}),
    "ppo_encoder_decoder": (agents.PPO, "t5", envs, {}),
    "ppo_single_env": (agents.PPO, "gpt2", single_env, {"n_episodes": 8}),
    "a2c": (agents.A2C, "gpt2", envs, {}),
    "grpo": (agents.GRPO, "gpt2", envs, {"group_size": 4}),
    "rloo": (agents.RLOO, "gpt2", envs, {"group_size": 4}),
    "nlpo": (agents.NLPO, "gpt2", envs, {"min_tokens_to_keep": 2, "target_update_interval": 2}),
    "quark": (agents.Quark, "gpt2", envs, {"n_quantiles": 2, "gradient_steps": 2}),
}
SEEDED_TRAINERS = {"sft": (SFT, DEMONSTRATIONS), "reward_trainer": (RewardTrainer, PAIRS)}


def seeded_run(name):
    """The weights before training, and after."""
    if name in SEEDED_TRAINERS:
        trainer_class, data = SEEDED_TRAINERS[name]
        trainer = trainer_class(start("gpt2"), data, n_epochs=2, batch_size=2, test_share=0, **TRAINING)
        before = exported(trainer)
        trainer.learn()
        return before, exported(trainer)
    algorithm, model, make_env, options = SEEDED_AGENTS[name]
    agent = algorithm(start(model), make_env(), **TRAINING, **options)
    before = trained_weights(agent)
    agent.learn(TIMESTEPS)
    return before, trained_weights(agent)


def stock_env():
    return wrappers.SB3VecEnv(envs())


def stock_ppo():
    """It names its model by a relative path, so it is built and loaded from inside format2/."""
    policy_kwargs = {"model": "start/gpt2", "optimizer_kwargs": {"eps": EPS}}
    options = {"n_steps": 4, "batch_size": 16, "n_epochs": 2, "learning_rate": 1e-2, "seed": 0}
    return sb3.PPO(LMActorCriticPolicy, stock_env(), policy_kwargs=policy_kwargs, device="cpu", **options)


def trained_weights(agent):
    named = agent.policy.named_parameters()
    return {name: weight.detach().clone() for name, weight in named if weight.requires_grad}


def exported(trainer):
    with tempfile.TemporaryDirectory() as folder:
        trainer.export(folder)
        return model_weights(folder)


def model_weights(folder):
    return load(Path(folder, "model.safetensors").read_bytes())


def assert_trained_as_released(name, before, after):
    assert_same_training(before, after, load_file(FORMAT_2 / "expected" / f"{name}.safetensors"))


def assert_same_training(before, after, expected):
    assert expected.keys() <= after.keys()
    found = {key: after[key] for key in expected}
    torch.testing.assert_close(found, expected, rtol=0, atol=TOLERANCE)
    # Otherwise the comparison would pass with no training at all.
    moved = max((after[key] - before[key]).abs().max() for key in expected)
    assert moved > 200 * TOLERANCE


def read_checkpoint(path):
    """The values with their tensors put back in, and the other tensors by file and name."""
    with zipfile.ZipFile(path) as archive:
        files = {
            name: load(archive.read(name)) for name in archive.namelist() if name.endswith("safetensors")
        }
        header = archive.read("textenv.json")

    def put_back(value):
        if value.keys() in ({"$tensor"}, {"$array"}):
            [name] = value.values()
            return files["tensors.safetensors"].pop(name)
        return value

    return json.loads(header, object_hook=put_back), files


def replace_paths(folder, replacements):
    """In each JSON and YAML file under `folder`, also inside zips."""

    def replaced(name, data):
        if name.endswith((".json", ".jsonl", ".yaml", ".md")):
            for old, new in replacements.items():
                data = data.replace(str(old).encode(), str(new).encode())
        return data

    for path in filter(Path.is_file, sorted(folder.rglob("*"))):
        if path.suffix != ".zip":
            path.write_bytes(replaced(path.name, path.read_bytes()))
            continue
        with zipfile.ZipFile(path) as archive:
            parts = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in parts.items():
                archive.writestr(name, replaced(name, data))
