"""Measures a run of the recipe `shapes` in plain transformers, on the test pictures and with them shuffled.

Usage: python benchmarks/images.py RUN
"""

import sys
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from textenv.core import Transcript
from textenv.lm.log_probs import episode_log_probs
from textenv.lm.model import LanguageModel
from textenv.tasks.shapes import COLOURS, QUESTION, ShapesTask, shape_rows

START = "HuggingFaceTB/SmolVLM-256M-Instruct"


@torch.no_grad()
def main(run: str) -> None:
    export = f"{run}/model"
    processor = AutoProcessor.from_pretrained(export)
    before: Any
    after: Any
    before, after = (
        AutoModelForImageTextToText.from_pretrained(each, dtype=torch.float32) for each in (START, export)
    )
    tokens = [processor.tokenizer.encode(f" {colour.title()}")[0] for colour in COLOURS]
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    rows = shape_rows(160, "test")
    log_probs: dict[Any, list[torch.Tensor]] = {before: [], after: []}
    for row in rows:
        inputs = processor(text=text, images=[row["image"]], return_tensors="pt")
        # The tower is frozen, so both models have these features.
        seen = {"image": after.get_image_features(inputs.pixel_values, inputs.pixel_attention_mask)}
        for model, found in log_probs.items():
            logits = model(input_ids=inputs.input_ids, mm_encoder_outputs=seen, logits_to_keep=1).logits
            found.append(logits[0, -1].log_softmax(0))

    answers = np.array([COLOURS.index(row["answer"]) for row in rows])
    orders = {
        "own pictures": np.arange(len(rows)),
        "shuffled": np.random.default_rng(0).permutation(len(rows)),
    }
    for name, model in {"before": before, "after": after}.items():
        for pictures, order in orders.items():  # Every row has the same words, so only its picture counts.
            whole = torch.stack(log_probs[model])[order]
            among_four = whole[:, tokens].softmax(1).numpy()
            print(
                f"{name}, {pictures}: sampled {among_four[range(len(rows)), answers].mean():.1%}, "
                f"likeliest of four {np.mean(among_four.argmax(1) == answers):.1%}, "
                f"likeliest token {np.mean(whole.argmax(1).numpy() == np.array(tokens)[answers]):.1%}"
            )

    prompts = ShapesTask(tokenizer=export, prompts=rows[:4], split="all").prompt_ids
    own = episode_log_probs(LanguageModel(export), [Transcript.of(ids, tokens[:1]) for ids in prompts])
    plain = torch.stack(log_probs[after])[:4, tokens[0]].numpy()
    print(f"largest difference from textenv's log-probs: {np.abs(np.concatenate(own) - plain).max():.1e}")


if __name__ == "__main__":
    main(sys.argv[1])
