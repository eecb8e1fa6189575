"""`TextGen-Math-v0`: solve a problem whose final answer is checked."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from textenv.core.stop_rules import Sample
from textenv.data import Prompt, PromptSource, load_prompts
from textenv.envs.entry_point import EntryPoint
from textenv.envs.task import Task
from textenv.errors import require
from textenv.lm.loading import TokenizerSource
from textenv.scorers.weighted import Scorers
from textenv.tasks.math import problems as math_problems
from textenv.tasks.math.answers import correct, expected_answer, final_answer
from textenv.tasks.prompt_columns import with_column

SLOT = "{question}"
PLAIN_TEMPLATE = f"Question: {SLOT}\nAnswer:"


class MathTask(Task):
    """Solve a problem whose answer is a number.

    :param prompts: questions with their answers, as in GSM8K; by default, generated arithmetic
    :param scorer: by default `correct`: 1 if the completion's final answer is the right one, and else 0
    :param stop_strings: by default, the start of another question
    :param answer_column: holds a number, or a solution that ends in `#### number`; by default `answer`
    :param template: the prompt, with `{question}` in it; by default a question line and `Answer:`, or for
        a chat the question alone
    :param chat: make each prompt a user's message
    """

    def __init__(
        self,
        *,
        tokenizer: TokenizerSource = "HuggingFaceTB/SmolLM2-135M-Instruct",
        prompts: PromptSource | None = None,
        scorer: Scorers | None = None,
        max_new_tokens: int = 256,
        prompt_column: str | None = None,
        stop_strings: Sequence[str] = ("\nQuestion:",),
        answer_column: str | None = None,
        template: str | None = None,
        chat: bool = False,
        **options: Any,
    ) -> None:
        problems = load_prompts(math_problems.generated() if prompts is None else prompts, prompt_column)
        if template is None:
            template = SLOT if chat else PLAIN_TEMPLATE
        elif chats := [problem for problem in problems if problem.text is None]:
            warnings.warn(
                f"`template` is not applied to chats, such as that at {chats[0].origin}. "
                "A row with a system prompt or a history is a chat.",
                stacklevel=2,
            )
        require(SLOT in template, f"template must contain {SLOT}, but is {template!r}.")
        self._has_answers = scorer is None or bool(answer_column)
        if self._has_answers:
            problems = with_column(problems, "answer", [answer_column or "answer"], expected_answer)
        super().__init__(
            tokenizer=tokenizer,
            prompts=[_posed(problem, template, chat) for problem in problems],
            scorer=correct if scorer is None else scorer,
            max_new_tokens=max_new_tokens,
            stop_strings=stop_strings,
            **options,
        )

    def eval_measures(self, sample: Sample) -> dict[str, float]:
        """They tell learning to answer from learning to answer rightly."""
        if not self._has_answers:
            return {}
        # The last number of a text that was cut off is most often a step on the way.
        answer = None if sample.finish_reason == "length" else final_answer(sample.completion)
        if answer is None:
            return {"well_formed": 0.0, "well_formed_accuracy": math.nan}
        is_right = answer == expected_answer(sample.prompt.fields["answer"])
        return {"well_formed": 1.0, "well_formed_accuracy": float(is_right)}


def _posed(problem: Prompt, template: str, chat: bool) -> Prompt:
    if problem.text is None:
        return problem
    text = template.replace(SLOT, problem.text)
    if chat:
        return replace(problem, text=None, messages=[{"role": "user", "content": text}])
    return replace(problem, text=text)


make = EntryPoint(MathTask)
