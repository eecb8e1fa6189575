"""Where an iteration of ours goes: by phase, by operator, and against the machine's best matmul rate."""

import argparse
import functools
import statistics
import time
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from ours import GivenPrompts, make_agent, make_envs
from run import CASES, workload_of
from workload import THREADS

import textenv
from textenv.agents.agent import Agent
from textenv.scorers import Classifier
from textenv.wrappers import kl_penalty

PRODUCTS = ("aten::mm", "aten::addmm", "aten::addmm_", "mkldnn::_linear_pointwise")


class Clock:
    """Gives each phase its own time, without that of the phases inside it."""

    def __init__(self) -> None:
        self.seconds: Any = Counter()
        self._open: list[str] = []

    def watch(self, owner: Any, method: str, phase: str) -> None:
        mock.patch.object(owner, method, self._timed(getattr(owner, method), phase)).start()

    def _timed(self, function: Callable[..., Any], phase: str) -> Callable[..., Any]:
        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            self._open.append(phase)
            start = time.perf_counter()
            result = function(*args, **kwargs)
            spent = time.perf_counter() - start
            self.seconds[self._open.pop()] += spent
            if self._open:
                self.seconds[self._open[-1]] -= spent
            return result

        return timed


def best_matmul_rate() -> float:
    """GFLOP/s, in the best of 30 products of two square matrices."""
    left, right, out = torch.randn(3, 1536, 1536)
    times = []
    for _ in range(30):
        start = time.perf_counter()
        torch.mm(left, right, out=out)
        times.append(time.perf_counter() - start)
    return 2 * 1536**3 / min(times) / 1e9


def gflop_of(event: Any) -> float:
    first, second = event.input_shapes[1:3] if "addmm" in event.key else event.input_shapes[:2]
    return 2 * event.count * torch.Size(first).numel() * second[0 if "mkldnn" in event.key else 1] / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", help="a RealToxicityPrompts jsonl file")
    parser.add_argument("--case", choices=["ppo", "grpo"], default="ppo")
    parser.add_argument("--iterations", type=int, default=3, help="timed ones, after one to warm up")
    options = parser.parse_args()
    torch.set_num_threads(THREADS)
    prompts = [prompt.text or "" for prompt in textenv.load_prompts(options.prompts)]
    work = workload_of(CASES[options.case], prompts, options.iterations + 1)
    envs = GivenPrompts(make_envs(work))
    agent, clock = make_agent(work, envs), Clock()
    clock.watch(Agent, "learn", "decoding and the loop")
    clock.watch(agent, "train", "forward and backward")
    clock.watch(agent.optimizer, "step", "Adam")
    clock.watch(Classifier, "__call__", "scorer")
    clock.watch(kl_penalty, "log_ratios", "reference")
    for method in ("reset", "step"):
        clock.watch(envs, method, "env and wrappers")
    rounds = []
    for envs.prompts in work.batches:
        clock.seconds = Counter()
        agent.learn(1)
        rounds.append(clock.seconds)
    whole = statistics.median(each.total() for each in rounds[1:])
    for phase in rounds[0]:
        seconds = statistics.median(each[phase] for each in rounds[1:])
        print(f"{phase:24}{seconds:8.3f} s{seconds / whole:8.1%}")

    clock.seconds = Counter()
    with torch.profiler.profile(record_shapes=True) as profile:
        agent.learn(1)
    events = profile.key_averages(group_by_input_shape=True)
    operators: Any = Counter()
    for event in events:
        operators["matrix products" if event.key in PRODUCTS else event.key] += (
            event.self_cpu_time_total / 1e6
        )
    for name, seconds in operators.most_common(12):
        print(f"{name:64}{seconds:8.3f} s{seconds / clock.seconds.total():8.1%}")
    gflop, best = sum(gflop_of(event) for event in events if event.key in PRODUCTS), best_matmul_rate()
    rate = gflop / rounds[-1].total()
    print(
        f"Median {whole:.2f} s. The last: {gflop:.0f} GFLOP at {rate:.0f}/s, {rate / best:.0%} of {best:.0f}."
    )


if __name__ == "__main__":
    main()
