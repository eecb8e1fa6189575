"""Runs `textenv check-algorithm` on right algorithms, and on planted mistakes. It downloads nothing.

    python benchmarks/check_algorithm.py GROUP|NAME... [--seeds 0 1 2 3 4]

The groups are right, declared, planted and others. A mistake gets every task on seed 0, and its own on the rest.
"""

import argparse
import re
import runpy
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from textenv.agents import A2C, GRPO, PPO, RLOO, Agent, Outputs, PolicyGradient, Quark, Rollout, losses
from textenv.agents.stock import stock_agent
from textenv.checking import ROLLOUTS, TASKS, AlgorithmCheck
from textenv.core.transcript import Transcript

ROOT = Path(__file__).parents[1]


def manuals_reinforce() -> type[Agent]:
    page = (ROOT / "docs/guides/writing-an-algorithm.md").read_text(encoding="utf-8")
    names: dict[str, Any] = {}
    exec(page.split("```python\n")[1].partition("```")[0], names)
    return names["Reinforce"]


class Plain(PolicyGradient):
    """REINFORCE with returns from each token on. It is right, and most mistakes change one of its lines."""

    def advantages(self, rollout: Rollout) -> torch.Tensor:
        returns = self.returns(rollout)
        return returns - (returns * rollout.mask).sum(0) / rollout.mask.sum(0).clamp(min=1)

    def returns(self, rollout: Rollout) -> torch.Tensor:
        return losses.returns_to_go(rollout.rewards)

    def loss(self, batch: Rollout, now: Outputs) -> torch.Tensor:
        return -batch.advantages * now.ratio


class KLTwice(Plain):
    def returns(self, rollout: Rollout) -> torch.Tensor:
        return losses.returns_to_go(rollout.rewards + rollout.kl_rewards)


class K3InLoss(Plain):
    def returns(self, rollout: Rollout) -> torch.Tensor:
        rollout.extras["reference"] = rollout.log_probs + rollout.kl_rewards / self.source.env.kl_coef
        return losses.returns_to_go(rollout.rewards - rollout.kl_rewards)

    def loss(self, batch: Rollout, now: Outputs) -> torch.Tensor:
        log_ratio = batch.extras["reference"] - now.log_probs
        return super().loss(batch, now) + self.source.env.kl_coef * (log_ratio.exp() - log_ratio - 1)


class MeanOverOwnTokens(RLOO):
    def token_weights(self, batch: Rollout) -> torch.Tensor:
        return losses.episode_mean_weights(batch.mask)


class LastRewardOnly(Plain):
    def returns(self, rollout: Rollout) -> torch.Tensor:
        last = torch.tensor([[episode.rewards[-1]] for episode in rollout.episodes])
        return last + losses.returns_to_go(rollout.kl_rewards)


class CappedScoreZero(Plain):
    def returns(self, rollout: Rollout) -> torch.Tensor:
        capped = torch.tensor([[info["finish_reason"] == "length"] for info in rollout.infos])
        return losses.returns_to_go(torch.where(capped, rollout.kl_rewards, rollout.rewards))


class TrainsOnSkipped(Plain):
    def train(self, rollout: Rollout) -> None:
        lengths = torch.tensor([[len(episode)] for episode in rollout.episodes])
        super().train(rollout.replace(mask=torch.arange(rollout.mask.shape[1]) < lengths))


class CreditWithinSegment(Plain):
    def returns(self, rollout: Rollout) -> torch.Tensor:
        sizes = [len(each.actions) for each in rollout.transcripts]
        parts = torch.cat(
            [row[: len(each)] for row, each in zip(rollout.rewards, rollout.episodes, strict=True)]
        )
        return rollout.padded(torch.cat([losses.returns_to_go(part[None])[0] for part in parts.split(sizes)]))


class CentersInLoss(Plain):
    def loss(self, batch: Rollout, now: Outputs) -> torch.Tensor:
        return -(batch.advantages - batch.advantages[batch.mask].mean()) * now.ratio


class PPOMeanOverOwnTokens(PPO):
    def token_weights(self, batch: Rollout) -> torch.Tensor:
        return losses.episode_mean_weights(batch.mask)


class BootstrapsAtBudget(A2C):
    def advantages(self, rollout: Rollout) -> torch.Tensor:
        capped = torch.tensor([info["finish_reason"] == "length" for info in rollout.infos])
        last = rollout.values[range(len(rollout)), [len(each) - 1 for each in rollout.episodes]]
        return super().advantages(rollout.replace(final_values=capped * last))


class LengthPenalty(Plain):
    def returns(self, rollout: Rollout) -> torch.Tensor:
        return losses.returns_to_go(rollout.rewards - 0.1 * rollout.mask)


class ClipsRewards(Plain):
    def returns(self, rollout: Rollout) -> torch.Tensor:
        return losses.returns_to_go((rollout.rewards - rollout.kl_rewards).clamp(0, 1) + rollout.kl_rewards)


class OffByOne(Plain):
    def returns(self, rollout: Rollout) -> torch.Tensor:
        return super().returns(rollout).roll(1, 1)


