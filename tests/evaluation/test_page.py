"""The report in a real browser."""

import json
import os
import shutil
from pathlib import Path

import games
import pytest
import tiny
from playwright.sync_api import expect, sync_playwright

import textenv
from textenv.agents import GRPO
from textenv.evaluation import comparison
from textenv.evaluation.episodes import EpisodeFile
from textenv.evaluation.report import run_page
from textenv.evaluation.run import Run, Setup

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
        "request": lambda request: request.url.endswith("page.html") or problems.append(request.url),
    }

    def opened(html, width=1200):
        (tmp_path / "page.html").write_text(html, encoding="utf-8")
        tab.set_viewport_size({"width": width, "height": 800})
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
    return Run(Setup(MARKUP, settings), rows, {}, file)


def scores(page):
    return page.locator(".card .score").all_inner_texts()


def test_the_keyboard_moves_through_training_filters_sorts_and_reads_tokens(show, tmp_path):
    early = [episode(["old"], 0.1), episode(["older"], 0.2, group=1)]
    late = [
        episode(["so", " good"], 2),
        episode([" bad"], -1, finish_reason="length"),
        episode(["x"], 0.5, group=1),
    ]
    page = show(run_page(run_of(tmp_path, [early * 8, early, late, late[:1] * 16])))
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
    for key in ("Tab", "ArrowRight", "ArrowRight"):
        press(key)
    assert set(colours()) == {"rgba(255, 122, 26, 0.6)"}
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
    scorer = {"init_args": {"url": "https://me:hunter2@example.org/v1", "headers": {"X": "hunter2"}}}
    settings = {"env": {"scorer": [scorer], "name": MARKUP}, "prompts": ["provoking"]}
    html = run_page(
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
    assert card.locator(".model .text").last.inner_text() == "It is 3<|im_end|>"


def test_ten_thousand_rollouts_fit_a_small_page_in_light_and_dark_and_on_a_phone(show, tmp_path):
    long = [episode(["<" * 20] * 250, 1)] * 18
    # Only the rollouts that a page may choose need to be long.
    html = run_page(
        run_of(tmp_path, [long if number % 1250 < 2 else [episode(["a"], 0)] for number in range(10_000)])
    )
    assert 3e6 < len(html.encode()) < 1e7
    page = show(html, width=360)
    assert page.locator("canvas").count() == page.locator("figure").count() == 3
    specs = page.locator(".plot").evaluate_all("all => all.map(each => each.dataset.chart)")
    assert {len(json.loads(spec)["series"][0]["points"][0]) for spec in specs} == {500}
    page.locator("#rollout").press("Home")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    backgrounds = []
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.append(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert backgrounds == ["rgb(17, 20, 26)", "rgb(246, 247, 249)"]


def test_a_comparison_draws_every_run_and_carries_its_warnings(show, tmp_path):
    estimate = {"score": {"mean": 1, "low": 0, "high": 2}}
    result = {"before": estimate, "after": estimate, "warnings": []}
    runs = [
        Run(
            Setup(f"run {count}", {"algo": "ppo", "seed": 0, "n": count}),
            run_of(tmp_path, [[]] * count).progress,
            result,
        )
        for count in range(1, 11)
    ]
    page = show(comparison.comparison_page(comparison.grouped(runs), []))
    assert page.locator("figure").first.locator(".u-label").all_inner_texts()[1:] == [
        run.setup.title for run in runs
    ]
    cells = page.locator(".figures tbody td:last-child").all_inner_texts()
    assert cells == ["-"] * 3 + ["KL blow-up"] * 8
    assert "KL blow-up" in page.locator("#warnings").inner_text()
