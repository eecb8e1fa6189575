"""Images in data sets, in the forms in which people keep them."""

import io
import json

import datasets
import numpy as np
import PIL.Image
import pytest
from tiny_vision import ask, picture

from textenv.data import images, load_demonstrations, load_prompts
from textenv.data.splits import choose_split
from textenv.errors import InputError

FIRST, SECOND = (images.read_image(picture(seed), "") for seed in (0, 1))
PLACE = {"type": "image"}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "what?", "image": picture(0)},
        {"question": "what?", "images": [np.asarray(picture(0))]},
        {"prompt": "<image>\nwhat?", "image": {"bytes": FIRST.source, "path": "gone.png"}},
        {"prompt": [{"role": "user", "content": "what?"}], "image": FIRST.data_url()},
        {"prompt": [{"role": "user", "content": [PLACE, *ask("what?")["content"]]}], "images": [picture(0)]},
        {"messages": [ask(picture(0), "what?")]},
        [ask(picture(0), "what?")],
    ],
)
def test_every_form_gives_the_same_prompt(row):
    [prompt] = load_prompts([row])
    assert prompt.messages == [ask(FIRST, "what?")]
    assert load_prompts([prompt]) == [prompt]


def test_a_dataset_and_its_parquet_file(tmp_path):
    rows = {"prompt": ["a", "b"], "images": [[picture(0), picture(1)], []], "completion": ["x", "y"]}
    dataset = datasets.Dataset.from_dict(rows)
    dataset.to_parquet(tmp_path / "rows.parquet")
    for source in (dataset, tmp_path / "rows.parquet"):
        read = [example.prompt.messages for example in load_demonstrations(source).items]
        assert read == [[ask(FIRST, SECOND, "a")], [{"role": "user", "content": "b"}]]


def test_a_path_starts_beside_its_file_which_must_not_change(tmp_path):
    picture(0).save(tmp_path / "a.png")
    (tmp_path / "rows.csv").write_text("prompt,image\nwhat?,a.png\n")
    turns = [{"from": "human", "value": "<image>\nwhat?"}, {"from": "gpt", "value": "x"}]
    (tmp_path / "rows.json").write_text(json.dumps([{"image": "a.png", "conversations": turns}]))
    [prompt] = load_prompts(tmp_path / "rows.csv")
    [example] = load_demonstrations(tmp_path / "rows.json").items
    assert prompt.messages == example.prompt.messages == [ask(FIRST, "what?")]
    picture(1).save(tmp_path / "a.png")
    with pytest.raises(InputError, match="changed"):
        prompt.fields["image"].open()


def test_a_photograph_is_turned_as_its_camera_says():
    file, exif = io.BytesIO(), PIL.Image.Exif()
    exif[0x0112] = 6
    picture(0, (16, 8)).save(file, "JPEG", exif=exif)
    assert images.read_image(file.getvalue(), "").size == (8, 16)


def test_splits_know_a_prompt_by_its_pixels():
    rows = [(0, "train"), (0, "test"), (1, "test")]
    prompts = load_prompts(
        [{"prompt": "what?", "image": picture(seed), "split": split} for seed, split in rows]
    )
    with pytest.warns(match="also in train"):
        assert choose_split(prompts, "test") == [2]


def test_the_name_of_a_containers_image_stays_a_column():
    [prompt] = load_prompts([{"prompt": "Mend the test.", "image": "python:3.11"}])
    assert (prompt.text, prompt.fields) == ("Mend the test.", {"image": "python:3.11"})


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        ("https://example.invalid/a.png", "not fetched"),
        ("missing.png", "no image file"),
        (FIRST.source[:100], "damaged"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "none of PNG"),
        (np.zeros((8, 8, 3)), "uint8"),
        (np.zeros((3, 8, 8), np.uint8), "height, width"),
        (picture(0, (20, 20)), "too large"),
        (images.read_image(picture(0, (20, 20)), "").source, "too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_with_its_row(image, cause, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 300)
    with pytest.raises(InputError, match=f"row 1.*{cause}"):
        load_prompts([{"prompt": "what?", "image": image}])


def test_images_must_fill_their_places():
    with pytest.raises(InputError, match="places for 2"):
        load_prompts([{"prompt": "<image> or <image>?", "images": [picture(0)]}])
    with pytest.raises(InputError, match="no place"):
        load_prompts([{"prompt": [ask(picture(0))], "image": picture(1)}])
    with pytest.raises(InputError, match="holds image"):
        load_demonstrations([[ask("draw"), ask(picture(0), role="assistant")]])
