"""`TextGen-Reviews-v0`: write the product review that a judge prefers."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from textenv.config.options import option
from textenv.data import Prompt, PromptSource
from textenv.data.prompts import PRODUCT_COLUMNS, prompt_table, read_prompts
from textenv.data.rows import Source
from textenv.envs.env import EntryPoint
from textenv.envs.task import Task
from textenv.errors import require
from textenv.lm.loading import ModelSource
from textenv.scorers import Classifier, EloTournament, FixedOpponent
from textenv.scorers.judge import DEFAULT_MODEL, Judge, JudgeSource, as_judge
from textenv.scorers.weighted import Scorer, ScorerWeights, WeightedScorers
from textenv.tasks import degeneracy_penalty, packaged, with_default_weights

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NEUTRAL_REVIEW = "it is all right. Some things about it are good, and some are not."
SLOT = "{product}"


class ReviewsTask(Task):
    """Write the product review that a judge prefers.

    The score is `elo`, the review's standardised rating in its batch, plus `degeneracy`, from -1 for blank or
    repeated text to 0. `positive`, a classifier's opinion, has weight 0: it is a check on the judge.

    :param prompts: product names, from the column `product` if there is one; by default generated ones
    :param template: the prompt, where {product} stands for the name
    :param scorer: replaces all three terms, so that no judge and no classifier is loaded
    :param judge: a model, a dict of a Judge's options, or a Judge
    :param criterion: ends the question "Which review is ...?"; by default "more positive"
    :param examples: a file of solved pairs for the judge, with the columns A, B and answer
    :param tournament: "by_prompt", "across_prompts", or "none" where SelfPlay gives the reward
    :param players: rows that are dealt each product for a tournament by prompt. GRPO and RLOO deal their own groups.
    :param rounds: opponents for each review, at most
    :param opponent: a fixed review that each review plays, in place of a tournament
    :param classifier: a model with the label POSITIVE; null leaves the term `positive` out
    """

    open_ended = True
    template: str = option(f"Product: {SLOT}\nReview: I have had this for a month, and")
    criterion: str | None = option(None)
    examples: Source | None = option(None)
    tournament: Literal["by_prompt", "across_prompts", "none"] = option("by_prompt")
    players: int = option(4, ge=2)
    rounds: int = option(8, ge=1)
    opponent: str | None = option(None)
    classifier: ModelSource | None = option(SST2)

    def __init__(self, *, judge: JudgeSource = DEFAULT_MODEL, **options: Any) -> None:
        self._judge_source = judge
        super().__init__(**options)
        if any(isinstance(term, EloTournament) and term.by_prompt for term in self.scorers.scorers.values()):
            self.group_size = self.players

    def _load_prompts(self, source: PromptSource | None, column: str | None) -> list[Prompt]:
        require(SLOT in self.template, f"The template must hold {SLOT}, but is {self.template!r}.")
        table = prompt_table(product_names() if source is None else source, column, PRODUCT_COLUMNS)
        products = read_prompts(table, column or next(iter(table.present(*PRODUCT_COLUMNS)), None))
        return list(map(self._as_prompt, products))

    def _as_prompt(self, product: Prompt) -> Prompt:
        """Puts a name in the template. A chat is a whole prompt already."""
        if product.text is None:
            return product
        name = product.text.strip()
        text = self.template.replace(SLOT, name)
        return replace(product, text=text, fields=product.fields | {"product": name})

    def _build_scorers(self, weights: ScorerWeights | None) -> WeightedScorers:
        given = {"criterion": self.criterion, "examples": self.examples}
        given = {name: value for name, value in given.items() if value is not None}
        if self.scorer is not None:
            require(not (given or self.opponent), "With `scorer`, the judge's options would do nothing.")
            return WeightedScorers(self.scorer, weights)
        source = self._judge_source
        has_own = isinstance(source, Judge) or (isinstance(source, Mapping) and given.keys() & source)
        require(not (given and has_own), f"Set the judge's {' and '.join(given)} in one place only.")
        self.judge = as_judge(source, noun="review", **given)
        terms: dict[str, Scorer] = {}
        if self.opponent is not None:
            terms["match"] = FixedOpponent(self.judge, self.opponent)
        elif self.tournament != "none":
            by_prompt = self.tournament == "by_prompt"
            terms["elo"] = EloTournament(self.judge, by_prompt=by_prompt, rounds=self.rounds)
        terms["degeneracy"] = degeneracy_penalty(self.max_new_tokens)
        if self.classifier is not None:
            terms["positive"] = Classifier(self.classifier, "POSITIVE")
            weights = with_default_weights(weights, {"positive": 0.0})
        return WeightedScorers(terms, weights)


class _ReviewsEntryPoint(EntryPoint):
    def __call__(self, num_envs: int | None = None, render_mode: str | None = None, **options: Any) -> Any:
        chosen = [options.get(name) for name in ("scorer", "opponent", "tournament")]
        if num_envs is None and all(choice is None for choice in chosen):
            options["opponent"] = NEUTRAL_REVIEW
            warnings.warn(
                "A single env cannot form a tournament, so each review plays a fixed, neutral one. "
                "Use gym.make_vec for the tournament, or pass `opponent` to choose that review.",
                stacklevel=3,
            )
        return super().__call__(num_envs, render_mode, **options)


def product_names() -> list[dict[str, str]]:
    """Joins made-up brands and model-written kinds of goods. No kind is in both splits."""
    parts = packaged("products")
    return [
        {"product": f"{brand} {kind}", "split": split}
        for split, kinds in parts["goods"].items()
        for kind in kinds
        for brand in parts["brands"]
    ]


make = _ReviewsEntryPoint(ReviewsTask)
