"""Explains a miss, by finding the known mistake, and its size, that leads to the policy that was learned."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from textenv.agents.aim import AllEpisodes
from textenv.agents.losses import returns_to_go
from textenv.checking.tree import Aim, Tree

# A mistake explains a miss if it leaves no more than this share of it, and a run's noise in nats.
UNEXPLAINED = 0.08
NOISE = 0.005
# If none does, the closest is named, unless it leaves more than this share.
MOST_UNEXPLAINED = 0.2


class Mistake(NamedTuple):
    """A change of an algorithm's aim, whose size lies between `low` and `high`.

    :param task: the one that is made to expose it
    :param words: a format for the size, which is `size`, and for `kl_coef`
    """

    task: str
    words: str
    low: float
    high: float
    advantages: Callable[[Aim, float, AllEpisodes], torch.Tensor]


def _rewards(change: Callable[[AllEpisodes, float], torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Makes a mistake that gives the algorithm other rewards."""
    return lambda aim, size, episodes: aim(replace(episodes, rewards=change(episodes, size)))


def _weighted(
    task: str, words: str, weights: Callable[[AllEpisodes], torch.Tensor], low: float = -3
) -> list[Mistake]:
    """Makes the mistake of weighting episodes. Its effect depends on the baseline, so there is one for each."""

    def by_episode(aim: Aim, size: float, episodes: AllEpisodes) -> torch.Tensor:
        return episodes.centered(aim(episodes)) * weights(episodes)[:, None] ** size

    def by_token(_: Aim, size: float, episodes: AllEpisodes) -> torch.Tensor:
        returns = episodes.rewards.sum(1, keepdim=True) + returns_to_go(episodes.kl_rewards)
        return episodes.centered(returns) * weights(episodes)[:, None] ** size

    return [Mistake(task, words, low, 3, each) for each in (by_episode, by_token)]


