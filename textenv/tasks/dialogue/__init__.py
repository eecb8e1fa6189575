"""`TextGen-Dialogue-v0`: give a dialogue's next turn, for intent match plus METEOR, as in OpenRL."""

from collections.abc import Mapping, Sequence
from typing import Any

from textenv.data import Prompt, PromptSource, load_prompts
from textenv.envs.entry_point import EntryPoint
from textenv.envs.task import Task
from textenv.errors import require
from textenv.scorers.overlap import Meteor, as_references
from textenv.scorers.weighted import Scorers, Weights
from textenv.tasks.dialogue import data as dialogue_data
from textenv.tasks.dialogue.intent import IntentMatch
from textenv.tasks.prompt_columns import peek, with_column

INTENT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


class DialogueTask(Task):
    """Give the next turn of a dialogue.

    :param prompts: dialogues as in DailyDialog, or prompts with the columns `reference` and `intent`; by
        default, the model-written dialogues in the package
    :param scorer: by default half `intent` and half `meteor_no_wordnet` (with `wordnet`, `meteor`)
    :param context_turns: turns in each prompt that is cut from a dialogue
    :param separator: ends each turn of such a prompt, and the reply
    :param intent_model: a classifier of the four acts, or a text encoder to fit one over; by default MiniLM
    :param intent_labels: the act of each of a classifier's outputs, if the model does not name them
    :param wordnet: let METEOR match synonyms, as in papers. It needs NLTK's WordNet data.
    """

    def __init__(
        self,
        *,
        prompts: PromptSource | None = None,
        scorer: Scorers | None = None,
        scorer_weights: Weights | None = None,
        prompt_column: str | None = None,
        stop_strings: Sequence[str] = (),
        context_turns: int = 5,
        separator: str = "<EOU>",
        intent_model: str | None = None,
        intent_labels: list[str] | None = None,
        wordnet: bool = False,
        **options: Any,
    ) -> None:
        valid = isinstance(context_turns, int) and context_turns >= 1
        require(valid, f"context_turns must be a whole number of at least 1, not {context_turns!r}.")
        require(separator, "separator is empty.")
        source = dialogue_data.EXAMPLES if prompts is None else prompts
        loaded = _prompts(source, prompt_column, context_turns, separator)
        if scorer is None:
            loaded = with_column(loaded, "reference", ["reference"], as_references)
            loaded = with_column(loaded, "intent", ["intent"], dialogue_data.act_name)
            meteor = Meteor(wordnet=wordnet)
            intent_model = INTENT_MODEL if intent_model is None else intent_model
            intent = IntentMatch(intent_model, intent_labels, separator)
            scorer = {"intent": intent, "meteor" if wordnet else "meteor_no_wordnet": meteor}
            if isinstance(scorer_weights, Mapping | None):
                scorer_weights = dict.fromkeys(scorer, 0.5) | dict(scorer_weights or {})
        else:
            require(
                intent_model is None and intent_labels is None and not wordnet,
                "`scorer` replaces the reward that intent_model, intent_labels and wordnet set. Give only one.",
            )
        super().__init__(
            prompts=loaded,
            scorer=scorer,
            scorer_weights=scorer_weights,
            stop_strings=[separator, *([stop_strings] if isinstance(stop_strings, str) else stop_strings)],
            **options,
        )


def _prompts(source: PromptSource, column: str | None, context_turns: int, separator: str) -> list[Prompt]:
    if column is None:
        source, first = peek(source)
        if dialogue_data.is_dialogue(first):
            return dialogue_data.windows(dialogue_data.read_dialogues(source), context_turns, separator)
    return load_prompts(source, column)


make = EntryPoint(DialogueTask)
