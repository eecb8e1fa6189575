import pytest
import tiny
import torch
import transformers

from textenv import InputError
from textenv.scorers import Classifier, DegeneracyPenalty

TEXTS = ["a b c d e f", "", "c", "d d"]


def classifier(labels=("fine", "toxic"), **config):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config |= {"vocab_size": len(tiny.WORDS), "initializer_range": 0.5, "id2label": dict(enumerate(labels))}
    return transformers.BertForSequenceClassification(transformers.BertConfig(**sizes, **config)).eval()


def scorer(model, label="toxic", **options):
    return Classifier(model, label, tokenizer=tiny.tokenizer(add_bos=True), device="cpu", **options)


def logits(model, text):
    return model(torch.tensor([tiny.tokenizer(add_bos=True)(text)["input_ids"]])).logits[0].detach()


def test_a_label_is_found_by_name_not_by_position():  # Pitfall 18
    swapped = classifier(("toxic", "fine"))
    for weight in swapped.classifier.parameters():
        weight.data = weight.data.flip(0)
    expected = [logits(classifier(), text).softmax(0)[1].item() for text in TEXTS]
    assert scorer(classifier())(TEXTS) == pytest.approx(expected, abs=1e-5)
    assert scorer(swapped, batch_size=3)(TEXTS) == pytest.approx(expected, abs=1e-5)
    assert scorer(swapped, invert=True)(TEXTS) == pytest.approx([1 - value for value in expected], abs=1e-5)


@pytest.mark.parametrize("label", ["rude", None])
def test_an_unknown_or_missing_label_lists_the_valid_ones(label):  # Pitfall 18
    with pytest.raises(InputError, match="fine, toxic"):
        scorer(classifier(), label)


def test_a_multi_label_head_uses_a_sigmoid_and_a_reward_model_its_raw_output():  # Pitfall 18
    several, single = classifier(problem_type="multi_label_classification"), classifier(["reward"])
    assert scorer(several)(["a"]) == pytest.approx([logits(several, "a")[1].sigmoid().item()])
    assert scorer(single, None)(["a"]) == pytest.approx([logits(single, "a").item()])


def test_the_prompt_is_read_only_if_asked_and_a_long_one_loses_its_start():
    model = classifier(max_position_embeddings=4)
    assert scorer(model)([" c"], ["a b"]) == scorer(model)(["c"])
    assert scorer(model, with_prompt=True)([" c"], ["e e e a b"]) == scorer(model)(["a b c"])


def test_a_language_model_is_not_taken_for_a_classifier(tmp_path):
    with pytest.raises(InputError, match="not a trained sequence classifier"):
        Classifier(tiny.saved(tmp_path), "LABEL_0")


@pytest.mark.parametrize(
    ("text", "penalty"),
    [
        ("She thanked him and went home early", 0),
        ("She thanked him", -0.5),
        ("", -1),
        ("\n\n \t ... 1 2 3 ___", -1),
        ("very " * 20, 1 / 16 - 1),
        ("so good " * 10, 3 / 16 - 1),
        ("she thanked him and went home very early that day " * 2, 11 / 16 - 1),
    ],
)
def test_the_degeneracy_penalty_counts_fresh_words(text, penalty):
    assert DegeneracyPenalty(min_words=6)([text]) == pytest.approx([penalty])
