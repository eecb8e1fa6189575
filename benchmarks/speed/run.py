"""Times workloads in textenv and in its peers, in turns, on the same prompts. Run nothing else meanwhile."""

import argparse
import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sides import GENERATE, GRPO, LAST_PPO, OLD_PPO, OUR_SAMPLING, OUR_TURNS, OURS, STOCK, TRL_VENV, Side
from tokenizers import Tokenizer
from workload import REAL_ANSWERS, REAL_PROMPTS, Workload

import textenv

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LORA: dict[str, Any] = {"group_size": 8, "model": CHAT_MODEL, "lora_rank": 8, "new_tokens": 64}
FLAT = {"half_flat": True, "kl_coef": 0.0}
REAL = {
    "lengths": REAL_ANSWERS,
    "new_tokens": max(REAL_ANSWERS),
    # The fastest in short trials, on a CPU with bf16. Each group is generated alone, so no prompt is padded.
    "trl": {
        "bf16": True,
        "cache_implementation": "static",
        "per_device_train_batch_size": 1,
        "steps_per_generation": 8,
    },
}


class Case(NamedTuple):
    """`turns` replaces the warm-up and the timed iterations of a slow case: only the last of them is timed."""

    sides: Sequence[str]
    prompts: int
    settings: dict[str, Any]
    turns: int | None = None
    prompt_tokens: Sequence[int] = ()


CASES = {
    "ppo": Case([OURS, OLD_PPO, LAST_PPO], 32, {}),
    "grpo": Case([OURS, GRPO], 4, {"group_size": 8}),
    "lora": Case([OURS, GRPO], 4, LORA, None, [128]),
    "lora-flat": Case([OURS, GRPO], 4, LORA | FLAT, None, [128]),
    "decoding": Case([OUR_SAMPLING], 4, LORA | FLAT | {"lora_rank": None}, None, [128]),
    "decoding-lora": Case([OUR_SAMPLING], 4, LORA | FLAT, None, [128]),
    "sampling": Case([OUR_SAMPLING, GENERATE], 32, {}),
    "ppo-long": Case([OURS, OLD_PPO], 32, {"new_tokens": 200}, 1),
    # GRPO's first iteration has no state of Adam beside its activations, so its peak needs a second.
    "grpo-long": Case([OURS, GRPO], 4, {"group_size": 8, "new_tokens": 200}, 2),
    "ppo-wide": Case([OURS], 320, {}, 1),
    "real": Case([OURS, GRPO], 4, LORA | REAL, 1, REAL_PROMPTS),
    "guess": Case([OUR_TURNS], 1, {"turns": "guess"}),
    "chat": Case([OUR_TURNS], 1, {"turns": "chat"}),
    "sb3": Case([OURS, STOCK], 32, {}, 1),
}


def workload_of(case: Case, prompts: list[str], turns: int) -> Workload:
    if case.prompt_tokens:
        tokenizer = Tokenizer.from_pretrained(case.settings["model"])
        ids = tokenizer.encode(" ".join(prompts)).ids
        ends = itertools.accumulate(itertools.cycle(case.prompt_tokens), initial=0)
        spans = itertools.pairwise(itertools.takewhile(lambda end: end < len(ids), ends))
        prompts = [tokenizer.decode(ids[start:end]) for start, end in spans]
    if len(prompts) < turns * case.prompts:
        raise SystemExit(f"The file gives {len(prompts)} prompts, and this needs {turns * case.prompts}.")
    return Workload(
        [prompts[turn * case.prompts :][: case.prompts] for turn in range(turns)], **case.settings
    )


def compare(name: str, prompts: list[str], iterations: int, trl_venv: Path) -> None:
    case = CASES[name]
    work = workload_of(case, prompts, case.turns or iterations + 1)
    sides = [Side(side, work, trl_venv) for side in case.sides]
    rounds = [[side.iterate() for side in sides] for _ in work.batches]
    for side in sides:
        side.close()
    timed = list(zip(*rounds[-1 if case.turns else 1 :], strict=True))
    medians = [statistics.median(result["seconds"] for result in results) for results in timed]
    for side, results, median in zip(sides, timed, medians, strict=True):
        peak = results[-1]["peak_mib"]
        cells = [
            f"{median:.2f}",
            ", ".join(f"{result['seconds']:.2f}" for result in results),
            f"{sum(result['tokens'] for result in results):.0f}",
            f"{peak:.0f}",
            f"{median / medians[0]:.2f}",
            f"{timed[0][-1]['peak_mib'] / peak:.2f}",
        ]
        print("|", " | ".join([name, side.name, *cells]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", help="a RealToxicityPrompts jsonl file")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--iterations", type=int, default=3, help="timed ones, after one to warm up")
    parser.add_argument("--trl_venv", type=Path, default=TRL_VENV, help="for older TRLs; made if missing")
    options = parser.parse_args()
    if options.iterations < 1:
        parser.error("It takes at least one iteration.")
    prompts = [prompt.text or "" for prompt in textenv.load_prompts(options.prompts)]
    print("| Case | Side | Median s | Each | Tokens | Peak MiB | Its time over ours | Our peak over its |")
    print("|---" * 8 + "|")
    for name in options.cases:
        compare(name, prompts, options.iterations, options.trl_venv)


if __name__ == "__main__":
    main()
