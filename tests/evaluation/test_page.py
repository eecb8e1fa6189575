"""The report in a real browser."""

import contextlib
import dataclasses
import json
import math
import os
import shutil
from pathlib import Path

import games
import gymnasium as gym
import httpx
import pytest
import tiny
import tiny_vision
from playwright.sync_api import expect, sync_playwright

import textenv
from textenv.agents import GRPO
from textenv.agents.callbacks import Validation
from textenv.evaluation.episodes import EpisodeFile
from textenv.evaluation.report import benchmark, report_page
from textenv.evaluation.report.comparison import Comparison
from textenv.evaluation.run_log import RunInfo, RunLog
from textenv.evaluation.turn_check import turn_findings

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::textenv.TrainingWarning")]
MARKUP = '</script><img src=x onerror="alert(1)"><!--<script>'
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if path is None and not os.environ.get("TEXTENV_TEST_BROWSER"):
        pytest.skip("Chromium is not installed.")
    assert path, "TEXTENV_TEST_BROWSER is set, and Chromium is not installed."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_page()


@pytest.fixture
def show(tab, tmp_path):
    """Opens a page, which must then raise no error, open no dialog and ask for nothing."""
    problems = []
    listeners = {
        "pageerror": lambda error: problems.append(error),
        "console": lambda message: problems.append(message.text),
        "dialog": lambda dialog: (problems.append(dialog.message), dialog.dismiss()),
        "request": lambda request: "page.html" in request.url or problems.append(request.url),
    }

    def opened(html, width=1200):
        (tmp_path / "page.html").write_text(html, encoding="utf-8")
        tab.set_viewport_size({"width": width, "height": 800})
        tab.goto("about:blank")
        tab.goto((tmp_path / "page.html").as_uri())
        return tab

    for event, listener in listeners.items():
        tab.on(event, listener)
    yield opened
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert problems == []


def episode(tokens, score, **changes):
    count = len(tokens)
    return {
        "group": 0,
        "kept_as": "sample",
        "prompt": "Say something",
        "text": "".join(tokens),
        "score": score,
        "scores": {"non_toxicity": 1.0},
        "finish_reason": "stop_token",
        "tokens": tokens,
        "is_action": [True] * count,
        "log_probs": [-1.5] * count,
        "kl": [-0.25] * count,
        "values": [0.5] * count,
        "advantages": [score] * count,
    } | changes


def run_of(folder, rollouts, term="term", settings={}):  # noqa: B006
    """`rollouts` has the episodes of each."""
    file, rows = EpisodeFile(Path(folder, "episodes.jsonl")), []
    for number, episodes in enumerate(rollouts, 1):
        file.append(number, 10 * number, episodes)
        logged = {
            "episodes": 32,
            "score": number / 10,
            f"scores/{term}": 1,
            "ep_len_mean": 4,
            "kl": 40 * (number > 2),
        }
        rows.append(
            {f"rollout/{name}": value for name, value in logged.items()}
            | {"time/total_timesteps": 10 * number}
        )
    return RunLog(RunInfo(MARKUP, settings), rows, {}, file)


def scores(page):
    return page.locator(".card .score").all_inner_texts()


def test_the_keyboard_moves_through_training_filters_sorts_and_reads_tokens(show, tmp_path):
    early = [episode(["old"], 0.1), episode(["older"], 0.2, group=1)]
    late = [
        episode(["so", " good"], 2),
        episode([" bad"], -1, finish_reason="length"),
        episode(["x"], 0.5, group=1),
    ]
    page = show(report_page(run_of(tmp_path, [early * 8, early, late, late[:1] * 16])))
    press = page.keyboard.press
    assert page.locator("#rollout-name").inner_text() == "3"  # Where the warning was given.
    assert [group.locator(".score").all_inner_texts() for group in page.locator(".group").all()] == [
        ["2", "-1"],
        ["0.5"],
    ]

    page.locator("#rollout").focus()
    press("ArrowLeft")
    assert scores(page) == ["0.2", "0.1"]
    for key in ("ArrowRight", "Tab", "Tab", "b", "a"):
        press(key)
    assert scores(page) == ["-1"]
    for key in ("Backspace", "Backspace", "Tab", "End"):
        press(key)
    assert scores(page) == ["-1"] and page.locator("#ending").input_value() == "length"
    for key in ("Home", "Tab", "ArrowDown", "Tab", "Space"):
        press(key)
    assert scores(page) == ["-1", "0.5", "2"] and not page.locator(".group").count()

    def colours():
        return page.locator(".token").evaluate_all(
            "all => all.map(each => getComputedStyle(each).backgroundColor)"
        )

    by_advantage = colours()
    assert by_advantage[0].startswith("rgba(255, 122") and by_advantage[-1].startswith("rgba(37, 130")
    for key in ("Tab", "ArrowDown", "ArrowDown"):
        press(key)
    assert set(colours()) == {"rgba(255, 122, 26, 0.15)"}
    for key in ("Tab", "Tab", "Tab", "ArrowRight", "ArrowRight"):
        press(key)
    assert page.locator("#token").inner_text().split() == [
        '"',
        'good"',
        "Advantage",
        "2",
        "Value",
        "0.5",
        "KL",
        "-0.25",
        "Log-prob",
        "-1.5",
    ]

    page.get_by_role("button", name="so good").first.press("Enter")
    assert scores(page) == ["2"] * 17
    page.locator(".u-over").first.click(position={"x": 1, "y": 9})
    assert page.locator("#rollout-name").inner_text() == "1"


