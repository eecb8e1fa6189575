"""A small job for `textenv train`, and new processes to run it in. They fork from a server, so they start at once."""

import multiprocessing
import os
import signal
import sys
from pathlib import Path

import tiny
import torch
import yaml

from textenv.cli import main

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "textenv.cli.train",
        "transformers.models.gpt2.modeling_gpt2",
        "transformers.models.llama.modeling_llama",
        "transformers.models.mixtral.modeling_mixtral",
        "peft",
        "torch.distributed.fsdp",
        "torch._inductor.compile_fx",
    ]
)


class Drifting:
    """A scorer with state, part of it a tensor. Through the environment, it can signal its own process."""

    def __init__(self):
        self.calls, self.total = 0, torch.zeros(())

    def __call__(self, completion_ids):
        self.calls += 1
        self.total += sum(map(sum, completion_ids))
        if name := os.environ.get(f"SIGNAL_AT_{self.calls}"):
            os.kill(os.getpid(), getattr(signal, name))
        return [(sum(ids) + self.calls + self.total.item()) % 7 / 7 for ids in completion_ids]

    def state_dict(self):
        return {"calls": self.calls, "total": self.total}

    def load_state_dict(self, state):
        self.calls, self.total = state["calls"], state["total"]


def write(folder, **changes):
    """Returns the job's file."""
    settings = {
        "model": tiny.saved(Path(folder, "start")),
        "prompts": [f"{first} {second}" for first in "abcd" for second in "efghi"],
        "total_timesteps": 170,
        "env": {"scorer": "jobs:Drifting", "max_new_tokens": 4},
        "wrappers": [{"class_path": "textenv.wrappers.vector.NormalizeScore"}],
        "agent": {"n_envs": 8, "learning_rate": 1e-2, "schedule": {"warmup_steps": 3, "decay": "linear"}},
        "eval": {"perplexity_model": None, "samples_per_prompt": 1, "kl_samples": 1},
    }
    for name, value in changes.items():
        settings[name] = settings[name] | value if isinstance(settings.get(name), dict) else value
    Path(folder, "job.yaml").write_text(yaml.safe_dump(settings))
    return str(Path(folder, "job.yaml"))


def command(*arguments):
    sys.exit(main([str(argument) for argument in arguments]))


def start(function, *arguments, **environment):
    process = _context.Process(
        target=_enter, args=(function, arguments, environment, Path.cwd()), daemon=True
    )
    process.start()
    return process


def status(process):
    """None if it hangs."""
    process.join(120)
    code = process.exitcode
    process.kill()
    return code


def exported(run):
    return Path(run, "model", "model.safetensors").read_bytes()


def _enter(function, arguments, environment, folder):
    os.chdir(folder)
    os.environ.update({name: str(value) for name, value in environment.items()})
    torch.set_num_threads(1)
    function(*arguments)
