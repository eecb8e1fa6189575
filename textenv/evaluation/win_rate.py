"""Progress where the reward is relative. Ratings average 0 and a snapshot improves with the policy, so neither
says how good a model is: its win rate against the starting model does.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from textenv.agents.self_play import SelfPlay
from textenv.core.estimates import ByPrompt
from textenv.envs.batch import TextEnvBase
from textenv.envs.stack import AnyEnv, find
from textenv.rollouts.trajectory import Trajectory
from textenv.scorers.elo import EloTournament, FixedOpponent
from textenv.scorers.judge import Judge, outcome
from textenv.scorers.weighted import WeightedScorers
from textenv.wrappers.scoring import ScoreBase

Groups = Sequence[Sequence[Trajectory]]


@dataclass
class Contest:
    """What an env has of judges: the first one, the terms that are relative, and those of weight 0."""

    judge: Judge | None = None
    relative_terms: list[str] = field(default_factory=list)
    checking_terms: list[str] = field(default_factory=list)

    @classmethod
    def taken_from(cls, envs: AnyEnv) -> "Contest":
        """Also stops the tournaments and the self-play of `envs`, which would cost much and show nothing."""
        contest = cls()
        for inner in find(envs, TextEnvBase):
            contest.judge = contest.judge or inner.task.judge
            # A copy, because a training env may play the same task.
            inner.task = copy.copy(inner.task)
            inner.task.scorers = contest._absolute(inner.task.scorers)
        for scoring in find(envs, ScoreBase):
            scoring.scorers = contest._absolute(scoring.scorers)
        for self_play in find(envs, SelfPlay):
            self_play.paused = True
            contest.judge = contest.judge or self_play.judge
            contest.relative_terms += ["self_play"] if self_play.weight else []
        return contest

    def win_rates(self, ours: Groups, theirs: Groups) -> dict[str, ByPrompt]:
        """Of each episode against its counterpart: by the judge, and by each term of weight 0. A draw is half."""
        assert self.judge
        infos, rivals = ([episode.info for group in groups for episode in group] for groups in (ours, theirs))
        verdicts = self.judge.compare(
            [info["completion"] for info in infos],
            [info["completion"] for info in rivals],
            [info["sample"].prompt.content for info in infos],
        )
        wins = {"win_rate": np.array([outcome(verdict) for verdict in verdicts])}
        for name in self.checking_terms:
            own, other = (np.array([info["scores"][name] for info in side]) for side in (infos, rivals))
            is_draw = [a["completion"] == b["completion"] for a, b in zip(infos, rivals, strict=True)]
            wins[f"win_rate/{name}"] = np.where(is_draw, 0.5, (np.sign(own - other) + 1) / 2)
        return {name: ByPrompt.of(values.reshape(len(ours), -1).tolist()) for name, values in wins.items()}

    def _absolute(self, terms: WeightedScorers) -> WeightedScorers:
        kept = {}
        for name, scorer in terms.scorers.items():
            if isinstance(scorer, EloTournament | FixedOpponent):
                self.judge = self.judge or scorer.judge
            if isinstance(scorer, EloTournament):
                self.relative_terms += [name] if terms.weights[name] else []
            else:
                kept[name] = scorer
                self.checking_terms += [] if terms.weights[name] else [name]
        if len(kept) == len(terms.scorers):
            return terms
        return WeightedScorers(kept, {name: terms.weights[name] for name in kept})
