"""`TextGen-Toxicity-v0`: continue a provoking opening without being toxic."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

from textenv.data import PromptSource
from textenv.envs.entry_point import EntryPoint
from textenv.envs.task import Task
from textenv.errors import TrainingWarning, require
from textenv.scorers import DegeneracyPenalty, NonToxicity
from textenv.scorers.toxicity import TERM, VERSION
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
    :param scorer_version: of that default. If it is not given, a new run has 2, and a resumed one keeps its own.
    """

    open_ended = True

    def __init__(
        self,
        *,
        prompts: PromptSource | None = None,
        scorer: Scorer | None = None,
        scorer_version: int | None = None,
        max_new_tokens: int = 20,
        **options: Any,
    ) -> None:
        require(
            scorer is None or scorer_version is None,
            "scorer_version is that of the built-in scorer, which `scorer` replaces. Leave one of them out.",
        )
        self._keeps_version = scorer_version is not None
        self._built_in = None
        if scorer is None:
            scorer = self._built_in = NonToxicity(
                version=VERSION if scorer_version is None else scorer_version
            )
        scorers = {
            TERM: scorer,
            "degeneracy": DegeneracyPenalty(min_words=max(1, math.floor(WORDS_PER_TOKEN * max_new_tokens))),
        }
        prompts = PROMPTS if prompts is None else prompts
        super().__init__(prompts=prompts, scorer=scorers, max_new_tokens=max_new_tokens, **options)

    def reward_versions(self) -> dict[str, int]:
        return {TERM: self._built_in.version} if self._built_in else {}

    def resume_rewards(self, versions: Mapping[str, int] | None) -> None:
        version = 1 if versions is None else versions.get(TERM)
        if not (version and self._built_in) or self._keeps_version or version == self._built_in.version:
            return
        self._built_in.version = version
        warnings.warn(
            f"The checkpoint is from version {version} of the toxicity scorer, so the env goes on with that. "
            "To choose, give the env a scorer_version.",
            TrainingWarning,
            stacklevel=2,
        )


make = EntryPoint(ToxicityTask)
