"""`TextGen-Chat-v0`: answer a conversation, in the tokenizer's own chat template."""

from collections.abc import Sequence

from textenv.config.options import option
from textenv.core.prompt_format import as_conversation
from textenv.core.transcript import Ids
from textenv.data import Prompt, PromptSource, load_prompts
from textenv.envs.task import Task
from textenv.errors import require
from textenv.lm.loading import ModelSource, TokenizerSource
from textenv.scorers import Classifier, DegeneracyPenalty
from textenv.scorers.weighted import ScorerWeights, WeightedScorers
from textenv.tasks import DATA

PROMPTS = DATA / "chat_prompts.jsonl"
MIN_WORDS = 5


class ChatTask(Task):
    """Answer a conversation. A plain prompt is taken for a user's turn.

    With no `reward_model` and no `scorer`, the task is to be brief: the score is `finished`, 1 for an answer
    that ends within the budget, plus `degeneracy`, from -1 for blank or repeated text to 0.

    :param prompts: by default, the model-written questions in the package
    :param reward_model: a sequence classifier with one output. It reads the conversation and the answer.
    :param system_prompt: put before every conversation that has no system turn
    :param truncate_prompts: drop the oldest turns of longer conversations, instead of refusing them
    """

    is_chat = True
    tokenizer: TokenizerSource = option("HuggingFaceTB/SmolLM2-135M-Instruct")
    reward_model: ModelSource | None = option(None)
    system_prompt: str | None = option(None)
    max_new_tokens: int = option(64)
    truncate_prompts: bool = option(True)

    def _load_prompts(self, source: PromptSource | None, column: str | None) -> list[Prompt]:
        prompts = load_prompts(PROMPTS if source is None else source, column)
        return [as_conversation(prompt, self.system_prompt) for prompt in prompts]

    def _prepare(self, everything: Sequence[Prompt]) -> list[Ids]:
        for chat in everything:
            is_answered = (chat.messages or [])[-1]["role"] == "assistant"
            require(
                not is_answered or self.prompt_format.options(chat).get("continue_final_message"),
                f"The conversation at {chat.origin} ends with an answer, so there is nothing to answer.",
            )
        return super()._prepare(everything)

    def _build_scorers(self, weights: ScorerWeights | None) -> WeightedScorers:
        scorer = self.scorer
        if self.reward_model is not None:
            others = WeightedScorers(scorer, taken=["reward_model"]).scorers
            scorer = {"reward_model": Classifier(self.reward_model, with_prompt=True), **others}
        elif scorer is None:
            scorer = {"finished": self._finished, "degeneracy": DegeneracyPenalty(MIN_WORDS)}
        return WeightedScorers(scorer, weights)

    def _finished(self, completion_ids: Sequence[Sequence[int]]) -> list[float]:
        return [float(self.rules.finish_reason(ids) != "length") for ids in completion_ids]