class UndeclaredScaling(RLOO):
    def advantages(self, rollout: Rollout) -> torch.Tensor:
        return super().advantages(
            rollout.replace(task_returns=rollout.task_returns / (rollout.task_returns.std() + 1e-6))
        )


class CountsEachSegment(Plain):
    def token_weights(self, batch: Rollout) -> torch.Tensor:
        return super().token_weights(batch) * torch.tensor(
            [[len(each.transcripts)] for each in batch.episodes]
        )


class JoinsSegments(Plain):
    def train(self, rollout: Rollout) -> None:
        for episode in rollout.episodes:
            episode.transcripts = [Transcript(episode.ids, episode.actions)]
        super().train(rollout)


class WrongDeclaration(GRPO):
    aim = Agent.aim


class Case(NamedTuple):
    """A mistake has a `task` that must fail, with a note that matches `explanation`."""

    algorithm: type[Agent]
    options: dict[str, Any] = {}  # noqa: RUF012
    task: str = ""
    explanation: str = ""


GROUPS = {
    "right": {
        "PPO": Case(PPO),
        "A2C": Case(A2C),
        "RLOO": Case(RLOO),
        "DrGRPO": Case(GRPO, {"scale_rewards": False, "loss_type": "dr_grpo"}),
        "sb3:PPO": Case(stock_agent("PPO")),
        "Reinforce": Case(manuals_reinforce()),
    },
    "declared": {
        "GRPO": Case(GRPO),
        "ScaledGRPO": Case(GRPO, {"loss_type": "dr_grpo"}),
        "Quark": Case(Quark),
        "SoftQ": Case(runpy.run_path(str(ROOT / "examples/off_policy.py"))["SoftQ"]),
        "Plain": Case(Plain),
    },
    "planted": {
        "KLTwice": Case(KLTwice, {}, "kl", r"kl_coef were 0\.[56]\d, not 0\.3"),
        "EntropyBonus": Case(A2C, {"ent_coef": 0.3}, "kl", r"entropy bonus of 0\.[23]"),
        "CappedScoreZero": Case(CappedScoreZero, {}, "budget", "runs into the token budget"),
        "TrainsOnSkipped": Case(TrainsOnSkipped, {}, "skipped", "skipped episodes were trained on"),
        "LastRewardOnly": Case(LastRewardOnly, {}, "credit", r"mid-episode counted -?0\.[0-2] times"),
        "MeanOverOwnTokens": Case(MeanOverOwnTokens, {}, "length", "so short ones count more"),
        "CreditWithinSegment": Case(CreditWithinSegment, {}, "segments", r"got 1?\d% of .* later segment"),
        "CentersInLoss": Case(CentersInLoss, {}, "micro-batches", "another policy with micro_batch_size"),
    },
    "others": {
        "K3InLoss": Case(K3InLoss, {}, "kl", "k3"),
        "UndeclaredScaling": Case(UndeclaredScaling, {}, "kl", r"kl_coef were 0\.[01]"),
        "WrongDeclaration": Case(WrongDeclaration, {}, "kl", r"kl_coef were 0\.[01]"),
        "ClipsRewards": Case(ClipsRewards, {}, "kl", "clipped"),
        "BootstrapsAtBudget": Case(BootstrapsAtBudget, {}, "budget", "token budget"),
        "MaskCapped": Case(RLOO, {"mask_capped": True}, "budget", "were left out"),
        "OffByOne": Case(OffByOne, {}, "credit", "reward"),
        "LengthPenalty": Case(LengthPenalty, {}, "length", "towards short answers"),
        "PPOMeanOverOwnTokens": Case(PPOMeanOverOwnTokens, {}, "length", "so short ones count more"),
        "Discount": Case(A2C, {"gamma": 0.85}, "length", "short answers"),
        "CountsEachSegment": Case(CountsEachSegment, {}, "segments", "number of segments"),
        "JoinsSegments": Case(JoinsSegments, {}, "segments", "transcripts"),
    },
}


def run(name: str, case: Case, seed: int) -> None:
    start = time.process_time()
    tasks = [case.task] if case.task and seed else TASKS
    findings = list(AlgorithmCheck(case.algorithm, case.options, seed, ROLLOUTS).run(tasks))
    if case.task:
        own = findings[tasks.index(case.task)]
        verdict = (
            "MISSED" if not own.failed else "caught" if re.search(case.explanation, own.note) else "MISREAD"
        )
    else:
        verdict = "FAILED" if any(each.failed for each in findings) else "passed"
    print(f"{name}, seed {seed}: {verdict} in {time.process_time() - start:.0f} s of CPU")
    print("".join(f"  {each}\n" for each in findings), end="", flush=True)


def main() -> None:
    cases = {name: case for group in GROUPS.values() for name, case in group.items()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=[*GROUPS, *cases], metavar="GROUP|NAME")
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    arguments = parser.parse_args()
    for given in arguments.names:
        for name in GROUPS.get(given, [given]):
            for seed in arguments.seeds:
                run(name, cases[name], seed)


if __name__ == "__main__":
    main()
