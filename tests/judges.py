"""Judges whose verdicts are known."""

import re

import tiny

from textenv.scorers.judge import Judge

# What a tokenizer needs to read a judge's question, and to answer it.
WORDS = [*tiny.WORDS, "A", "B", "A:", "B:", "Text", "Which", "Answer:"]


class MostA:
    """A writer that answers for the text with more a's, and says A when there is nothing between them."""

    def __init__(self):
        self.calls = []

    def __call__(self, prompts):
        self.calls.append(prompts)
        texts = [re.findall(r"^(?:Text|Review) [AB]: (.*)", prompt, re.M)[-2:] for prompt in prompts]
        return ["A" if a.split().count("a") >= b.split().count("a") else "B" for a, b in texts]

    @property
    def questions(self):
        return [question for call in self.calls for question in call]


def most_a(**options):
    writer = MostA()
    return Judge(writer, **options), writer
