"""Whether a reply has the dialogue act that the reference has."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch

from textenv.core.batching import batched
from textenv.errors import require
from textenv.lm import placement
from textenv.lm.layout import pad
from textenv.lm.loading import (
    ModelSource,
    Tokenizer,
    borrow,
    is_name,
    load_classifier,
    load_config,
    load_text_encoder,
    pick_device,
    tokenizer_for,
)
from textenv.scorers.text import Text, as_text
from textenv.tasks.dialogue.data import ACTS, EXAMPLES, act_name, read_dialogues

BATCH_SIZE = 32
MOST_TOKENS = 128
RIDGE = 0.5


class IntentMatch:
    """1 if a reply that is not blank has the act in the `intent` column, and else 0."""

    def __init__(self, model: ModelSource, labels: Sequence[str] | None, separator: str) -> None:
        classifies = _is_classifier(model)
        require(classifies or labels is None, "intent_labels is set, but intent_model is not a classifier.")
        self.acts = ClassifiedActs(model, labels) if classifies else EmbeddedActs(model)
        self.model = self.acts.model
        self._follows_agent = is_name(model) or placement.is_free(model, "auto")
        self.separator = separator

    def __call__(
        self, prompts: Sequence[Text], completions: Sequence[Text], intent: Sequence[object]
    ) -> list[float]:
        if self._follows_agent:
            placement.follow(self.model)
        replies = [as_text(completion).strip() for completion in completions]
        found = self.acts(list(map(self._last_turn, prompts)), replies)
        return [
            float(bool(reply) and act == act_name(wanted))
            for reply, act, wanted in zip(replies, found, intent, strict=True)
        ]

    def _last_turn(self, prompt: Text) -> str:
        if not isinstance(prompt, str):
            return as_text(prompt[-1:]) + self.separator
        return prompt.removesuffix(self.separator).rpartition(self.separator)[2] + self.separator


class ClassifiedActs:
    """A classifier that was trained on the four acts. It reads the last turn and the reply."""

    def __init__(self, model: ModelSource, labels: Sequence[str] | None) -> None:
        self.model = load_classifier(model).to(pick_device()) if is_name(model) else borrow(model)
        self.tokenizer = tokenizer_for(model, None)
        own = [name for _, name in sorted(cast(Any, self.model).config.id2label.items())]
        self.labels = [name.lower() for name in (own if labels is None else labels)]
        require(
            len(self.labels) == len(own) and set(ACTS) <= set(self.labels),
            f"The intent classifier's outputs are {', '.join(own)}. Set intent_labels to a name for each, "
            f"in that order, with {', '.join(ACTS)} among them.",
        )

    def __call__(self, last_turns: Sequence[str], replies: Sequence[str]) -> list[str]:
        texts = [turn + reply for turn, reply in zip(last_turns, replies, strict=True)]
        batches = _outputs(self.model, self.tokenizer, texts)
        return [self.labels[index] for output, _ in batches for index in output.logits.argmax(1).tolist()]


class EmbeddedActs:
    """A text encoder, under a ridge regression that is fitted to the package's training dialogues.

    It reads the reply alone. Given the last turn too, so small a head would guess the act from that.
    """

    def __init__(self, model: ModelSource) -> None:
        self.model = load_text_encoder(model).to(pick_device()) if is_name(model) else borrow(model)
        self.tokenizer = tokenizer_for(model, None)
        dialogues = [dialogue for dialogue in read_dialogues(EXAMPLES) if dialogue.split == "train"]
        features = self._embed([turn for dialogue in dialogues for turn in dialogue.turns])
        acts = torch.tensor([ACTS.index(act) for dialogue in dialogues for act in dialogue.acts])
        targets = torch.eye(len(ACTS), dtype=features.dtype)[acts]
        self._center, self._prior = features.mean(0), targets.mean(0)
        features = features - self._center
        gram = features @ features.T
        penalty = RIDGE * gram.diagonal().mean() * torch.eye(len(gram))
        self._weights = features.T @ torch.linalg.solve(gram + penalty, targets - self._prior)

    def __call__(self, last_turns: Sequence[str], replies: Sequence[str]) -> list[str]:
        scores = (self._embed(replies) - self._center) @ self._weights + self._prior
        return [ACTS[index] for index in scores.argmax(1).tolist()]

    def _embed(self, texts: Sequence[str]) -> torch.Tensor:
        features = []
        for output, mask in _outputs(self.model, self.tokenizer, texts):
            states, lengths = output.last_hidden_state, mask.sum(1)
            mean = (states * mask[..., None]).sum(1) / lengths[:, None]
            # The token before the end marker: the mean drowns a closing question mark.
            closing = states[range(len(states)), (lengths - 2).clamp(min=0)]
            features.append(torch.cat([mean, closing], 1))
        return torch.cat(features).cpu().double()


def _is_classifier(model: ModelSource) -> bool:
    names = (load_config(model).architectures or []) if is_name(model) else [type(model).__name__]
    return any(name.endswith("ForSequenceClassification") for name in names)


def _outputs(model: Any, tokenizer: Tokenizer, texts: Sequence[str]) -> Iterator[tuple[Any, torch.Tensor]]:
    """The model's output and the attention mask, a batch at a time."""
    limit = min(MOST_TOKENS, tokenizer.model_max_length)
    # The reply is at the end, and the first token may be the one that is read.
    encoded = tokenizer(list(texts), verbose=False)["input_ids"]
    rows = [tuple(ids[:1] + ids[1:][1 - limit :] or [0]) for ids in encoded]
    pad_id = model.config.pad_token_id
    size = 1 if pad_id is None else BATCH_SIZE
    model.eval()
    for batch in batched(rows, size):
        ids, mask = pad(batch, model.device)
        with torch.no_grad():
            output = model(input_ids=ids.masked_fill(mask == 0, pad_id or 0), attention_mask=mask)
        yield output, mask
