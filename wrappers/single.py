"""The wrappers for a single env."""

from textenv.wrappers.endings import EndingWrapper
from textenv.wrappers.kl_penalty import KLCharge
from textenv.wrappers.scoring import Scoring


class Score(Scoring, EndingWrapper):
    __doc__ = Scoring.__doc__


class KLPenalty(KLCharge, EndingWrapper):
    __doc__ = KLCharge.__doc__
