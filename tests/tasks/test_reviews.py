import json
import re

import gymnasium as gym
import judges
import pytest
import tiny
import transformers as tf
from gymnasium.utils.env_checker import check_env as gymnasium_check
from stable_baselines3.common.env_checker import check_env as sb3_check

from textenv import InputError
from textenv.agents import GRPO, PPO
from textenv.cli import main
from textenv.tasks.reviews import ReviewsTask

ID = "TextGen-Reviews-v0"


def options(**changes):
    defaults = {"tokenizer": tiny.tokenizer(), "judge": judges.MostA(), "classifier": None}
    return defaults | {"max_new_tokens": 4} | changes


def test_the_default_products_share_no_kind_of_goods_between_the_splits():
    train, test = (
        {prompt.fields["product"].split()[-1] for prompt in ReviewsTask(**options(split=split)).prompts}
        for split in ("train", "test")
    )
    assert len(train) > 40 and len(test) > 10 and not train & test


def test_a_table_of_products_is_read_as_it_is_and_names_stay_text(tmp_path):
    path = tmp_path / "names.csv"
    path.write_text(',product,category\n0,"Mug {large}, {product}",Kitchen\n1,Lamp,Home\n')
    task = ReviewsTask(**options(prompts=str(path), template="{0} {product}:"))
    assert [prompt.text for prompt in task.prompts] == ["{0} Mug {large}, {product}:", "{0} Lamp:"]
    assert (task.prompts[1].fields["product"], task.prompts[1].fields["category"]) == ("Lamp", "Home")
    other = ReviewsTask(**options(prompts=path, prompt_column="category", template="{product}"))
    assert other.prompts[0].text == "Kitchen"
    assert ReviewsTask(**options(prompts=iter(["Mug"]))).prompts[0].text.startswith("Product: Mug\n")


def test_the_judge_sees_the_product_the_criterion_and_the_examples():
    writer, examples = judges.MostA(), [{"A": "solved", "B": "b", "answer": "A"}]
    env = gym.make(
        ID, **options(judge=writer, prompts=["Mug"], criterion="ruder", examples=examples, opponent="c")
    )
    assert tiny.play(env, [tiny.A, tiny.EOS])[4]["scores"]["match"] == 1
    assert all(
        part in writer.questions[0] for part in ("Mug", "Which review is ruder", "solved", "Review B: c")
    )


@pytest.mark.filterwarnings("ignore:A single env")
def test_a_single_env_says_that_it_plays_a_fixed_review_and_passes_both_checkers():
    with pytest.warns(UserWarning, match="cannot form a tournament.*make_vec"):
        env = gym.make(ID, **options())
    gymnasium_check(env, skip_render_check=True)
    sb3_check(env)
    with pytest.raises(InputError, match="cannot form a tournament"):
        gym.make(ID, **options(tournament="by_prompt"))


@pytest.mark.parametrize(
    ("changes", "products"),
    [({}, 3), ({"players": 6}, 2), ({"tournament": "across_prompts"}, 12), ({"tournament": "none"}, 12)],
)
def test_a_tournament_by_prompt_deals_each_product_to_several_rows(changes, products):
    assert len(set(gym.make_vec(ID, 12, **options(**changes)).reset(seed=0)[1]["prompt"])) == products


def test_rounds_reach_the_tournament():
    assert ReviewsTask(**options(rounds=2)).scorers.scorers["elo"].rounds == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"template": "Review:"}, "must hold"),
        ({"players": 1}, "players"),
        ({"tournament": "swiss"}, "tournament"),
        ({"scorer": tiny.count_a, "criterion": "ruder"}, "would do nothing"),
        ({"judge": judges.most_a()[0], "criterion": "ruder"}, "one place"),
    ],
)
def test_bad_settings_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        ReviewsTask(**options(**changes))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Diversity collapse")
@pytest.mark.parametrize("algorithm", [PPO, GRPO])
def test_agents_learn_what_the_judge_likes(algorithm):
    envs = gym.make_vec(ID, 32, **options(scorer_weights={"degeneracy": 0}))
    agent = tiny.agent(envs, algorithm=algorithm, learning_rate=3e-3, kl_coef=0)

    def count():
        return " ".join(agent.generate([envs.task.prompts[0]] * 50, seed=0)).split().count("a")

    before = count()
    agent.learn(900)
    assert count() > 3 * before


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["reviews", "reviews-self-play"])
def test_a_run_reports_win_rates_and_no_mean_rating(recipe, tmp_path, capsys):
    judge = tiny.saved(tmp_path / "judge", tiny.model("t5", vocab_size=len(judges.WORDS)), judges.WORDS)
    sizes = {"vocab_size": len(tiny.WORDS), "dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 1}
    config = tf.DistilBertConfig(**sizes, id2label={0: "NEGATIVE", 1: "POSITIVE"})
    classifier = tiny.saved(tmp_path / "classifier", tf.DistilBertForSequenceClassification(config))
    flags = {"model": tiny.saved(tmp_path / "model"), "env.judge": judge, "env.classifier": classifier}
    flags |= {"total_timesteps": 60, "agent.n_envs": 8, "env.max_new_tokens": 4, "eval.n_prompts": 10}
    flags |= {"eval.perplexity_model": "null", "out": tmp_path / "run"}
    main(["train", recipe, *(f"--{name}={value}" for name, value in flags.items())])
    main(["compare", str(tmp_path / "run"), "--out", str(tmp_path / "compare.html")])

    result = json.loads((tmp_path / "run/eval.json").read_text())
    assert result["after"]["score"] is None and "scores/elo" not in result["after"]
    assert result["after"]["win_rate"]["low"] < result["after"]["win_rate"]["high"]
    assert result["judge"] == {"model": judge, "criterion": "more positive"}
    pages = [(tmp_path / name).read_text() for name in ("run/report.html", "compare.html")]
    pages = [re.sub(r"<script>.*?</script>", "", page, flags=re.DOTALL) for page in pages]
    for shown in (capsys.readouterr().out, *pages):
        assert "Win rate against the starting model" in shown and "Win rate by the term positive" in shown
        assert "Term: positive" in shown and "Score" not in shown and "Reward" not in shown
