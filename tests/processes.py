"""Real processes of one run on loopback, and what their tests compare."""

import pickle
import socket
from pathlib import Path

import jobs
import torch
from safetensors.torch import load_file

from textenv import distributed
from textenv.lm.sharding import unsharded


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def in_two_processes(function, *arguments, **environment):
    return in_processes(2, function, *arguments, **environment)


def in_processes(count, function, *arguments, **environment):
    """The exit status of each."""
    place = {
        "WORLD_SIZE": count,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    place |= {"CUDA_VISIBLE_DEVICES": "", **environment}
    started = [jobs.start(function, *arguments, RANK=rank, **place) for rank in range(count)]
    return list(map(jobs.status, started))


def keep(name, value):
    Path(f"{name}.{distributed.rank()}").write_bytes(pickle.dumps(value))


def kept(name):
    return [pickle.loads(Path(f"{name}.{rank}").read_bytes()) for rank in (0, 1)]


def weights(module):
    return torch.cat([unsharded(weight).detach().flatten() for weight in module.parameters()])


def stored(folder):
    """The tensors of an export, however many files they are in."""
    return {
        name: each for file in Path(folder).glob("*.safetensors") for name, each in load_file(file).items()
    }


def assert_same_export(found, expected, atol=0):
    torch.testing.assert_close(stored(found), stored(expected), atol=atol, rtol=0)
    for name in ("config.json", "generation_config.json", "tokenizer.json"):
        files = [Path(folder, name) for folder in (found, expected)]
        assert len({file.exists() and file.read_text() for file in files}) == 1, files
