"""`TextGen-Shapes-v0`: name the colour of the largest of four shapes in a picture."""

import random
import re
from collections.abc import Sequence
from typing import Any

from textenv.config.options import option
from textenv.core.extras import import_extra
from textenv.data import Prompt, PromptSource, load_prompts
from textenv.envs.task import Task
from textenv.lm.loading import TokenizerSource
from textenv.scorers.text import Text, as_text
from textenv.scorers.weighted import ScorerWeights, WeightedScorers

__all__ = ["correct", "shape_rows"]

COLOURS = ("red", "green", "blue", "yellow")
QUESTION = "What color is the largest shape? Answer with one word."
SIDE = 256


class ShapesTask(Task):
    """Name the colour of the largest of four shapes. Every picture has all four colours, so guessing wins 25%.

    :param prompts: rows of `prompt`, `image` and `answer`; by default 128 drawn for training and 160 for testing
    :param scorer: by default `correct`: 1 if the completion's first word is the answer, and else 0
    """

    tokenizer: TokenizerSource = option("HuggingFaceTB/SmolVLM-256M-Instruct")
    max_new_tokens: int = option(1)

    def _load_prompts(self, source: PromptSource | None, column: str | None) -> list[Prompt]:
        if source is None:
            source = shape_rows(128, "train") + shape_rows(160, "test")
        return load_prompts(source, column)

    def _build_scorers(self, weights: ScorerWeights | None) -> WeightedScorers:
        return WeightedScorers(correct if self.scorer is None else self.scorer, weights)


def correct(completions: Sequence[Text], answer: Sequence[str]) -> list[float]:
    """Pays 1 if a completion's first word is the answer."""
    words = [re.findall(r"\w+", as_text(each).lower())[:1] for each in completions]
    return [float(first == [right.lower()]) for first, right in zip(words, answer, strict=True)]


def shape_rows(count: int, split: str) -> list[dict[str, Any]]:
    """Draws pictures, other ones for each `split`. The colours take turns at being the answer."""
    generator = random.Random(split)
    answers = [COLOURS[index % len(COLOURS)] for index in range(count)]
    return [
        {"prompt": QUESTION, "image": _draw(answer, generator), "answer": answer, "split": split}
        for answer in answers
    ]


def _draw(largest: str, generator: random.Random) -> Any:
    """Puts a square or a circle of each colour in a quarter of its own."""
    picture = import_extra("PIL.Image", "'textenv[images]'", "TextGen-Shapes-v0").new(
        "RGB", (SIDE, SIDE), "white"
    )
    pen = import_extra("PIL.ImageDraw", "'textenv[images]'", "TextGen-Shapes-v0").Draw(picture)
    for quarter, colour in enumerate(generator.sample(COLOURS, len(COLOURS))):
        x, y = (SIDE // 4 + SIDE // 2 * half + generator.randint(-12, 12) for half in divmod(quarter, 2))
        radius = generator.randint(42, 49) if colour == largest else generator.randint(18, 27)
        draw = generator.choice([pen.ellipse, pen.rectangle])
        draw([x - radius, y - radius, x + radius, y + radius], fill=colour)
    return picture
