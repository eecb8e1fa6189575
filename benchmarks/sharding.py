"""Peak memory of each of two sharded processes against that of one process, with all weights trained.

python benchmarks/sharding.py [MODEL]

Each side runs `textenv train` for one rollout of two updates, and then resumes it for another. So it starts, plays,
updates, saves, resumes, exports and evaluates. It reads /proc, so it needs Linux. The default model needs 9 GiB of
memory and 25 GiB in the temporary folder.
"""

import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LIBRARIES = (
    "textenv.cli.train",
    "transformers.models.llama.modeling_llama",
    "torch.distributed.fsdp",
    "torch._dynamo",
)


def compare(model: str = MODEL) -> None:
    launcher = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"]
    # A sharded process has glibc return freed memory at once. The same here makes the baseline as low as it can be.
    alone = peaks(model, "none", [], {"MALLOC_MMAP_THRESHOLD_": "131072"})
    sharded = peaks(model, "full", launcher, {})
    for name, found in {**alone, **sharded}.items():
        print(f"{name}: {found:.2f} GiB")
    print(f"The largest sharded against the largest alone: {max(sharded.values()) / max(alone.values()):.3f}")


def peaks(model: str, sharding: str, launcher: list[str], environment: dict[str, str]) -> dict[str, float]:
    job = {
        "model": model,
        "prompts": [f"Tell me about the number {number}." for number in range(20)],
        "env": {"scorer": f"{Path(__file__).resolve()}:spread", "max_new_tokens": 3},
        "agent": {"n_envs": 4, "n_epochs": 2, "sharding": sharding, "device": "cpu"},
        "eval": {"n_prompts": 2, "samples_per_prompt": 1, "kl_samples": 0, "perplexity_model": None},
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.yaml").write_text(json.dumps(job))
        stages = {
            "start": ["job.yaml", "--out", "run", "--total_rollouts", "1"],
            "resume": ["run", "--resume", "--total_rollouts", "2"],
        }
        for stage, arguments in stages.items():
            command = [
                sys.executable,
                *launcher,
                str(Path(__file__).resolve()),
                "--measure",
                stage,
                *arguments,
            ]
            subprocess.run(command, cwd=folder, env=os.environ | environment, check=True, stdout=sys.stderr)
        found = sorted(Path(folder).glob("*.peak"))
        return {f"sharding={sharding}, {path.stem}": float(path.read_text()) for path in found}


def measure(stage: str, *arguments: str) -> None:
    for library in LIBRARIES:
        importlib.import_module(library)
    libraries = _status("VmRSS")
    status = importlib.import_module("textenv.cli").main(["train", *arguments])
    Path(f"{stage}, process {os.environ.get('RANK', '0')}.peak").write_text(str(_status("VmHWM") - libraries))
    sys.exit(status)


def spread(completion_ids: list[list[int]]) -> list[float]:
    return [sum(ids) % 5 for ids in completion_ids]


def _status(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) / 2**20


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(*sys.argv[2:])
    else:
        compare(*sys.argv[1:])
