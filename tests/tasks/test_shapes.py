"""The pictures of `TextGen-Shapes-v0`, and its score."""

from collections import Counter

import PIL.ImageColor

from textenv.tasks.shapes import COLOURS, correct, shape_rows


def test_answers_are_balanced_and_cover_the_most_pixels():
    rows = shape_rows(40, "train")
    assert Counter(row["answer"] for row in rows) == dict.fromkeys(COLOURS, 10)
    for row in rows:
        _, (_, largest), *others = sorted(row["image"].getcolors(), reverse=True)
        assert largest == PIL.ImageColor.getrgb(row["answer"]) and len(others) == 3


def test_no_test_picture_is_trained_on():
    train, test = ({row["image"].tobytes() for row in shape_rows(160, split)} for split in ("train", "test"))
    assert len(train | test) == 320


def test_only_the_first_word_counts():
    assert correct([" Red.", "blue red", ""], ["red"] * 3) == [1.0, 0.0, 0.0]