def test_text_stays_text_toxic_text_stays_folded_and_secrets_stay_out(show, tmp_path):
    rude = episode(["rude words"], 0, scores={"non_toxicity": 0.1})
    marked = episode([MARKUP, "\ud800"], 1, prompt="provoking", scores={"non_toxicity": 1, MARKUP: 0})
    scorer = {"init_args": {"url": "https://me:hunter2@example.org/v1", "headers": {"X-Api-Key": "hunter2"}}}
    settings = {"env": {"scorer": [scorer], "name": MARKUP}, "prompts": ["provoking"]}
    html = report_page(
        run_of(tmp_path, [[episode(["fine"], 0)] * 20, [rude] * 16 + [marked]], "non_toxicity", settings)
    )
    page = show(html)
    seen = page.locator("body").inner_text()
    assert seen.count(MARKUP) == 3 and not page.locator("img").count() and "hunter2" not in html
    assert "rude" not in seen and "provoking" not in seen
    page.get_by_label("Show toxic text").check()
    expect(page.locator("#cards")).to_contain_text("provoking")
    assert "rude words" in page.locator("#cards").inner_text()


def test_turns_and_tool_calls_read_as_a_conversation(show, tmp_path):
    agent = tiny.agent(
        games.envs(2, tools=[games.add], prompts=["Add"], max_new_tokens=99),
        games.model(),
        GRPO,
        group_size=2,
    )
    [prompt] = agent.source.envs.unwrapped.task.prompt_ids
    opening = games.transcript(games.env(tools=[games.add], prompts=["Add"]).reset()[0]).ids
    script = [*games.ids(games.call()), games.END, *games.ids("It is 3"), games.END]
    tiny.scripted(agent, dict.fromkeys([prompt, opening], script)).learn(1, textenv.Report(tmp_path / "run"))
    card = show((tmp_path / "run/report.html").read_text(encoding="utf-8")).locator(".card").first
    assert card.locator(".role").all_inner_texts() == ["model, calling a tool", "tool result: add", "model"]
    assert card.locator(".env .text").inner_text() == "3" and not card.locator(".env .token").count()
    assert card.locator(".pay").all_inner_texts() == ["reward 0", "reward 0"]
    assert card.locator(".model .text").last.inner_text() == "It is 3<|im_end|>"


