"""Memory: the formula against measurement, what it gives for large models, and growth over a long run.

python benchmarks/memory.py formula     # prints the table for 1.5B and 7B weights
python benchmarks/memory.py measure     # trains random models of SmolLM2's shapes, each in new processes
python benchmarks/memory.py weights     # a whole LoRA run on SmolLM2-360M in fp32, bf16 and nf4
python benchmarks/memory.py growth      # 2,000 updates of a tiny model
python benchmarks/memory.py programs    # 10,240 episodes of an agent program, 256 at once
python benchmarks/memory.py prompts csv # reads a million prompts; or jsonl

It reads /proc, so it needs Linux.
"""

import importlib
import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import torch
import transformers

from textenv.agents import PPO
from textenv.data import load_prompts
from textenv.lm import memory
from textenv.lm.load import nf4
from textenv.lm.log_probs import LOGITS_PER_CHUNK

GIB = 2**30
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEIGHTS_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# The size of a frozen weight in a block, against fp32.
SHARES = {"fp32": 1, "bf16": 16 / 32, "nf4": 4.5 / 32}


class Shape(NamedTuple):
    """A Llama-like model."""

    blocks: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    vocabulary: int
    tied: bool

    def linear_layers(self) -> list[tuple[int, int]]:
        width, kv = self.width, self.width * self.kv_heads // self.heads
        return [(width, width)] * 2 + [(width, kv)] * 2 + [(width, self.feed_forward)] * 3

    def config(self) -> Any:
        return transformers.LlamaConfig(
            num_hidden_layers=self.blocks,
            hidden_size=self.width,
            intermediate_size=self.feed_forward,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            vocab_size=self.vocabulary,
            tie_word_embeddings=self.tied,
        )


SHAPES = {
    "135M": Shape(30, 576, 1536, 9, 3, 49152, True),
    "360M": Shape(32, 960, 2560, 15, 5, 49152, True),
    "1.5B": Shape(28, 1536, 8960, 12, 2, 151936, True),
    "7B": Shape(28, 3584, 18944, 28, 4, 152064, False),
}
LORA: dict[str, Any] = {"lora": {"rank": 8}}
CHECKPOINTED: dict[str, Any] = {"activation_checkpointing": True}
SHARDED: dict[str, Any] = {"sharding": "full"}


def formula(
    shape: Shape, options: dict[str, Any], processes: int, tokens: int, new_tokens: int, cpu: bool
) -> float:
    """GiB in each process, for a micro-batch of `tokens`, of which `new_tokens` are completions."""
    blocks = shape.blocks * sum(rows * columns for rows, columns in shape.linear_layers())
    outside = shape.vocabulary * shape.width * (1 if shape.tied else 2)
    sharded = "sharding" in options
    if "lora" in options:
        adapter = shape.blocks * options["lora"]["rank"] * sum(map(sum, shape.linear_layers()))
        weights: float = blocks + outside + 5 * adapter
        weights += (cpu and not sharded) * (blocks + shape.vocabulary * shape.width)
        if (kind := options.get("weights", "fp32")) != "fp32":
            # Decoding holds the head in fp32 as well.
            weights = blocks * SHARES[kind] + outside / 2 + shape.vocabulary * shape.width + 5 * adapter
    else:
        weights = 5 * (blocks + outside)
    if sharded:  # What lies outside the blocks is gathered for a step, and if it trains, so is its gradient.
        weights = weights / processes + (1 if "lora" in options else 3) * outside
    a_block = 9 * shape.width + 4 * shape.feed_forward
    a_token = (
        shape.blocks * shape.width + a_block
        if "activation_checkpointing" in options
        else shape.blocks * a_block
    )
    return 4 * (weights + tokens * a_token + 3 * min(LOGITS_PER_CHUNK, new_tokens * shape.vocabulary)) / GIB


def large_models() -> None:
    cases = [
        ({}, 1),
        (CHECKPOINTED, 1),
        (LORA | CHECKPOINTED, 1),
        (LORA | CHECKPOINTED | {"weights": "bf16"}, 1),
        (LORA | CHECKPOINTED | {"weights": "nf4"}, 1),
        (CHECKPOINTED | SHARDED, 4),
        (CHECKPOINTED | SHARDED, 8),
        (CHECKPOINTED | SHARDED, 16),
    ]
    for options, processes in cases:
        sizes = [
            f"{name} {formula(SHAPES[name], options, processes, 4 * 512, 4 * 256, False):.0f} GiB"
            for name in ("1.5B", "7B")
        ]
        print(f"{options or 'all weights'}, {processes} process(es):", *sizes)


def measure() -> None:
    for name, options in [("135M", {}), ("135M", LORA), ("360M", LORA | CHECKPOINTED)]:
        subprocess.run([sys.executable, __file__, "one", name, json.dumps(options)], check=True)


