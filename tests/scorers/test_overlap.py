import copy
import importlib
import sys
from types import SimpleNamespace

import pytest
import tiny
from tiny import EOS, A, B

from textenv import InputError
from textenv.scorers.overlap import Bleu, Chrf, Meteor, Rouge


def plain_meteor(**options):
    return Meteor(wordnet=False, **options)


every_scorer = pytest.mark.parametrize("build", [Rouge, Bleu, Chrf, plain_meteor])
TEXT = "the cat sat on the mat"


@pytest.mark.slow
@every_scorer
def test_scores_run_from_0_to_1_and_take_the_best_reference(build):
    chat = [{"role": "assistant", "content": TEXT}]
    same, blank, among, message, part = build()(
        [TEXT, "", TEXT, chat, "the cat"], reference=[TEXT, TEXT, ["xyz", TEXT], TEXT, TEXT]
    )
    assert blank == 0 < part < 0.99 < same <= 1
    assert same == among == message


def test_rouge_is_the_mean_of_three_f_scores():
    # 4 of 4 and 6 words; 1 of 3 and 5 pairs; 3 words in order.
    text, by_kind = "cat the mat on", {"rouge1": 0.8, "rouge2": 0.25, "rougeL": 0.6}
    assert {kind: Rouge([kind]).score(text, TEXT) for kind in by_kind} == pytest.approx(by_kind)
    assert Rouge().score(text, TEXT) == pytest.approx(0.55)


def test_rouge_stems_unless_told_not_to():
    assert (Rouge("rouge1").score("cats", "cat"), Rouge("rouge1", stem=False).score("cats", "cat")) == (1, 0)


def test_rouge_refuses_a_script_that_it_cannot_read_and_chrf_reads_it():
    with pytest.raises(InputError, match="Use Chrf"):
        Rouge().score("你好世界", "你好世界")
    assert Chrf().score("你好世界", "你好世界") == 1


def test_bleu_and_chrf_are_sacrebleus_over_100():
    import sacrebleu

    text = "a cat sat on the mat."
    assert Bleu().score(text, TEXT) == sacrebleu.sentence_bleu(text, [TEXT]).score / 100
    assert Chrf().score(text, TEXT) == sacrebleu.sentence_chrf(text, [TEXT]).score / 100
    assert (
        Chrf(word_order=2).score(text, TEXT)
        == sacrebleu.sentence_chrf(text, [TEXT], word_order=2).score / 100
    )


def test_meteor_follows_its_formula_and_scores_each_text_by_itself():
    # Three stems match, in one chunk: precision 1 and recall 1/2.
    expected = 0.5 / (0.9 + 0.1 * 0.5) * (1 - 0.5 / 3**3)
    assert plain_meteor()([TEXT, "Cats sat on"], reference=[TEXT, TEXT])[1] == pytest.approx(expected)


def test_meteor_matches_synonyms_only_with_wordnet_and_is_named_for_it(monkeypatch):
    synset = SimpleNamespace(lemmas=lambda: [SimpleNamespace(name=lambda: "mat")])
    wordnet = SimpleNamespace(synsets=lambda word: [synset] if word == "rug" else [])
    monkeypatch.setitem(vars(importlib.import_module("nltk.corpus")), "wordnet", wordnet)
    env = tiny.env(prompts=[{"prompt": "a", "reference": "b"}], scorer=[Meteor(), plain_meteor()])
    assert list(tiny.play(env, [B, EOS])[4]["scores"]) == ["Meteor", "MeteorWithoutWordNet"]
    assert (Meteor().score("rug", "mat"), plain_meteor().score("rug", "mat")) == (0.5, 0)


def test_meteor_without_its_data_says_so_and_downloads_nothing(monkeypatch):
    import nltk

    monkeypatch.setattr(nltk.data, "path", [])
    monkeypatch.setattr(nltk, "download", lambda *_, **__: pytest.fail("It downloaded."))
    with pytest.raises(InputError, match=r"nltk\.downloader wordnet.*wordnet=False"):
        Meteor()


@every_scorer
@pytest.mark.parametrize("column", ["gold", "gold text"])
def test_an_env_gives_it_the_named_column(build, column):
    scorer = copy.deepcopy(build(column=column))
    env = tiny.env(prompts=[{"prompt": "c", column: "a b", "reference": "d"}], scorer=scorer)
    assert tiny.play(env, [A, B, EOS])[1] == scorer.score("a b", "a b") > 0


def test_a_missing_column_is_refused_when_the_env_is_made():
    with pytest.raises(InputError, match="'Rouge' takes 'reference'"):
        tiny.env(scorer=Rouge())


@pytest.mark.parametrize("references", [None, " ", [], ["a", 3]])
def test_a_missing_reference_is_never_a_score_of_0(references):
    # A failure counted as 0 would be trained on: https://github.com/huggingface/trl/pull/5902
    with pytest.raises(InputError, match="A reference must be a text"):
        Bleu().score("a", references)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Rouge(["rougel"]), "Did you mean"),
        (lambda: Rouge([]), "kinds is empty"),
        (lambda: Chrf(word_order=-1), "word_order"),
        (lambda: Bleu(column=""), "column must"),
        (lambda: Bleu()(["a"]), "column 'reference'"),
    ],
)
def test_bad_settings_are_named(build, message):
    with pytest.raises(InputError, match=message):
        build()


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sacrebleu", None)
    with pytest.raises(InputError, match="pip install nltk"):
        Bleu()