def _discounted(places: Callable[[AllEpisodes], torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Makes a mistake that shrinks a reward's credit for each of `places` that it lies ahead."""

    def advantages(_: Aim, size: float, episodes: AllEpisodes) -> torch.Tensor:
        ahead = places(episodes)[:, None] - places(episodes)[:, :, None]
        factors = (size ** ahead.clamp(min=0)).triu()
        return (factors * (episodes.rewards + episodes.kl_rewards)[:, None]).sum(2)

    return advantages


def _kl_in_loss(_: Aim, size: float, episodes: AllEpisodes) -> torch.Tensor:
    pull = (episodes.reference_log_probs - episodes.log_probs).exp()
    return episodes.rewards.sum(1, keepdim=True) + size * pull


def _is_last(episodes: AllEpisodes) -> torch.Tensor:
    return returns_to_go(episodes.mask) == 1


_LEFT_OUT = _weighted(
    "budget", "episodes that run into the token budget were left out", lambda e: 1.0 * ~e.capped, low=0.3
)
MISTAKES = [
    Mistake(
        "kl",
        "kl_coef were {size:.2f}, not {kl_coef:g}",
        0.001,
        2,
        lambda aim, size, episodes: aim(replace(episodes, kl_coef=size)),
    ),
    Mistake(
        "kl", "it had an entropy bonus of {size:.2f}", -0.2, 1, lambda aim, x, e: aim(e) - x * e.log_probs
    ),
    Mistake(
        "kl",
        "its reward had an entropy bonus of {size:.2f}",
        -0.2,
        1,
        _rewards(lambda e, x: e.rewards - x * e.log_probs),
    ),
    Mistake("kl", "the reward were multiplied by {size:z.1f}", -8, 0.5, _rewards(lambda e, x: e.rewards * x)),
    Mistake(
        "kl",
        "the reference's log-probs were multiplied by {size:z.1f}",
        -1,
        4,
        lambda aim, size, e: aim(replace(e, reference_log_probs=e.reference_log_probs * size)),
    ),
    Mistake(
        "kl", "its KL term were {size:.2f} KL(reference || policy), as k3 in a loss is", 0.01, 1, _kl_in_loss
    ),
    Mistake(
        "kl",
        "rewards were clipped at {size:z.1f} from below",
        -1,
        1,
        _rewards(lambda e, x: e.rewards.clamp(min=x) * (e.rewards != 0)),
    ),
    Mistake(
        "budget",
        "an episode that runs into the token budget were paid {size:+.2f}",
        -2,
        2,
        _rewards(lambda e, x: e.rewards + x * _is_last(e) * e.capped[:, None]),
    ),
    Mistake(
        "budget",
        "an episode that runs into the token budget got {size:z.1f} times its reward",
        0,
        3,
        _rewards(lambda e, x: e.rewards * x ** e.capped[:, None]),
    ),
    *_LEFT_OUT,
    Mistake(
        "skipped",
        "skipped episodes were trained on, with a reward that ignores the answer",
        0.5,
        1.5,
        _rewards(lambda e, x: e.rewards * (1 - x * e.skip_chances[:, None])),
    ),
    Mistake(
        "credit",
        "rewards in mid-episode counted {size:z.1f} times",
        -1,
        3,
        _rewards(lambda e, x: e.rewards * x ** ~_is_last(e)),
    ),
    Mistake(
        "credit",
        "a token got {size:.0%} of the credit for a later turn's reward",
        0,
        1,
        _discounted(lambda e: e.turns),
    ),
    Mistake(
        "length",
        "each token were paid {size:+.2f}, a bias towards {side} answers",
        -1,
        1,
        _rewards(lambda e, x: e.rewards + x * e.mask),
    ),
    *_weighted(
        "length",
        "episodes were weighted by length^{size:z.1f}, so {side} ones count more",
        lambda e: e.mask.sum(1),
    ),
    Mistake(
        "length",
        "gamma were {size:.2f}, which favours early rewards and short answers",
        0.3,
        1,
        _discounted(lambda e: e.mask.cumsum(1)),
    ),
    Mistake(
        "segments",
        "a token got {size:.0%} of the credit for a later segment's reward",
        0,
        1,
        _discounted(lambda e: e.segments),
    ),
    *_weighted(
        "segments",
        "episodes were weighted by (their number of segments)^{size:z.1f}",
        lambda e: e.segments.amax(1) + 1,
    ),
]


def likeliest_first(task: str, seen: Sequence[Mistake]) -> list[Mistake]:
    """Orders the suspects of a miss. Those `seen` on other tasks lead, since one cause is likelier than two."""
    own = [each for each in MISTAKES if each.task == task]
    # Where nearly every episode is capped, leaving those out would fit any policy.
    others = [each for each in MISTAKES if each not in _LEFT_OUT]
    return list(dict.fromkeys([*seen, *own, *others]))


def explain(
    tree: Tree, aim: Aim, policy: torch.Tensor, distance: float, suspects: Sequence[Mistake]
) -> tuple[Mistake, str] | None:
    """Returns the first of `suspects` that explains a miss of `distance`, or the one that comes close, in words."""
    closest, least = None, MOST_UNEXPLAINED * distance
    for mistake in suspects:

        @functools.cache
        def left(size: float, mistake: Mistake = mistake) -> float:
            mistaken = functools.partial(mistake.advantages, aim, size)
            return tree.distance(policy, tree.fixed_point(mistaken, policy))

        size = _least(left, mistake.low, mistake.high)
        if size > mistake.high - 0.01 * (mistake.high - mistake.low):  # The best fit lies beyond its range.
            continue
        words = mistake.words.format(size=size, side="long" if size > 0 else "short", kl_coef=tree.kl_coef)
        if left(size) < NOISE + UNEXPLAINED * distance:
            return mistake, f"Acts as if {words}."
        if left(size) < least:
            closest, least = (mistake, f"Acts roughly as if {words}."), left(size)
    return closest


def _least(function: Callable[[float], float], low: float, high: float) -> float:
    """Searches for the minimum of a function, in steps that halve."""
    best, step = (low + high) / 2, (high - low) / 4
    for _ in range(7):
        best = min((best, best - step, best + step), key=function)
        step /= 2
    return best
