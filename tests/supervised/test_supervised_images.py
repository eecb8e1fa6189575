"""`sft` and `dpo` see each example's own image, and the reward trainer refuses one."""

import pytest
import tiny
import tiny_vision
import torch
import transformers as tf
from tiny_vision import picture

from textenv import InputError
from textenv.supervised import DPO, SFT, RewardTrainer


def rows(seeds=range(4)):
    return [
        {"prompt": "what?", "image": picture(seed), "chosen": "ab", "rejected": "c", "split": split}
        for seed, split in zip(seeds, ["train", "train", "test", "test"], strict=True)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [SFT, DPO])
def test_the_held_out_measure_is_that_of_the_export_in_plain_transformers(kind, tmp_path):
    start = tiny_vision.saved(tmp_path / "start")
    options = {"learning_rate": 1e-2, "processor_kwargs": {"do_image_splitting": False}}
    trainer = kind(start, rows(), **options).learn()
    trainer.export(tmp_path / "export")
    model = tf.AutoModelForImageTextToText.from_pretrained(tmp_path / "export")
    processor = tf.AutoProcessor.from_pretrained(tmp_path / "export")
    texts = trainer.held_out if kind is SFT else [pair.chosen[0] for pair in trainer.held_out]
    with torch.no_grad():
        first, second = (
            tiny_vision.plain_log_probs(model, processor, text, [picture(seed)])
            for text, seed in zip(texts, (2, 3), strict=True)
        )
    assert not torch.allclose(first, second, atol=1e-3)
    name, scale = ("loss", -len(first)) if kind is SFT else ("chosen_log_prob", 1)
    assert scale * trainer.evaluate()[name]["mean"] == pytest.approx(
        (first + second).sum().item() / 2, abs=1e-4
    )

    trainer.save(tmp_path / "saved")
    with pytest.raises(InputError, match="different data set"):
        kind(start, rows([0, 4, 2, 3]), **options).restore(tmp_path / "saved")


@pytest.mark.parametrize("kind", [SFT, DPO, RewardTrainer])
def test_a_text_model_refuses_images_before_training(kind):
    with pytest.raises(InputError, match="image"):
        kind(tiny.model(), rows(), tokenizer=tiny.tokenizer())