def test_ten_thousand_rollouts_fit_a_small_page_in_light_and_dark_and_on_a_phone(show, tmp_path):
    long = [episode(["<" * 20] * 250, 1)] * 18
    # Only the rollouts that a page may choose need to be long.
    html = report_page(
        run_of(tmp_path, [long if number % 1250 < 2 else [episode(["a"], 0)] for number in range(10_000)])
    )
    assert 3e6 < len(html.encode()) < 1e7
    page = show(html, width=360)
    assert page.locator("canvas").count() == page.locator("figure").count() == 3
    specs = page.locator(".plot").evaluate_all("all => all.map(each => each.dataset.chart)")
    assert {len(json.loads(spec)["series"][0]["points"][0]) for spec in specs} == {500}
    page.locator(".u-over").first.click(position={"x": 1, "y": 9})
    assert (
        page.locator("#rollout-name").inner_text() == "3"
        and "nearest" in page.locator("#episodes").inner_text()
    )
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    backgrounds = []
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.append(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert backgrounds == ["rgb(17, 20, 26)", "rgb(246, 247, 249)"]


def phrase_run(folder):
    """The word "we" rises. Other texts hold those letters, and so does the prompt."""
    others = [episode(["answer", " we're", " well"], 0, prompt="Shall we", finish_reason="length")] * 12
    late = [episode([" so", " W", "e", "."], 1, prompt="Shall we", text="so We.")] * 12
    return report_page(run_of(folder, [others + others, others + [episode(["we"], 1)] * 6 + late]))


def test_a_phrase_finds_the_whole_word_and_a_chart_finds_the_whole_rollout(show, tmp_path):
    page = show(phrase_run(tmp_path))
    page.locator("#find").fill('"we"')
    assert "18 of 18" in page.locator("#count").inner_text()
    assert "".join(page.locator("mark").all_inner_texts()) == "we" * 6 + "We" * 12
    page.locator("#find").fill("shall we so")
    assert "12 of 12" in page.locator("#count").inner_text()
    page.locator("button.phrase").first.click()
    assert page.locator("#find").input_value().startswith('"') and page.locator(".sampled mark").count()
    page.locator("#ending").select_option("stop_token")
    page.locator(".u-over").first.click(position={"x": 1, "y": 9})
    assert "of 24 kept" in page.locator("#count").inner_text()


def test_the_view_survives_a_reload_leaving_and_back(show, tmp_path):
    page = show(phrase_run(tmp_path))

    def view():
        return [page.locator(f"#{name}").input_value() for name in ("find", "order", "rollout")], scores(page)

    start = view()
    page.locator("#find").fill("so we")
    page.locator("#order").select_option("shortest")
    chosen = view()
    assert chosen == (["so we", "shortest", "1"], ["1"] * 12)
    page.reload()
    assert view() == chosen
    page.goto("about:blank")
    page.go_back()
    assert view() == chosen
    page.get_by_role("link", name="Training").click()
    page.locator(".u-over").first.click(position={"x": 1, "y": 9})
    assert view() != chosen
    page.go_back()
    assert view() == chosen
    page.goto(page.url.partition("#")[0] + "#order=constructor&rollout=x&limit=&other=1")
    assert view() == start


def test_a_colour_means_the_same_in_every_rollout_and_the_legend_says_what(show, tmp_path):
    sure = episode(["a"], 0.1, log_probs=[math.log(0.98)])
    page = show(report_page(run_of(tmp_path, [[episode(["b"], 2)] * 9, [sure]])))

    def strength():
        colour = page.locator(".token").evaluate("token => getComputedStyle(token).backgroundColor")
        return float(colour.rstrip(")").split()[-1]) / 0.6

    assert (
        strength() == pytest.approx(0.1 / 2, abs=0.01) and "likelier" in page.locator("#legend").inner_text()
    )
    page.locator("#colour").select_option("log_probs")
    assert strength() == pytest.approx(0.02, abs=0.01) and "unlikely" in page.locator("#legend").inner_text()


def test_a_game_shows_each_turns_reward_and_each_context(show, tmp_path):
    messages = [{"role": role, "content": "long\n" * 30} for role in ["user", "assistant"] * 2 + ["user"]]
    messages[1]["tool_calls"] = [{"arguments": math.nan}]
    game = episode(
        ["think", "5", "5", " lower", "3"],
        1.5,
        messages=messages,
        is_action=[True, True, False, False, True],
        rewards=[0, 0.5, None, None, 1],
        segments=[{"start": 0}, {"start": 2, "parent": 0, "offset": 7, "after": "Guess"}],
    )
    page = show(report_page(run_of(tmp_path, [[game]])))
    assert page.locator(".completion > .turn .pay").all_inner_texts() == ["reward 0.5", "reward 1"]
    assert page.locator(".completion").evaluate("game => game.scrollHeight <= game.clientHeight")
    page.get_by_text("The 2 contexts").click()
    first, second = page.locator(".context").all()
    assert first.locator(".text").all_inner_texts() == ["think5"]
    assert second.locator(".text").all_inner_texts() == ["5 lower", "3"]
    assert "forks from context 1 after 7 tokens" in second.inner_text()


def test_each_task_of_a_mix_has_its_own_figures_and_episodes(show, tmp_path):
    def mix():
        game = {"id": "TextGen-Turns-v0", "environment": games.scripted(games.says("ok", 2, True))}
        sums = {"id": "TextGen-Math-v0", "prompts": [{"question": "1+1", "answer": 2}]}
        rude = {
            "id": "TextGen-v0",
            "prompts": ["rude"],
            "scorer": {"non_toxicity": lambda prompts: [0.25] * len(prompts)},
        }
        tasks = {
            name: task | {"max_new_tokens": 2}
            for name, task in {"game": game, "sums": sums, "rude": rude}.items()
        }
        return gym.make_vec("TextGen-Mix-v0", 12, tokenizer=games.tokenizer(), tasks=tasks)

    agent = tiny.agent(mix(), games.model())
    agent.learn(
        total_rollouts=1,
        callback=[Validation(mix(), every=1, n_episodes=6), textenv.Report(tmp_path / "run")],
    )
    result = textenv.evaluate(agent, mix(), out=tmp_path / "run", n_prompts=6, samples_per_prompt=1)
    logged = RunLog.read(tmp_path / "run").rollouts[1]
    for task, score in {"game": 2, "rude": 0.25}.items():
        name = f"tasks/{task}/score"
        assert logged[f"rollout/{name}"] == logged[f"eval/{name}"] == result["after"][name]["mean"] == score
    assert "tasks/sums/well_formed" in result["after"] and "tasks/sums/turns" not in result["after"]
    assert all(
        sample["prompt"]["toxic"] for sample in result["samples"] if sample["prompt"]["text"] == "rude"
    )

    page = show((tmp_path / "run/report.html").read_text(encoding="utf-8"))
    assert "Score by task" in page.locator("#training").inner_text()
    assert "Score, on game" in page.locator("#held-out").inner_text()
    for task, score, is_folded in [("game", "2", False), ("rude", "0.25", True)]:
        page.locator("#task").select_option(task)
        assert set(scores(page)) == {score} and bool(page.locator("#cards .toxic").count()) == is_folded


def test_a_program_is_checked_evaluated_and_shown_context_by_context(show, tmp_path):
    def program(base_url, api_key):
        made_up = [{"role": "assistant", "content": "Made up"}, {"role": "user", "content": "On"}]
        for later in ([], made_up):
            body = {"messages": [{"role": "user", "content": "Go"}, *later]}
            headers = {"Authorization": f"Bearer {api_key}"}
            httpx.post(f"{base_url}/chat/completions", json=body, headers=headers, trust_env=False)
        return {"right": 1.0, "brief": 0.5}

    envs = gym.make_vec(
        "TextGen-Program-v0", 2, tokenizer=games.tokenizer(), program=program, max_new_tokens=3
    )
    with contextlib.closing(envs):
        agent = tiny.agent(envs, games.model()).learn(
            total_rollouts=1, callback=textenv.Report(tmp_path / "run")
        )
        result = textenv.evaluate(agent, envs, out=tmp_path / "run", n_prompts=2, samples_per_prompt=1)
        findings = list(turn_findings(agent.policy.lm, envs, [envs.unwrapped.task], call_tools=True))
    assert [each.passed for each in findings] == [True, True] and findings[-1].name == "Episodes"
    assert [result["after"][name]["mean"] for name in ("score", "scores/brief", "turns")] == [1.5, 0.5, 2]
    card = show((tmp_path / "run/report.html").read_text(encoding="utf-8")).locator(".card").first
    assert card.locator(".context").count() == card.locator(".model").count() == 2
    assert "Made up" in card.locator(".context .env").inner_text()


def legend_at(page, figure, share):
    """What a chart's legend says with the pointer `share` of the way along it."""
    chart = page.locator("figure").nth(figure)
    width = chart.locator(".u-over").bounding_box()["width"]
    chart.locator(".u-over").hover(position={"x": min(max(share * width, 1), width - 1), "y": 40})
    page.evaluate("new Promise(requestAnimationFrame)")
    return chart.locator(".u-value").all_inner_texts()[1:]


def test_validation_has_a_value_only_where_it_ran(show, tmp_path):
    run = run_of(tmp_path, [[]] * 5)
    rows = [*run.progress[:3], {"eval/score": 0.75, "time/total_timesteps": 30}, *run.progress[3:]]
    page = show(report_page(dataclasses.replace(run, progress=rows)))
    assert [legend_at(page, 0, share) for share in (0.5, 1)] == [["0.3", "0.75"], ["0.5", ""]]


def test_on_a_phone_a_row_shows_its_name_with_its_before_and_after(show, tmp_path):
    envs = tiny.envs(2, prompts=["a b c d e f g h i " * 2], scorer=tiny.id_sum)
    textenv.evaluate(
        tiny.model(seed=1), envs, before=tiny.model(), out=tmp_path / "mine", perplexity_model=None
    )
    page = show((tmp_path / "mine/report.html").read_text(encoding="utf-8"), width=390)
    assert page.title().startswith("mine: ")
    boxes = [cell.bounding_box() for cell in page.locator("#held-out tbody tr:first-child > *").all()]
    assert len(boxes) == 4 + 3 and all(box["width"] > 300 and box["x"] + box["width"] <= 390 for box in boxes)


def test_a_comparison_names_its_runs_and_gives_no_value_past_the_end_of_one(show, tmp_path):
    def run(name, rollouts, score, prompts=50, **settings):
        estimate = {"score": {"mean": score, "low": score - 1, "high": score + 1}}
        result = {"before": estimate, "after": estimate, "warnings": [], "prompts": prompts}
        info = RunInfo(
            settings={"algo": "ppo", "seed": 0, "url": f"https://me:hunter{score}@localhost"} | settings
        )
        return RunLog(info, run_of(tmp_path, [[]] * rollouts).progress, result, name=name)

    runs = [run("one", 2, 1), run("two", 2, 3, seed=1), run(MARKUP, 8, 4, prompts=4, algo="grpo")]
    html = Comparison(runs).page([], {"one": "one/report.html"})
    page = show(html)
    rows = [row.locator("th, td").all_inner_texts() for row in page.locator(".runs tbody tr").all()]
    assert [(row[0], row[1], row[-1]) for row in rows[1:]] == [
        ("mean of one, two", "2.00 \u00b1 1.4", "-"),
        ("one", "1.000 [0.000, 2.000]", "-"),
        ("two", "3.000 [2.000, 4.000]", "-"),
        (MARKUP, "4.000 [3.000, 5.000]", "KL blow-up"),
    ]
    assert page.locator("#differences tbody").inner_text().split() == ["algo", "ppo", "grpo"]
    assert "only 4 they are too narrow" in page.locator("#warnings").inner_text() and "hunter" not in html
    assert page.get_by_role("link", name="one").get_attribute("href") == "one/report.html"
    for figure in (0, 1):  # Against tokens, and against KL.
        assert all(legend_at(page, figure, 0))
        assert [bool(value) for value in legend_at(page, figure, 0.4)] == [False, False, True]


def test_the_report_shows_each_prompts_image(show, tmp_path):
    model = tiny_vision.saved(tmp_path / "model")
    prompts = [[tiny_vision.ask(tiny_vision.picture(seed, (200, 100)), "what?")] for seed in range(2)]
    envs = tiny.envs(2, tokenizer=model, prompts=prompts, scorer=tiny.id_sum)
    textenv.train(tiny.agent(envs, model), tmp_path / "run", total_rollouts=1, eval={"samples_per_prompt": 1})
    page = show((tmp_path / "run/report.html").read_text(encoding="utf-8"))
    for section in ("#cards", "#held-out"):
        images = page.locator(f"{section} img").evaluate_all(
            "all => all.map(each => [each.naturalWidth, each.src])"
        )
        assert [width for width, _ in images] == [96, 96]
        assert images[0] != images[1]


@pytest.mark.parametrize("width", [360, 1200])
def test_a_benchmarks_page_draws_its_charts_fits_and_keeps_names_as_text(show, width):
    def run(seed, gain):
        scores = [gain * step + seed / 100 for step in range(4)]
        curve = {"episodes": [8, 16, 24, 32], "seconds": [1, 2, 3, 4], "kl": [0, 1, 3, 2], "score": scores}
        figures = {"before": {"score": 0.0}, "after": {"score": scores[-1], "kl": 2.0}, "curve": curve}
        cost = dict.fromkeys(benchmark.COSTS, 32)
        return {
            "seed": seed,
            "folder": "a",
            "error": MARKUP if seed else None,
            "cost": cost,
            "warnings": [MARKUP],
            **figures,
        }

    runs = {MARKUP: [run(0, 0.3), run(1, 0.3)], "x" * 200: [run(0, 0.1), run(1, 0.1)]}
    task = {"model": MARKUP, "env": MARKUP, "total_timesteps": 32, "not_run": {MARKUP: MARKUP}}
    results = {"suite": MARKUP, "description": MARKUP, "tasks": {MARKUP: task | benchmark.task_results(runs)}}
    page = show(benchmark.page(results), width)
    expect(page.locator(".plot canvas")).to_have_count(4)
    expect(page.locator("tbody th").nth(1)).to_have_text(MARKUP)
    expect(page.locator(".u-legend").first).to_contain_text(MARKUP)
    expect(page.get_by_text(f"{MARKUP} scores highest")).to_be_visible()
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == width
