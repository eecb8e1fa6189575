"""Two real processes on loopback."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import jobs
import numpy as np
import pytest
import stand_in_vllm
import tiny
import torch
from processes import assert_same_export, free_port, in_two_processes, keep, kept, weights
from tiny import EOS

from textenv import distributed, wrappers
from textenv.agents import A2C, GRPO, NLPO, PPO, RLOO, Quark
from textenv.agents.callbacks import Validation
from textenv.errors import PeerError
from textenv.lm.sharding import is_sharded, local
from textenv.sampling import VLLM
from textenv.supervised import DPO, SFT, RewardTrainer

pytestmark = pytest.mark.slow

PROMPTS = [f"{first} {second}" for first in "abcd" for second in "efghi"]
# Adam would turn rounding in a gradient near 0 into a whole step.
STEADY = {"learning_rate": 1e-2, "adam": {"eps": 1e-2}, "max_grad_norm": 0.3}
# With 8 episodes, minibatches of 7 leave one process with no row.
UNEVEN = {"batch_size": 7, "micro_batch_size": 3}
CASES = {
    "ppo": (
        PPO,
        "gpt2",
        UNEVEN | {"critic": {"separate": True, "normalize": "popart"}, "ent_coef": 0.1, "ent_target": 1.0},
    ),
    "ppo-lora": (
        PPO,
        "gemma2",
        UNEVEN
        | {
            "lora": {"rank": 2},
            "activation_checkpointing": True,
            "pretrain": {"data": PROMPTS, "kind": "pretrain"},
        },
    ),
    "a2c": (A2C, "t5", {}),
    "grpo": (GRPO, "llama", {"trainable_blocks": 1, "kl_target": 0.01}),
    "rloo": (RLOO, "bart", {"group_size": 2}),
    "nlpo": (NLPO, "gpt2", {"min_tokens_to_keep": 3, "target_update_interval": 1}),
    "quark": (
        Quark,
        "gpt2",
        {"gradient_steps": 2, "kl_target": 0.01, "batch_size": 5, "micro_batch_size": 2},
    ),
}
PAIRS = [
    {"prompt": f"{text} ", "chosen": "a " * (1 + index % 3), "rejected": "b"}
    for index, text in enumerate(PROMPTS[:9])
]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def envs(rows):
    return wrappers.vector.NormalizeScore(tiny.envs(rows, prompts=PROMPTS, scorer=tiny.id_sum))


def agent_of(case, rows, **options):
    algorithm, family, own = CASES[case]
    return tiny.agent(envs(rows), f"start-{family}", algorithm, **STEADY, **own, **options)


def trainers(**options):
    options |= STEADY | {
        "tokenizer": tiny.tokenizer(),
        "seed": 0,
        "batch_size": 7,
        "micro_batch_size": 3,
        "device": "cpu",
    }
    return {
        "sft": SFT("start-t5", PAIRS, **options),
        "reward": RewardTrainer("start-gpt2", PAIRS, lm_coef=0.5, **options),
        "dpo": DPO("start-gpt2", PAIRS, **options),
    }


def train_everything(sharding):
    for case in CASES:
        agent = agent_of(case, 4, sharding=sharding)
        rollouts = []
        for _ in range(2):
            rollouts.append(agent.collect_rollout())
            agent.train(rollouts[-1])
        networks = [*agent.policy.networks, agent.policy.reference()]
        matrices = [weight for each in networks for weight in each.parameters() if weight.dim() > 1]
        held = np.array([local(weight).numel() / weight.numel() for weight in matrices])
        moments = [state["exp_avg"] for state in agent.optimizer.state.values()]
        keep(
            case,
            (
                rollouts,
                weights(agent.policy),
                held,
                any(map(is_sharded, moments)),
                copy.deepcopy(agent.training_state()[0]["env"]),
            ),
        )
        agent.save(case)
        agent.export(f"{case}-model")
        loaded = type(agent).load(case, envs(4), device="cpu", sharding=sharding)
        validation = Validation(tiny.envs(2, prompts=PROMPTS[:5]), every=1)
        assert torch.equal(weights(loaded.learn(1, validation).policy), weights(agent.learn(1).policy))
    for name, trainer in trainers(sharding=sharding).items():
        keep(name, (weights(trainer.learn().network), trainer.evaluate()))
        trainer.export(f"{name}-model")


@pytest.mark.parametrize("sharding", ["none", "full"])
def test_two_processes_make_the_update_that_one_makes_on_the_same_batch(sharding):
    for family in {family for _, family, _ in CASES.values()}:
        tiny.saved(f"start-{family}", tiny.model(family))
    assert in_two_processes(train_everything, sharding) == [0, 0]
    for case, (algorithm, _, _) in CASES.items():
        (rollouts, found, held, moments_are_sharded, env_state), other = kept(case)
        assert torch.equal(found, other[1]) and env_state == other[4], case
        assert env_state["NormalizeScore/1"]["count"] == 16
        assert (held + other[2]).tolist() == pytest.approx([2 if sharding == "none" else 1] * len(held))
        assert sharding == "none" or held.max() < 0.6
        assert moments_are_sharded == (sharding == "full")
        alone = agent_of(case, 8)
        assert [each.prompt for each in alone.collect_rollout().episodes] == [
            each.prompt for each in rollouts[0].episodes
        ]
        assert [each.completion for each in rollouts[0].episodes[:4]] != [
            each.completion for each in rollouts[0].episodes[4:]
        ]
        start = weights(alone.policy)
        for rollout in rollouts:
            alone.train(rollout)
        assert (found - start).abs().max() > 1e-3
        torch.testing.assert_close(found, weights(alone.policy), atol=2e-5, rtol=0, msg=case)
        loaded = algorithm.load(case, device="cpu")
        assert torch.equal(weights(loaded.policy), found)
        loaded.export(f"{case}-alone")
        assert_same_export(f"{case}-model", f"{case}-alone")
    for name, trainer in trainers().items():
        found, measured = kept(name)[0]
        torch.testing.assert_close(found, weights(trainer.learn().network), atol=2e-5, rtol=0)
        assert measured["loss"] == pytest.approx(trainer.evaluate()["loss"], abs=1e-4)
        trainer.export(f"{name}-alone")
        assert_same_export(f"{name}-model", f"{name}-alone", atol=2e-5)


class OnlyStops(gym.vector.VectorWrapper):
    def action_masks(self):
        return np.tile(np.arange(len(tiny.WORDS)) == EOS, (self.num_envs, 1))


def one_only_stops_and_then_fails(sharding):
    distributed.start()
    calls = []

    def scorer(completion_ids):
        calls.append(1)
        return [1 / (distributed.rank() == 0 or len(calls) < 3) * len(ids) for ids in completion_ids]

    env = tiny.envs(4, scorer=scorer, max_new_tokens=9)
    masked = OnlyStops(env) if distributed.rank() == 1 else env
    agent = tiny.agent(masked, sharding=sharding, **STEADY).learn(1)
    keep(
        "uneven", ([len(each.completion) for each in agent.collect_rollout().episodes], weights(agent.policy))
    )
    with pytest.raises((PeerError, ValueError)) as failure:
        agent.learn(1)
    keep("error", str(failure.value))


@pytest.mark.parametrize("sharding", ["none", "offload"])
def test_empty_answers_do_not_hang_and_one_failure_ends_both_with_its_error(sharding):
    # https://github.com/CarperAI/trlx/issues/373
    assert in_two_processes(one_only_stops_and_then_fails, sharding) == [0, 0]
    (lengths, first), (_, second) = kept("uneven")
    assert lengths[4:] == [1] * 4 and max(lengths) == 9 and torch.equal(first, second)
    told, own = kept("error")
    assert "ZeroDivisionError" in own and told == f"Process 1 failed: ScorerError: {own}"


def train_on_an_engine(url, sharding, lora):
    distributed.start()
    options = {"engine": VLLM(url), "max_lag": 1, "sharding": sharding, "lora": lora}
    agent = tiny.agent(tiny.envs(4, prompts=PROMPTS, scorer=tiny.id_sum), **STEADY, **options)
    rollout = agent.learn(total_rollouts=3).collect_rollout()
    keep("engine", (rollout.episodes, rollout.importance[rollout.mask], weights(agent.policy)))


@pytest.mark.parametrize(("sharding", "lora"), [("full", None), ("full", {"rank": 2})])
def test_two_processes_share_one_engine(sharding, lora):
    with stand_in_vllm.serving(tiny.model()) as server:
        assert in_two_processes(train_on_an_engine, server.url, sharding, lora) == [0, 0]
    (episodes, importance, first), (_, _, second) = kept("engine")
    assert len({episode.prompt for episode in episodes}) == 8 and torch.equal(first, second)
    assert (importance - 1).abs().max() < 1e-4
    assert sum(path in ("/collective_rpc", "/v1/load_lora_adapter") for path, _ in server.seen) == 4
    seeds = [body["seed"] for _, body in server.seen if "seed" in body]
    assert len(set(seeds)) == len(seeds)


def test_the_commands_write_one_folder_that_two_processes_or_one_can_resume():
    job = jobs.write(".", agent={"sharding": "full"})
    assert in_two_processes(jobs.command, "train", job, "--out", "run", SIGNAL_AT_2="SIGTERM") == [143, 143]
    assert in_two_processes(jobs.command, "train", "run", "--resume") == [0, 0]
    rows = [
        json.loads(line)["time/total_timesteps"]
        for line in Path("run/progress.jsonl").read_text().splitlines()
    ]
    assert rows == sorted(set(rows)) and len(list(Path("run/checkpoints").iterdir())) == 2
    alone = jobs.start(
        jobs.command, "train", "run", "--resume", "--agent.sharding", "none", "--total_timesteps", 250
    )
    assert jobs.status(alone) == 0
    Path("pairs.json").write_text(json.dumps(PAIRS))
    flags = ["--model", "start", "--data", "pairs.json", "--sharding", "full", "--out", "reward"]
    assert (
        in_two_processes(jobs.command, "train-reward", *flags) == [0, 0]
        and Path("reward/model/config.json").exists()
    )


def test_two_launchers_on_loopback_stand_for_two_nodes(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    job = jobs.write(".")
    launch = (
        f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {free_port()} --node-rank"
    )
    nodes = [
        subprocess.Popen(
            [sys.executable, *launch.split(), rank, "-m", "textenv", "train", job, "--out", "run"]
        )
        for rank in "01"
    ]
    try:
        assert [node.wait(200) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert json.loads(Path("run/eval.json").read_text())["after"]["kl"]["mean"] != 0


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("sharding", ["none", "full", "offload"])
def test_two_gpus_train_and_one_process_loads_the_result(sharding):
    job = jobs.write(".", agent={"sharding": sharding, "precision": "bf16"})
    launch = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2", "-m", "textenv"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run(
        [sys.executable, *launch, "train", job, "--out", "run"], env=environment, check=True, timeout=300
    )
    assert PPO.load(next(Path("run/checkpoints").iterdir())).policy.updates > 0
