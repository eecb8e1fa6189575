"""The checkpoint of the supervised trainers, format 1. The files in trainer1/ must never be rewritten."""

from pathlib import Path

import pytest

from textenv.supervised import DPO, SFT

HERE = Path(__file__).parent
ROWS = [{"prompt": f"{first} {second} ", "completion": first} for first in "abcd" for second in "efghi"]
SETTINGS = {
    "n_epochs": 2,
    "batch_size": 4,
    "learning_rate": 1e-2,
    "adam": {"eps": 1e-2},
    "trainable_blocks": 1,
}
# What the runs that wrote the files, at their third step, ended with.
FINAL_LOSS = 2.54373
FINAL_MARGIN = 2.04749


def trainer():
    return SFT(HERE / "format1/start", ROWS, seed=0, device="cpu", **SETTINGS)


def test_a_trainer_checkpoint_of_format_1_trains_on_as_it_did():
    restored = trainer().restore(HERE / "trainer1/sft.zip")
    assert (restored.steps, restored.updates) == (3, 3)
    assert restored.learn().evaluate()["loss"]["mean"] == pytest.approx(FINAL_LOSS, abs=1e-4)
    assert restored.updates == 10


def dpo():
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "e f"} for row in ROWS]
    return DPO(HERE / "format1/start", pairs, seed=0, device="cpu", **SETTINGS)


def test_a_dpo_checkpoint_with_its_reference_trains_on_as_it_did():
    restored = dpo().restore(HERE / "trainer1/dpo.zip")
    assert restored.learn().evaluate()["margin"]["mean"] == pytest.approx(FINAL_MARGIN, abs=1e-4)
    assert restored.updates == 10
