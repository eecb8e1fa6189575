"""A checkpoint of format 3 in NF4, which names its base. The files in format3/named/ must never be rewritten."""

import json
from pathlib import Path

import pytest
import tiny
import torch
from tiny import EOS, A, B, C

from textenv.agents import PPO
from textenv.core import Transcript

NAMED = Path(__file__).with_name("format3") / "named"
EPISODE = Transcript.of((A, B), (C, A, EOS))


@pytest.mark.slow
def test_a_checkpoint_that_names_its_base_finds_it_beside_itself():
    expected = json.loads((NAMED / "expected.json").read_text())
    agent = PPO.load(NAMED / "qlora", tiny.envs(scorer=tiny.id_sum), device="cpu")
    assert (agent.weights, agent.policy.lm.base_dtype) == ("nf4", torch.bfloat16)
    # In fp32, since CPUs round bf16 products in different ways.
    found = tiny.plain_log_probs(agent.policy.lm.model, EPISODE)
    assert found.tolist() == pytest.approx(expected["as_saved"], abs=1e-4)
    assert agent.learn(1, reset_num_timesteps=False).policy.updates > expected["updates"]
