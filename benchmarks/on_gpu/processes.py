"""Two processes against one, on the same demonstrations. Run as a module under torchrun, it is one of the two."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from on_gpu.shapes import TINY, Bench, Finding, Skipped, Trial
from textenv import distributed
from textenv.supervised import SFT

CASES: dict[str, dict[str, Any]] = {
    "sharding=none": {},
    "sharding=full": {"sharding": "full"},
    "sharding=offload": {"sharding": "offload"},
    "sharding=full, bf16": {"sharding": "full", "precision": "bf16"},
}
SECONDS = 120


def update(device: str, **options: Any) -> torch.Tensor:
    """How training moves the weights of a tiny model."""
    bench = Bench(torch.device("cpu"), TINY)
    rows = [{"prompt": prompt, "completion": " w1 w2"} for prompt in bench.prompts(8)]
    # With a large eps, Adam does not blow up the rounding in gradients that should be 0.
    options |= {"adam": {"eps": 1e-3}, "learning_rate": 1e-3, "batch_size": 4, "test_share": 0, "seed": 0}
    trainer = SFT(bench.model(), rows, tokenizer=bench.tokenizer, device=device, **options)
    trainer.learn()
    pairs = zip(trainer.network.unsharded("cpu").parameters(), bench.model().parameters(), strict=True)
    return torch.cat([(after.cpu() - before).detach().flatten() for after, before in pairs])


def two_against_one(bench: Bench) -> list[Finding]:
    if bench.device.type != "cpu" and torch.accelerator.device_count() < 2:
        raise Skipped("it takes two GPUs")
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "updates.safetensors")
        launch = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", "--standalone"]
        command = [*launch, "--local_addr=127.0.0.1", "-m", __name__, bench.device.type, str(results)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
        subprocess.run(command, check=True, timeout=SECONDS, env=environment, stdout=subprocess.DEVNULL)
        found = load_file(results)
    expected = update(str(bench.device))
    return [
        Finding(
            f"{name}: update, relative",
            ((found[name] - expected).norm() / expected.norm()).item(),
            0.1 if "precision" in options else 1e-3,
        )
        for name, options in CASES.items()
    ]


TRIALS: dict[str, Trial] = {"two processes": two_against_one}

if __name__ == "__main__":
    kind, path = sys.argv[1:]
    updates = {name: update(kind, **options) for name, options in CASES.items()}
    if distributed.rank() == 0:
        save_file(updates, path)
