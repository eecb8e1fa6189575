"""The checkpoint of `sft` and `train-reward`, format 1. The file in trainer1/ must never be rewritten."""

from pathlib import Path

import pytest

from textenv.supervised import SFT

HERE = Path(__file__).parent
ROWS = [{"prompt": f"{first} {second} ", "completion": first} for first in "abcd" for second in "efghi"]
SETTINGS = {
    "n_epochs": 2,
    "batch_size": 4,
    "learning_rate": 1e-2,
    "adam": {"eps": 1e-2},
    "trainable_blocks": 1,
}
# What the run that wrote the file, at its third step, ended with.
FINAL_LOSS = 2.54373


def trainer():
    return SFT(HERE / "format1/start", ROWS, seed=0, device="cpu", **SETTINGS)


def test_a_trainer_checkpoint_of_format_1_trains_on_as_it_did():
    restored = trainer().restore(HERE / "trainer1/sft.zip")
    assert (restored.steps, restored.updates) == (3, 3)
    assert restored.learn().evaluate()["loss"]["mean"] == pytest.approx(FINAL_LOSS, abs=1e-4)
    assert restored.updates == 10
