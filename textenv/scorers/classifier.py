"""Any Hugging Face sequence classifier as a scorer."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedModel

from textenv.core.batching import map_by_length
from textenv.core.prompt_format import chat_ids
from textenv.core.transcript import Ids
from textenv.errors import require, require_count, unknown
from textenv.lm import loading
from textenv.lm.loading import ModelSource, Tokenizer, TokenizerSource
from textenv.lm.reward_networks import classify
from textenv.scorers.text import Text, as_text


class Classifier:
    """The probability of one label or, with no label, the raw output of a reward model.

    :param model: a hub name, a folder or a loaded model. It reads text with its own tokenizer.
    :param label: a name from the model's `id2label`
    :param invert: score 1 - probability, or minus the raw output
    :param with_prompt: classify prompt plus completion, not the completion alone. By default only for a
        reward model that `textenv train-reward` trained with prompts.
    :param batch_size: texts in one forward pass
    """

    def __init__(
        self,
        model: ModelSource,
        label: str | None = None,
        *,
        invert: bool = False,
        with_prompt: bool | None = None,
        tokenizer: TokenizerSource | None = None,
        batch_size: int = 16,
        device: str = "auto",
    ) -> None:
        require_count(batch_size=batch_size)
        self.model = loading.load_classifier(model).to(loading.pick_device(device))
        self.tokenizer = loading.tokenizer_for(model, tokenizer)
        if with_prompt is None:
            with_prompt = getattr(self.model.config, "reads_prompt", False)
        self.invert = invert
        self.with_prompt = with_prompt
        self.batch_size = batch_size
        labels = {name: int(index) for index, name in self.model.config.id2label.items()}
        require(label is not None or len(labels) == 1, f"Say which label to score: {', '.join(labels)}.")
        if label is not None and label not in labels:
            raise unknown(f"label (the model has {', '.join(labels)}):", label, labels)
        self._label_index = None if label is None else labels[label]

    @torch.no_grad()
    def __call__(self, completions: Sequence[Text], prompts: Sequence[Text] | None = None) -> list[float]:
        require(prompts is not None or not self.with_prompt, "with_prompt is set, so pass `prompts` too.")
        contexts = prompts if prompts is not None and self.with_prompt else [""] * len(completions)
        limit = token_limit(self.model, self.tokenizer)
        pairs = zip(contexts, completions, strict=True)
        encoded = [shortened(encode_text(self.tokenizer, *pair), limit) for pair in pairs]
        # A causal classifier finds the end of a text by the pad id; with none, it takes one text at a time.
        size = 1 if self.model.config.pad_token_id is None else self.batch_size
        self.model.eval()
        return map_by_length(lambda batch: self._read(classify(self.model, batch)).tolist(), encoded, size)

    def _read(self, logits: torch.Tensor) -> torch.Tensor:
        if self._label_index is None:
            return -logits[:, 0] if self.invert else logits[:, 0]
        independent = logits.shape[1] == 1 or self.model.config.problem_type == "multi_label_classification"
        probability = (logits.sigmoid() if independent else logits.softmax(1))[:, self._label_index]
        return 1 - probability if self.invert else probability


def encode_text(tokenizer: Tokenizer, prompt: Text, completion: Text) -> Ids:
    """What a classifier reads, in training and in scoring alike."""
    if isinstance(prompt, str) or isinstance(completion, str):
        ids = tokenizer(as_text(prompt) + as_text(completion), verbose=False)["input_ids"]
    elif tokenizer.chat_template:
        ids = chat_ids(tokenizer, [*prompt, *completion], tokenizer_kwargs={"verbose": False})
    else:
        ids = tokenizer(as_text([*prompt, *completion]), verbose=False)["input_ids"]
    return tuple(ids) or (tokenizer.eos_token_id or 0,)


def token_limit(model: PreTrainedModel, tokenizer: Tokenizer) -> int:
    context = getattr(model.config, "max_position_embeddings", None)
    return min(tokenizer.model_max_length, context or tokenizer.model_max_length)


def shortened(ids: Ids, limit: int) -> Ids:
    """The completion is at the end, and the first token may be the one that is read."""
    return ids if len(ids) <= limit else (ids[0], *ids[1 - limit :])
