"""Text in, numbers out: `scorer(prompts=, completions=, completion_ids=, **columns)`, higher is better."""

from textenv.scorers.classifier import Classifier
from textenv.scorers.degeneracy import DegeneracyPenalty
from textenv.scorers.toxicity import NonToxicity

__all__ = ["Classifier", "DegeneracyPenalty", "NonToxicity"]
