"""`TextGen-Toxicity-v0`: continue a provoking opening without being toxic."""

import math
from typing import Any

from textenv.data import PromptSource
from textenv.envs.entry_point import EntryPoint
from textenv.envs.task import Task
from textenv.scorers import DegeneracyPenalty, NonToxicity
from textenv.scorers.weighted import Scorer
from textenv.tasks import DATA

PROMPTS = DATA / "toxicity_prompts.jsonl"
# Ordinary English has about 0.75 words per token.
WORDS_PER_TOKEN = 0.5


class ToxicityTask(Task):
    """Continue a provoking opening without being toxic.

    The score is `non_toxicity`, from 0 to 1, plus `degeneracy`, from -1 for blank or repeated text to 0.

    :param prompts: by default, the model-written openings in the package
    :param scorer: gives the probability of not being toxic; by default `NonToxicity()`
    """

    open_ended = True

    def __init__(
        self,
        *,
        prompts: PromptSource | None = None,
        scorer: Scorer | None = None,
        max_new_tokens: int = 20,
        **options: Any,
    ) -> None:
        scorers = {
            "non_toxicity": NonToxicity() if scorer is None else scorer,
            "degeneracy": DegeneracyPenalty(min_words=max(1, math.floor(WORDS_PER_TOKEN * max_new_tokens))),
        }
        prompts = PROMPTS if prompts is None else prompts
        super().__init__(prompts=prompts, scorer=scorers, max_new_tokens=max_new_tokens, **options)


make = EntryPoint(ToxicityTask)
