"""Rewards from a judge's verdicts: a tournament within a batch, or a match against a fixed text."""

import hashlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from textenv.config.options import Group, option
from textenv.errors import TrainingWarning, require
from textenv.scorers.judge import DEFAULT_MODEL, JudgeSource, as_judge
from textenv.scorers.text import Text, as_text

# A lead of this many points means odds of ten to one.
SCALE = 400
# Ratings that lie closer together than this share of `k` differ by rounding alone.
NEGLIGIBLE = 1e-5
_NO_RIVALS = (
    "No tournament: a completion with no rival gets 0. Train with GRPO or RLOO, set by_prompt=False on an env "
    "with several rows in lockstep, or score against a fixed text with FixedOpponent."
)

Match = tuple[int, int]


@dataclass(eq=False, repr=False)
class EloTournament(Group):
    """Each completion's Elo rating among the others of the batch, standardised within its tournament.

    Ratings average 0 however good the texts are, so they show no progress: a win rate does.

    :param judge: a `Judge`, a dict of its options, or a model for one
    :param by_prompt: hold a tournament for each prompt. If not, the whole batch plays in one.
    :param rounds: opponents for each player, at most: no two meet twice
    :param k: the most that one match moves a rating
    :param seed: varies who meets whom. The same batch and seed always give the same matches.
    """

    judge: JudgeSource = DEFAULT_MODEL
    _: KW_ONLY
    by_prompt: bool = True
    rounds: int = option(8, ge=1)
    k: float = option(16.0, gt=0, le=SCALE)
    seed: int = 0

    training = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.judge = as_judge(self.judge)

    def __call__(self, completions: Sequence[Text], prompts: Sequence[Text] | None = None) -> list[float]:
        if not self.training:  # An evaluation has its own opponent, so no tournament is played.
            return [0.0] * len(completions)
        texts = [as_text(completion) for completion in completions]
        contexts = [""] * len(texts) if prompts is None else [as_text(prompt) for prompt in prompts]
        # Players are rows, not texts, so duplicates each keep their place.
        tournaments: dict[str, list[int]] = {}
        for row, context in enumerate(contexts):
            tournaments.setdefault(context if self.by_prompt else "", []).append(row)
        if 0 < len(texts) == len(tournaments):
            warnings.warn(_NO_RIVALS, TrainingWarning, stacklevel=2)

        # Drawn from the batch itself, so a resumed run needs no saved state to go on alike.
        digest = hashlib.sha256(ascii((self.seed, texts)).encode()).digest()
        random = np.random.default_rng(list(digest))
        seatings = [random.permutation(rows).tolist() for rows in tournaments.values()]
        matches = [match for players in seatings for match in round_robin(players, self.rounds)]
        results = as_judge(self.judge).compare(
            [texts[first] for first, _ in matches],
            [texts[second] for _, second in matches],
            [contexts[first] for first, _ in matches],
            [contexts[second] for _, second in matches],
        )
        ratings = rate(len(texts), matches, results, self.k)
        for rows in tournaments.values():
            std = ratings[rows].std(ddof=1) if len(rows) > 1 else 0.0
            ratings[rows] = (ratings[rows] - ratings[rows].mean()) / std if std > NEGLIGIBLE * self.k else 0
        return ratings.tolist()


class FixedOpponent:
    """The probability that a completion beats one fixed text. It needs no batch.

    :param judge: a `Judge`, a dict of its options, or a model for one
    :param opponent: the text to beat
    """

    def __init__(self, judge: JudgeSource, opponent: str) -> None:
        is_text = isinstance(opponent, str) and opponent.strip()
        require(is_text, f"The opponent must be text, not {opponent!r}.")
        self.judge = as_judge(judge)
        self.opponent = opponent

    def __call__(self, completions: Sequence[Text], prompts: Sequence[Text] | None = None) -> list[float]:
        return self.judge.compare(completions, [self.opponent] * len(completions), prompts)


def round_robin(players: Sequence[int], rounds: int) -> Iterator[Match]:
    """Yields the first `rounds` rounds of the circle method. With an odd number of players, one sits out."""
    seats: list[int | None] = [*players, *([None] if len(players) % 2 else [])]
    for _ in range(min(rounds, len(seats) - 1)):
        facing = zip(seats[: len(seats) // 2], reversed(seats), strict=False)
        yield from ((a, b) for a, b in facing if a is not None and b is not None)
        seats.insert(1, seats.pop())


def rate(players: int, matches: Sequence[Match], results: Sequence[float], k: float) -> np.ndarray:
    """Returns the points gained over `matches`, in order. A result is the first player's share of the win."""
    ratings = np.zeros(players)
    for (first, second), result in zip(matches, results, strict=True):
        expected = 1 / (1 + 10 ** ((ratings[second] - ratings[first]) / SCALE))
        ratings[[first, second]] += k * (result - expected) * np.array([1, -1])
    return ratings
