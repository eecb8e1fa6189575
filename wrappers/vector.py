"""The wrappers for a vector env. Each makes one batched call for all the rows that end in a step."""

from textenv.wrappers.endings import VectorEndingWrapper
from textenv.wrappers.kl_penalty import KLCharge
from textenv.wrappers.scoring import Scoring

__all__ = ["KLPenalty", "Score"]


class Score(Scoring, VectorEndingWrapper):
    __doc__ = Scoring.__doc__


class KLPenalty(KLCharge, VectorEndingWrapper):
    __doc__ = KLCharge.__doc__
