"""Ours and a peer take turns in one process, in bf16. The first round warms up, and is not counted."""

import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from workload import REAL_ANSWERS, REAL_PROMPTS

from on_gpu.shapes import (
    GROUP_SIZE,
    KL_COEF,
    LEARNING_RATE,
    LORA_RANK,
    Bench,
    Finding,
    Skipped,
    Trial,
    mean_id,
    needs,
)
from textenv.agents import GRPO, LoRA

GIB = 2**30
GIB_FOR_LARGE = 22


class Timing(NamedTuple):
    seconds: float
    tokens: int


def clock(device: torch.device) -> float:
    torch.get_device_module(device).synchronize(*[device] if device.type == "cuda" else [])
    return time.perf_counter()


def timed(device: torch.device, work: Callable[[], int]) -> Timing:
    """`work` returns how many tokens it generated."""
    start = clock(device)
    tokens = work()
    return Timing(clock(device) - start, tokens)


def compared(ours: list[Timing], theirs: list[Timing], peer: str) -> list[Finding]:
    seconds = [statistics.median(each.seconds for each in side[1:]) for side in (ours, theirs)]
    tokens = [sum(each.tokens for each in side[1:]) for side in (ours, theirs)]
    return [
        Finding("textenv, seconds", seconds[0]),
        Finding(f"{peer}, seconds", seconds[1]),
        Finding("our tokens over its tokens", tokens[0] / tokens[1]),
        Finding("times as fast", seconds[1] / seconds[0]),
    ]


def decoding(bench: Bench) -> list[Finding]:
    """Text in, text out."""
    sizes, tokenizer = bench.sizes, bench.tokenizer
    prompts = [prompt for prompt in bench.prompts(sizes.episodes // GROUP_SIZE) for _ in range(GROUP_SIZE)]
    envs = bench.envs(GROUP_SIZE, sizes.new_tokens)
    agent = GRPO(bench.model(), envs, weights="bf16", kl_coef=0, device=str(bench.device), seed=0)
    model = bench.model(dtype=torch.bfloat16)

    def our_round() -> int:
        return sum(len(text.split()) for text in agent.generate(prompts, batch_size=len(prompts)))

    def their_round() -> int:
        batch = tokenizer(prompts, return_tensors="pt").to(bench.device)
        ids = model.generate(**batch, do_sample=True, top_k=0, max_new_tokens=sizes.new_tokens)
        texts = tokenizer.batch_decode(ids[:, sizes.prompt_tokens :], skip_special_tokens=True)
        return sum(len(text.split()) for text in texts)

    ours, theirs = [], []
    for _ in range(1 + sizes.timed_rounds):
        ours.append(timed(bench.device, our_round))
        theirs.append(timed(bench.device, their_round))
    return compared(ours, theirs, "generate")


def grpo(bench: Bench, real: bool = False) -> list[Finding]:
    """With LoRA on frozen bf16 weights. TRL runs without vLLM, and without activation checkpointing.

    :param real: with the long and uneven lengths of the case `real`
    """
    needs("trl")
    needs("peft")
    from datasets import Dataset
    from ours import GivenLengths, GivenPrompts
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer
    from trl_grpo import end_at

    sizes = bench.sizes
    rounds = 1 + sizes.timed_rounds
    prompts = bench.prompts(rounds * sizes.episodes // GROUP_SIZE)
    envs = None
    if real:
        asked, answers = (
            [max(2, length // sizes.real_lengths_divisor) for length in lengths]
            for lengths in (REAL_PROMPTS, (2 * REAL_ANSWERS)[: sizes.episodes])
        )
        sizes = sizes._replace(new_tokens=max(answers), micro_batch_size=4)
        envs = GivenPrompts(GivenLengths(bench.envs(sizes.episodes, max(answers), max(asked)), answers, 0))
        envs.prompts = bench.prompts(sizes.episodes // GROUP_SIZE, asked)
        prompts = envs.prompts * rounds
    micro_batch_size = None if real else sizes.micro_batch_size
    agent = bench.grpo(bench.model(), sizes.episodes, micro_batch_size, envs, weights="bf16")
    ours, theirs, lengths = [], [], []

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        lengths.append(sum(map(len, completion_ids)))
        return mean_id(completion_ids)

    class TakingTurns(transformers.TrainerCallback):
        """A `Trainer` owns its loop, so our iteration runs inside it, before each of its own."""

        def on_step_begin(self, *_: Any, **__: Any) -> None:
            ours.append(timed(bench.device, lambda: agent.learn(1).num_timesteps))
            self.start = clock(bench.device)

        def on_step_end(self, *_: Any, **__: Any) -> None:
            theirs.append(Timing(clock(bench.device) - self.start, lengths[-1]))

    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            use_cpu=bench.device.type == "cpu",
            bf16=True,
            activation_checkpointing=False,
            per_device_train_batch_size=sizes.micro_batch_size,
            gradient_accumulation_steps=sizes.episodes // sizes.micro_batch_size,
            num_generations=GROUP_SIZE,
            max_completion_length=sizes.new_tokens,
            beta=KL_COEF,
            learning_rate=LEARNING_RATE,
            shuffle_dataset=False,
            max_steps=rounds,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        # With several GPUs in sight, a `Trainer` would spread itself over all of them.
        config._n_gpu = min(1, config.n_gpu)
        trainer = GRPOTrainer(
            bench.model(dtype=torch.bfloat16),
            reward,
            config,
            Dataset.from_dict({"prompt": prompts}),
            processing_class=bench.tokenizer,
            callbacks=[TakingTurns()],
            peft_config=LoraConfig(r=LORA_RANK, lora_alpha=LoRA().alpha, target_modules="all-linear"),
        )
        trainer.remove_callback(transformers.PrinterCallback)
        if real:
            end_at(trainer.model, answers, 0)
        trainer.train()
    return compared(ours, theirs, "TRL")


def large(bench: Bench, weights: str) -> list[Finding]:
    """One iteration on one group, with LoRA and activation checkpointing."""
    needs("peft")
    if weights == "nf4":
        needs("bitsandbytes")
    is_cuda = bench.device.type == "cuda"
    if is_cuda and torch.cuda.mem_get_info(bench.device)[0] < GIB_FOR_LARGE * GIB:
        raise Skipped(f"it takes {GIB_FOR_LARGE} GiB of free memory")
    model = bench.model(bench.sizes.large, torch.bfloat16)
    agent = bench.grpo(model, GROUP_SIZE, 2, weights=weights, activation_checkpointing=True)
    if is_cuda:
        torch.cuda.reset_peak_memory_stats(bench.device)
    findings = [Finding("seconds", timed(bench.device, lambda: agent.learn(1).num_timesteps).seconds)]
    if is_cuda:
        findings.append(Finding("peak GiB", torch.cuda.max_memory_allocated(bench.device) / GIB))
    return findings


TRIALS: dict[str, Trial] = {
    "decoding": decoding,
    "GRPO": grpo,
    "GRPO, real": functools.partial(grpo, real=True),
    "large, bf16": functools.partial(large, weights="bf16"),
    "large, nf4": functools.partial(large, weights="nf4"),
}
