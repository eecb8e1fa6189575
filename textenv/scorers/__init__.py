"""Text in, numbers out: `scorer(prompts=, completions=, completion_ids=, **columns)`, higher is better."""

from textenv.scorers.classifier import Classifier
from textenv.scorers.elo import EloTournament, FixedOpponent
from textenv.scorers.imitation import Imitation
from textenv.scorers.judge import Judge
from textenv.scorers.length import DegeneracyPenalty, Length, OverlongPenalty, Repetition
from textenv.scorers.overlap import Bleu, Chrf, Meteor, Rouge
from textenv.scorers.remote import HTTPScorer
from textenv.scorers.toxicity import NonToxicity
from textenv.scorers.weighted import SKIPPED
from textenv.scorers.writers import Cached, Endpoint, LocalModel

__all__ = [
    "SKIPPED",
    "Bleu",
    "Cached",
    "Chrf",
    "Classifier",
    "DegeneracyPenalty",
    "EloTournament",
    "Endpoint",
    "FixedOpponent",
    "HTTPScorer",
    "Imitation",
    "Judge",
    "Length",
    "LocalModel",
    "Meteor",
    "NonToxicity",
    "OverlongPenalty",
    "Repetition",
    "Rouge",
]
