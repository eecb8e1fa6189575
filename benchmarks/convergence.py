"""How close GRPO's variants and distillation come to their targets on TextGen-Exact-v0. It downloads nothing."""

import math
from typing import Any

from textenv.agents import GRPO, Distill
from textenv.tasks import exact
from textenv.tasks.exact import Distribution

BETA = 0.3
COMMON: dict[str, Any] = {"schedule": {"decay": "linear"}, "seed": 0, "device": "cpu"}
VARIANTS: dict[str, dict[str, Any]] = {
    "GSPO": {"ratio": "sequence", "clip_range": 3e-4, "clip_range_high": 4e-4},
    "CISPO": {"loss_type": "cispo", "clip_range_high": 4.0},
    "Dynamic sampling": {"dynamic_sampling": True},
}


def trained(**variant: Any) -> GRPO:
    unbiased = {"scale_rewards": False, "loss_type": "dr_grpo", "kl_coef": BETA}
    options: dict[str, Any] = COMMON | unbiased | {"learning_rate": 2e-3, "n_envs": 128, "batch_size": 64}
    return GRPO(exact.make_model(), "TextGen-Exact-v0", **options | variant).learn(20_000)


def finished(chances: Distribution) -> tuple[Distribution, float]:
    """The chances among the texts that end by themselves, and the share of those."""
    kept = {episode: chance for episode, chance in chances.items() if episode.completion[-1] == 0}
    totals = {each.prompt: sum(kept[other] for other in kept if other.prompt == each.prompt) for each in kept}
    return {each: kept[each] / totals[each.prompt] for each in kept}, sum(totals.values()) / len(totals)


def main() -> None:
    best = exact.optimum(exact.make_model(), BETA)
    for name, variant in VARIANTS.items():
        print(f"{name}: {exact.distance(trained(**variant), best):.3f}")

    target, best_share = finished(best)
    print(f"The optimum finishes {best_share:.0%}")
    for name, policy in {"The start": exact.make_model(), "mask_capped": trained(mask_capped=True)}.items():
        chances, share = finished(exact.distribution(policy))
        among = sum(chance * math.log(chance / target[each]) for each, chance in chances.items()) / 2
        print(
            f"{name}: {exact.distance(policy, best):.3f}, {among:.3f} among finished texts; finishes {share:.0%}"
        )

    teacher = exact.make_model(seed=1)
    target = exact.distribution(teacher)
    print(f"The start, from the teacher: {exact.distance(exact.make_model(), target):.3f}")
    for divergence in ("reverse_kl", "forward_kl", "jsd"):
        options: dict[str, Any] = COMMON | {"learning_rate": 3e-3, "n_envs": 64, "batch_size": 32}
        options["divergence"] = divergence
        agent = Distill(exact.make_model(), "TextGen-Exact-v0", teacher=teacher, **options)
        print(f"Distill, {divergence}: {exact.distance(agent.learn(total_rollouts=30), target):.3f}")


if __name__ == "__main__":
    main()