def one(name: str, settings: str) -> None:
    """Two updates, so that the second has Adam's state beside its activations."""
    options, rows, prompt, new = json.loads(settings), 4, 56, 8
    prompts = [f"{letter}{' go' * (prompt - 1)}" for letter in "abcdefgh"]
    envs = gym.make_vec(
        "TextGen-v0", rows, tokenizer=TOKENIZER, prompts=prompts, scorer=_spread, max_new_tokens=new
    )
    for module in ("peft", "transformers.models.llama.modeling_llama"):
        importlib.import_module(module)  # Libraries are no part of the formula.
    libraries = _status("VmRSS")
    torch.manual_seed(0)
    PPO(
        transformers.LlamaForCausalLM(SHAPES[name].config()),
        envs,
        n_epochs=2,
        device="cpu",
        seed=0,
        **options,
    ).learn(1)
    expected = formula(SHAPES[name], options, 1, rows * (prompt + new), rows * new, cpu=True)
    peak = _status("VmHWM") - libraries
    print(
        f"{name}, {', '.join(options) or 'all weights'}: formula {expected:.2f} GiB, measured {peak:.2f} GiB"
    )


def low_precision_weights() -> None:
    peaks = {}
    for kind in SHARES:
        command = [sys.executable, __file__, "whole-run", kind]
        peak, estimate = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        peaks[kind] = peak
        print(f"{kind}: {peak:.2f} GiB, {peak / peaks['fp32']:.2f} of fp32; estimated {estimate:.2f} GiB")


def whole_run(kind: str) -> None:
    """Load, one rollout with its reference pass, two updates, and a checkpoint as the command line writes it."""
    rows, prompt, new = 4, 56, 8
    prompts = [f"{letter}{' go' * (prompt - 1)}" for letter in "abcdefgh"]
    envs = gym.make_vec(
        "TextGen-v0", rows, tokenizer=WEIGHTS_MODEL, prompts=prompts, scorer=_spread, max_new_tokens=new
    )
    nf4.library()
    for module in ("peft", "transformers.models.llama.modeling_llama"):
        importlib.import_module(module)
    libraries = _status("VmRSS")
    agent = PPO(WEIGHTS_MODEL, envs, weights=kind, n_epochs=2, device="cpu", seed=0, **LORA).learn(1)
    with tempfile.TemporaryDirectory() as folder:
        agent.save(Path(folder, "agent"), base=False)
    peak = _status("VmHWM") - libraries
    assert agent.policy.updates == 2 and agent.policy.has_reference
    tokens = rows * (prompt + new)
    print(json.dumps([peak, memory.estimate(agent.policy.lm, tokens, rows * new, tokens).peak / GIB]))


def growth() -> None:
    torch.manual_seed(0)
    words = [f"w{index}" for index in range(62)]
    tokenizer = transformers.BertTokenizer(
        {word: index for index, word in enumerate(["[UNK]", "[PAD]", *words, "[CLS]", "[SEP]", "[MASK]"])}
    )
    model = transformers.LlamaForCausalLM(Shape(2, 32, 64, 2, 2, len(tokenizer), True).config())
    prompts = [" ".join(words[start : start + 1 + start % 7]) for start in range(60)]
    envs = gym.make_vec(
        "TextGen-v0",
        8,
        tokenizer=tokenizer,
        prompts=prompts,
        scorer=_spread,
        max_new_tokens=6,
        stop_tokens=[2],
    )
    agent, marks = PPO(model, envs, trainable_blocks=1, device="cpu", seed=0), [100, 500, 1000, 2000]

    def note(*_: Any) -> bool:
        if agent.policy.updates >= marks[0]:
            print(f"{marks.pop(0)} updates: {1024 * _status('VmRSS'):.1f} MiB")
        return bool(marks)

    agent.learn(10**9, note)


def programs() -> None:
    import openai

    shared = openai.OpenAI(api_key="unused")

    def program(base_url: str, api_key: str) -> float:
        client = shared.with_options(base_url=base_url, api_key=api_key)
        client.chat.completions.create(model="policy", messages=[{"role": "user", "content": "Go"}])
        return 1.0

    limits: dict[str, Any] = {"max_new_tokens": 1, "max_total_tokens": 64}
    envs = gym.make_vec("TextGen-Program-v0", 256, tokenizer=TOKENIZER, program=program, **limits)
    paid = 0.0
    for done in range(256, 10_241, 256):
        envs.reset(options={"lockstep": True})
        running = sum(thread.name == "textenv-program" for thread in threading.enumerate())
        paid += envs.step([100] * 256)[1].sum()
        if done % 2048 == 0:
            print(
                f"{paid:,.0f} of {done:,} episodes paid, {running} at once: {1024 * _status('VmRSS'):.1f} MiB"
            )
    envs.close()


def read_prompts(suffix: str) -> None:
    header, row = {
        "csv": ("prompt,number\n", "{},{}\n"),
        "jsonl": ("", '{{"prompt": "{}", "number": {}}}\n'),
    }[suffix]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"prompts.{suffix}")
        with path.open("w", encoding="utf-8") as file:
            file.write(header)
            file.writelines(row.format(f"Tell me a story about the number {n:07}", n) for n in range(10**6))
        libraries = _status("VmRSS")
        start = time.perf_counter()
        prompts = load_prompts(path)
        seconds = time.perf_counter() - start
    print(f"{len(prompts):,} prompts: {seconds:.0f} s, {1024 * (_status('VmHWM') - libraries):.0f} MiB")


def _spread(completion_ids: list[list[int]]) -> list[float]:
    return [sum(ids) % 5 for ids in completion_ids]


def _status(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) / 2**20


if __name__ == "__main__":
    commands: dict[str, Any] = {"formula": large_models, "measure": measure, "one": one, "growth": growth}
    commands |= {"weights": low_precision_weights, "whole-run": whole_run}
    commands |= {"prompts": read_prompts, "programs": programs}
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](*sys.argv[2:])
