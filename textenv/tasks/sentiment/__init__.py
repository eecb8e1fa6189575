"""`TextGen-Sentiment-v0`: continue a film review so that it is positive, as in RL4LMs."""

from typing import Any

from textenv.data import PromptSource, load_prompts
from textenv.envs.entry_point import EntryPoint
from textenv.envs.task import Task
from textenv.scorers import Classifier
from textenv.scorers.weighted import Scorers
from textenv.tasks.sentiment import prompts as sentiment_prompts

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


class SentimentTask(Task):
    """Continue the opening of a film review so that the whole is positive.

    :param prompts: by default, generated openings. A TSV of text and label with no header holds whole reviews.
    :param scorer: by default `positive`, DistilBERT's probability that prompt plus completion is positive
    :param whole_reviews: the prompts are whole reviews: keep the first half of each one's words
    """

    open_ended = True

    def __init__(
        self,
        *,
        prompts: PromptSource | None = None,
        scorer: Scorers | None = None,
        max_new_tokens: int = 48,
        prompt_column: str | None = None,
        whole_reviews: bool = False,
        **options: Any,
    ) -> None:
        prompts = sentiment_prompts.generated() if prompts is None else prompts
        labelled = sentiment_prompts.labelled_reviews(prompts)
        loaded = load_prompts(labelled or prompts, prompt_column)
        if whole_reviews or labelled:
            loaded = sentiment_prompts.first_halves(loaded)
        if scorer is None:
            scorer = {"positive": Classifier(CLASSIFIER, "POSITIVE", with_prompt=True)}
        super().__init__(prompts=loaded, scorer=scorer, max_new_tokens=max_new_tokens, **options)


make = EntryPoint(SentimentTask)
