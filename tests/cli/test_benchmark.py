"""`textenv benchmark`."""

import json
import shutil
from pathlib import Path

import pytest
import scipy.stats

from textenv.cli import main
from textenv.cli.parser import CommandLine
from textenv.cli.suite import SUITES, Suite
from textenv.evaluation.report.benchmark import as_text, over_seeds, task_results

SUITE = """
description: Mine
tasks:
  ../a cycle:
    model: tiny
    prompts: prompts.txt
    total_timesteps: 48
    env: {scorer: "code.py:reward", max_new_tokens: 3}
    eval: {perplexity_model: null, samples_per_prompt: 2}
    checkpoints: {every: 1}
    agent: {n_envs: 8, n_epochs: 1, learning_rate: 1e-2}
    algorithms:
      ppo: {clip_range: 0.3}
      raises: {algo: "code.py:Raises"}
      dies: {algo: "code.py:Dies"}
      stops: {algo: "code.py:Stops", clip_range: 0.3}
      a2c: {not_run: Not today.}
"""
CODE = """
import os, signal, time, multiprocessing
from textenv.agents import PPO

def reward(completions):
    return [text.count("a") for text in completions]

class Raises(PPO):
    def train(self, rollout):
        raise KeyError("mine")

class Dies(PPO):
    def train(self, rollout):
        os._exit(7)

class Stops(PPO):
    def train(self, rollout):
        super().train(rollout)
        if self.n_rollouts == 0:
            os.kill(multiprocessing.parent_process().pid, signal.SIGINT)
            time.sleep(1)
"""


@pytest.fixture
def benchmark(tmp_path, monkeypatch, capsys):
    (tmp_path / "suite" / "tiny").mkdir(parents=True)  # It is not what `model: tiny` means.
    shutil.copy(SUITES["tiny"].with_name("tiny_prompts.txt"), tmp_path / "suite" / "prompts.txt")
    (tmp_path / "suite" / "code.py").write_text(CODE)
    monkeypatch.chdir(tmp_path)

    def run(line, status=0, suite=SUITE):
        (tmp_path / "suite" / "mine.yaml").write_text(suite)
        found = main(["benchmark", "--suite", "suite/mine.yaml", "--out", "out", *line.split()])
        printed = "".join(capsys.readouterr())
        assert found == status, printed
        return printed

    return run


def task_in(folder):
    return json.loads((folder / "out" / "results.json").read_text())["tasks"]["../a cycle"]


@pytest.mark.slow
def test_a_run_that_fails_ends_no_other_and_finished_runs_are_kept(benchmark, tmp_path):
    printed = benchmark("raises dies ppo a2c --seeds 1", status=1)
    assert "2 of 3 runs failed" in printed
    runs = {name: each["runs"] for name, each in task_in(tmp_path)["algorithms"].items()}
    assert "KeyError" in runs["raises"][0]["error"]
    assert "status 7" in runs["dies"][0]["error"]
    assert "Not today." in printed
    evaluation = (tmp_path / "out" / runs["ppo"][0]["folder"] / "eval.json").resolve()
    assert evaluation.is_relative_to(tmp_path / "out")
    assert runs["ppo"][0]["after"]["score"] == json.loads(evaluation.read_text())["after"]["score"]["mean"]

    written = evaluation.stat().st_mtime_ns
    benchmark("PPO sb3:PPO --seeds 2")
    assert evaluation.stat().st_mtime_ns == written
    ours, theirs = (each["runs"] for each in task_in(tmp_path)["algorithms"].values())
    assert [run["before"] for run in ours] == [run["before"] for run in theirs]
    assert ours[0]["after"] != ours[1]["after"]
    assert "total_timesteps=48" in benchmark("ppo --total_timesteps 96", status=2)
    (tmp_path / "suite" / "code.py").write_text(CODE + "\n# Edited.")
    assert "has changed" in benchmark("ppo", status=2)


@pytest.mark.slow
def test_it_goes_on_after_ctrl_c_to_the_result_of_an_unbroken_run(benchmark, tmp_path):
    benchmark("stops ppo --seeds 1", status=130)
    assert not list(tmp_path.glob("out/*/*/*/eval.json"))
    benchmark("stops ppo --seeds 1")
    broken, whole = (each["runs"][0] for each in task_in(tmp_path)["algorithms"].values())
    assert (broken["after"], broken["curve"]["score"]) == (whole["after"], whole["curve"]["score"])


