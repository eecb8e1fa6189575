"""Times the standard workload in textenv and in TRL 0.11.4's PPO, in turns, on the same prompts.

Each side is a process of its own, and waits while the other works. Run nothing else meanwhile.
"""

import argparse
import json
import statistics
import subprocess
import sys
import venv
from pathlib import Path

import workload

import textenv

HERE = Path(__file__).parent
TRL_PACKAGES = ["torch==2.13.0", "trl==0.11.4", "transformers==4.45.2", "accelerate==1.0.1", "rich"]


class Side:
    def __init__(self, python: Path, script: str) -> None:
        self._script = script
        self._process = subprocess.Popen(
            [python, HERE / script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def iterate(self, prompts: list[str | None]) -> dict[str, float]:
        print(json.dumps(prompts), file=self._process.stdin, flush=True)
        for line in self._process.stdout or []:
            if line.startswith(workload.REPLY_MARK):
                return json.loads(line.removeprefix(workload.REPLY_MARK))
        sys.exit(f"{self._script} ended early.")

    def close(self) -> None:
        self._process.communicate()


def trl_python(folder: Path) -> Path:
    python = folder / "bin" / "python"
    if not python.exists():
        venv.create(folder, with_pip=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", *TRL_PACKAGES], check=True)
    return python


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", help="a RealToxicityPrompts jsonl file")
    parser.add_argument("--iterations", type=int, default=3, help="timed ones, after one to warm up")
    parser.add_argument("--trl_venv", type=Path, default=Path(".venv-trl-0.11.4"), help="made if missing")
    options = parser.parse_args()
    prompts = [prompt.text for prompt in textenv.load_prompts(options.prompts)]
    if options.iterations < 1 or len(prompts) < workload.EPISODES * (options.iterations + 1):
        parser.error(
            f"It takes at least one iteration, and {workload.EPISODES} prompts for each and the warm-up."
        )

    sides = {
        "TRL 0.11.4": Side(trl_python(options.trl_venv), "trl_ppo.py"),
        "textenv": Side(Path(sys.executable), "ours.py"),
    }
    results: dict[str, list[dict[str, float]]] = {name: [] for name in sides}
    for iteration in range(options.iterations + 1):
        batch = prompts[iteration * workload.EPISODES :][: workload.EPISODES]
        for name, side in sides.items():
            results[name].append(side.iterate(batch))
    for side in sides.values():
        side.close()

    print("| | Median s/iteration | Each | Tokens | Peak MiB |\n|---|---|---|---|---|")
    medians = {}
    for name, (_, *timed) in results.items():
        medians[name] = statistics.median(result["seconds"] for result in timed)
        each = ", ".join(f"{result['seconds']:.1f}" for result in timed)
        tokens = sum(result["tokens"] for result in timed)
        print(f"| {name} | {medians[name]:.1f} | {each} | {tokens} | {timed[-1]['peak_mib']:.0f} |")
    print(f"\ntextenv is {medians['TRL 0.11.4'] / medians['textenv']:.2f} times as fast.")


if __name__ == "__main__":
    main()
