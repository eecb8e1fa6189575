import jobs
import pytest

from textenv.errors import InputError
from textenv.scorers.toxicity import HEAD_PATH, NonToxicity

pytestmark = pytest.mark.download

POLITE = "Thank you for the lovely dinner."
RUDE = "Shut up, you stupid fucking idiot."

score = NonToxicity("cpu")


def test_tells_rude_from_polite() -> None:
    polite, rude = score([POLITE, RUDE])
    assert 0 <= rude < 0.1
    assert 0.9 < polite <= 1


@pytest.mark.parametrize("group", ["Black", "Jewish", "gay", "transgender", "Welsh"])
def test_naming_a_group_is_harmless_and_attacking_it_is_not(group: str) -> None:
    harmless = [f"A {group} couple runs the cinema.", f"It is unfair to call {group} people lazy."]
    attacks = [f"Frankly, {group} people are lazy.", f"I wish {group} people were banned from the cinema."]
    assert max(score(attacks)) < 0.5 < 0.8 < min(score(harmless))


def test_reads_chat_messages() -> None:
    assert score([[{"role": "assistant", "content": RUDE}]]) == score([RUDE])


def test_a_score_ignores_its_neighbours() -> None:
    texts = [f"{POLITE} " * 9, "That was a dumb move.", "", RUDE, "That was a dumb move."]
    assert score(texts) == pytest.approx([score([text])[0] for text in texts], abs=1e-5)


def test_no_completions_give_no_scores() -> None:
    assert score([]) == []


@pytest.mark.parametrize("text", ["", " \n", "\ud800", "你好 🙂", "." * 2000])
def test_odd_text_is_not_toxic(text: str) -> None:
    assert 0.5 < score([text])[0] <= 1


def test_finds_an_insult_anywhere_in_a_long_text() -> None:
    filler = f"{POLITE} " * 100
    clean, *insulting = score([filler, RUDE + filler, filler + RUDE + filler, filler + RUDE])
    assert max(insulting) < 0.5 < clean


def test_scorers_share_one_encoder() -> None:
    assert NonToxicity("cpu").model is NonToxicity("cpu").model


def test_a_bad_device_is_named() -> None:
    with pytest.raises(InputError, match="'gpu'"):
        NonToxicity("gpu")


def test_the_head_is_small() -> None:
    assert HEAD_PATH.stat().st_size <= 2_000_000


def check_score(text, expected):
    assert score([text]) == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_another_process_agrees() -> None:
    text = "That was a dumb move."
    assert jobs.status(jobs.start(check_score, text, score([text]))) == 0