@pytest.mark.parametrize(
    ("line", "old", "new", "message"),
    [
        ("ppo pop", "", "", "Did you mean 'ppo'"),
        ("ppo --seed 3", "", "", "--seeds"),
        ("a2c", "", "", "Not today"),
        ("ppo --suite tinny", "", "", "Did you mean 'tiny'"),
        ("ppo --out suite", "", "", "already exists"),
        ("ppo", "clip_range", "clip_rang", "clip_range"),
        ("ppo", "ppo: {clip_range: 0.3}", "ppo: {total_timesteps: 9}", "total_timesteps"),
        ("ppo", "total_timesteps", "total_rollouts", "differ in size"),
        ("ppo", "ppo: {", "pppo: {", "Did you mean 'ppo'"),
        ("ppo", "a2c:", "PPO:", "letter case"),
        ("ppo", "../a cycle", '"a\\nb"', "line break"),
        ("ppo", "tasks:", "task:", "Did you mean 'tasks'"),
        ("ppo", "model: tiny", "seed: 1", "sets seed"),
        ("ppo", "{clip_range: 0.3}", "fast", "name: value"),
    ],
)
def test_bad_input_is_refused_before_any_run(benchmark, tmp_path, line, old, new, message):
    assert message in benchmark(line, status=2, suite=SUITE.replace(old, new))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", SUITES)
def test_a_packaged_suite_gives_every_algorithm_the_same_task(name, tmp_path):
    suite = Suite.read(name, {})
    for task in suite.tasks:
        names = ("ppo", "a2c", "grpo", "rloo", "nlpo", "quark", "sb3:PPO")
        plans = [suite.config(task, each, CommandLine.of([]), tmp_path) for each in names]
        first, *others = (plan | {"algo": None, "agent": None} for plan in plans if isinstance(plan, dict))
        assert others == [first] * len(others)


def test_an_algorithm_that_the_suite_lacks_gets_the_options_of_its_base(benchmark, tmp_path):
    (tmp_path / "suite" / "mine.yaml").write_text(SUITE)
    suite = Suite.read("suite/mine.yaml", {})
    config = suite.config("../a cycle", "suite/code.py:Dies", CommandLine.of([]), tmp_path)
    assert (config["agent"]["clip_range"], config["agent"]["learning_rate"]) == (0.3, 1e-2)


def test_stored_results_of_format_1_follow_from_their_runs():
    stored = json.loads((Path(__file__).parents[1] / "releases/benchmark1/results.json").read_text())
    for task in stored["tasks"].values():
        runs = {name: each["runs"] for name, each in task["algorithms"].items()}
        assert task | task_results(runs) == task
    assert "sb3:PPO" in as_text(stored)


@pytest.mark.parametrize("values", [[1, 2], [0.1, 0.5, 0.2], list(range(40))])
def test_the_interval_over_seeds_is_students(values):
    found, expected = over_seeds(values), scipy.stats.ttest_1samp(values, 0).confidence_interval()
    assert (found["low"], found["high"]) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("first", "second", "winner"),
    [
        ([0.9, 0.91, 0.92], [0.1, 0.2, 0.3], "first"),
        ([0.1, 0.2, 0.3], [0.9, 0.91, 0.92], "second"),
        ([0.9, 0.91, 0.92], [0.6, 0.7, 0.8], None),
        ([1.0, 1.0], [1.0, 1.0], None),
        ([0.9], [0.1], None),
        ([0.9, 0.91, None], [0.1, 0.11, 0.12], None),
    ],
)
def test_a_winner_is_named_only_if_its_interval_is_clear_of_the_others(first, second, winner):
    def runs(scores):
        ends = [{"before": {}, "after": {"score": score}, "cost": {}} if score else {} for score in scores]
        return [{"seed": seed} | end for seed, end in enumerate(ends)]

    assert task_results({"first": runs(first), "second": runs(second)})["winner"] == winner
