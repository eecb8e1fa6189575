import json
import re
from pathlib import Path

import pytest
import tiny
import yaml

from textenv.agents import PPO
from textenv.cli import config, main
from textenv.cli.parser import CommandLine
from textenv.config.importing import ALGORITHMS
from textenv.recipes import RECIPES
from textenv.runs.schema import algorithm

CONFIG = """
model: model
prompts: prompts.csv
total_timesteps: 100
env:
  scorer: rewards.py:matches
  max_new_tokens: 4
agent:
  learning_rate: 1e-3
  n_envs: 8
eval:
  perplexity_model: model
  samples_per_prompt: 2
"""
REWARDS = """
calls = []
def matches(completions, wanted):
    return [text.split().count(word) for text, word in zip(completions, wanted)]
def breaks(completion_ids):
    calls.append(1)
    return [sum(ids) if len(calls) < 2 else float("nan") for ids in completion_ids]
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's folder, with a model, prompts, a scorer and a config."""
    folder = tmp_path / "project"
    tiny.saved(folder / "model")
    (folder / "prompts.csv").write_text("prompt,wanted\n" + "".join(f"{text},a\n" for text in tiny.PROMPTS))
    (folder / "rewards.py").write_text(REWARDS)
    (folder / "job.yaml").write_text(CONFIG)
    monkeypatch.chdir(folder)
    return folder


def exported(run):
    return Path(run, "model", "model.safetensors").read_bytes()


@pytest.mark.slow
def test_a_run_folder_is_whole_and_its_config_repeats_the_run_from_anywhere(project, monkeypatch, capsys):
    assert main(["train", "job.yaml", "--out", "run", "--seed=3", "--agent.sampling.top_k", "9"]) == 0
    assert "Perplexity" in capsys.readouterr().out
    run = project / "run"
    expected = {
        "config.yaml",
        "checkpoints",
        "model",
        "tensorboard",
        "progress.jsonl",
        "episodes.jsonl",
        "run.json",
        "eval.json",
        "samples.jsonl",
        "report.html",
    }
    assert {path.name for path in run.iterdir()} == expected
    [checkpoint] = (run / "checkpoints").iterdir()
    agent = PPO.load(checkpoint)
    assert (agent.learning_rate, agent.sampling.top_k, agent.seed) == (1e-3, 9, 3)
    assert yaml.safe_load((run / "config.yaml").read_text())["agent"]["clip_range"] == 0.2
    result = json.loads((run / "eval.json").read_text())
    assert {"score", "perplexity", "dist_2", "words", "kl"} <= result["after"].keys()
    assert "torch" in result["versions"] and str(project / "model") in result["revisions"]

    monkeypatch.chdir(project.parent)
    assert main(["train", str(run / "config.yaml"), "--out", "again"]) == 0
    assert exported("again") == exported(run)
    assert main(["eval", str(run), "--out", "measured"]) == 0
    assert json.loads(Path("measured/eval.json").read_text())["after"] == result["after"]


def test_eval_measures_a_model_alone(project, capsys):
    assert main(["eval", "job.yaml", "--eval.split", "all", "--eval.perplexity_model", "null"]) == 0
    captured = capsys.readouterr()
    assert "6 prompts" in captured.err and "Score" in captured.out
    assert "with only 6 they are too narrow" in captured.err
    assert "After" not in captured.out and "Perplexity" not in captured.out


def test_generate_follows_a_runs_limits(project, capsys):
    main(["train", "job.yaml", "--out", "run", "--env.max_new_tokens", "2"])
    capsys.readouterr()
    assert main(["generate", "run", "a b", "007", "--seed", "0"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 2 and max(len(line.split()) for line in lines) == 2
    assert main(["generate", "model", "--prompts", "prompts.csv", "--json", "--deterministic"]) == 0
    assert [json.loads(line)["prompt"] for line in capsys.readouterr().out.splitlines()] == tiny.PROMPTS


def test_wrappers_and_several_scorers_come_from_yaml(project):
    score = {"class_path": "textenv.scorers.DegeneracyPenalty", "init_args": {"min_words": 3}}
    wrappers = [
        {
            "class_path": "textenv.wrappers.vector.Score",
            "init_args": {"scorer": {"fresh": score}, "weights": [2]},
        },
        {"class_path": "textenv.wrappers.vector.KLPenalty", "init_args": {"coef": 0.3}},
    ]
    (project / "job.yaml").write_text(CONFIG + yaml.safe_dump({"wrappers": wrappers}))
    assert main(["train", "job.yaml", "--out", "run"]) == 0
    first = json.loads((project / "run/progress.jsonl").read_text().splitlines()[0])
    assert first["train/kl_coef"] == 0.3
    assert first["rollout/score"] == pytest.approx(
        first["rollout/scores/matches"] + 2 * first["rollout/scores/fresh"]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "Did you mean 'train'"),
        ("train --out run", "Name a recipe"),
        ("train toxicty --out run", "Did you mean 'toxicity'"),
        ("train missing.yaml --out run", "Cannot read missing.yaml"),
        ("train job.yaml", "--out DIR"),
        ("train job.yaml --out model", "never overwritten"),
        ("train job.yaml --out run --prompts missing.csv", "missing.csv"),
        ("train job.yaml --out run --model ./missing", "no such model folder"),
        ("train job.yaml --out run --eval.perplexity_model ./missing", "no such model folder"),
        ("train job.yaml --out run --eval.toxicity_model ./missing", "no such model folder"),
        ("train job.yaml --out run --agent.lerning_rate 1", "Did you mean 'agent.learning_rate'"),
        ("train job.yaml --out run --kl_coef 1", "Did you mean 'agent.kl_coef'"),
        ("train job.yaml --out run --agent.n_epochs many", "agent.n_epochs"),
        ("train job.yaml --out run --agent.sampling.temperature 0", "temperature must be above 0"),
        ("train job.yaml --out run --total_timesteps 0", "total_timesteps"),
        ("train job.yaml --out run --algo ppoo", "Did you mean 'ppo'"),
        ("train job.yaml --out run --env.id TextGen-v9", "Did you mean 'TextGen-v0'"),
        ("train job.yaml --out run --env.scorer rewards.py:match", "Did you mean 'matches'"),
        ("train job.yaml --out run --env.scorer null", "There is no reward"),
        ("train job.yaml --out run --env.scorer textenv.scorers.Classifier", "missing a required argument"),
        ("train job.yaml --out run --env.max_prompt_tokens 5", "prompts.csv, line 5 is too long"),
        ("generate model", "either prompts"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_no_run(arguments, message, project, capsys):
    assert main(arguments.split()) == 2
    error = capsys.readouterr().err
    assert message in error and error.count("error:") == 1
    assert not (project / "run").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("agent:\n  n_epoch: 1", "Did you mean 'agent.n_epochs'"),
        ("seed: soon", "seed"),
        ("env: TextGen-v0", "env holds settings"),
        ("format: 99", "newer format"),
        ("- a list", "name: value"),
        ("a: [", "Cannot read"),
    ],
)
def test_a_bad_config_is_refused(text, message, project, capsys):
    (project / "bad.yaml").write_text(text)
    assert main(["train", "bad.yaml", "--out", "run"]) == 2
    assert message in capsys.readouterr().err


def test_a_scorer_that_fails_mid_run_costs_no_training(project, capsys):
    assert main(["train", "job.yaml", "--out", "run", "--env.scorer", "rewards.py:breaks"]) == 2
    assert "'breaks' returned nan" in capsys.readouterr().err
    [checkpoint] = (project / "run/checkpoints").iterdir()
    assert PPO.load(checkpoint).policy.updates == 2


@pytest.mark.slow
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_algorithm_is_chosen_by_name_and_obeys_a_mask_from_yaml(algo, project, capsys):
    mask = {"class_path": "textenv.wrappers.vector.ActionMask", "init_args": {"allowed_tokens": ["a", "c"]}}
    settings = yaml.safe_load(CONFIG) | {"wrappers": [mask]}
    settings["agent"]["gae_lambda"] = 0.9
    (project / "job.yaml").write_text(yaml.safe_dump(settings))
    teacher = ["--agent.teacher", "model"] if algo == "distill" else []
    assert main(["train", "job.yaml", "--out", "run", "--algo", algo, *teacher]) == 0
    assert ("has no gae_lambda" in capsys.readouterr().err) == (algo in ("grpo", "rloo", "quark", "distill"))
    assert type(algorithm(algo).load(next((project / "run/checkpoints").iterdir()))).__name__.lower() == algo
    assert main(["eval", "run", "--out", "again"]) == 0
    first, second = (
        json.loads(Path(folder, "eval.json").read_text())["after"] for folder in ("run", "again")
    )
    assert first == second
    capsys.readouterr()
    assert main(["generate", "run", *tiny.PROMPTS, "--min_new_tokens", "4"]) == 0
    assert set(capsys.readouterr().out.split()) <= {"a", "c"}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_parses_and_the_docs_have_its_command(recipe, capsys):
    command = yaml.safe_load(RECIPES[recipe].read_text(encoding="utf-8")).get("command", "train")
    assert main([command, recipe, *(["--reward_model", "mine"] if recipe == "ppo-max" else [])]) == 2
    assert "--out DIR" in capsys.readouterr().err
    pages = "".join(
        page.read_text(encoding="utf-8") for page in Path(__file__).parents[2].glob("docs/**/*.md")
    )
    assert recipe.startswith("toxicity") or f"textenv {command} {recipe} " in pages


@pytest.mark.parametrize("recipe", [name for name in RECIPES if name.startswith("toxicity")])
def test_a_toxicity_recipe_is_found_by_its_algorithm_and_has_a_result_over_seeds(recipe):
    # NLPO's published settings did not reproduce: https://github.com/allenai/RL4LMs/issues/28
    settings = config.parse(recipe, CommandLine.of([]))
    assert config.parse("toxicity", CommandLine.of(["--algo", settings["algo"]])) == settings
    results = (Path(__file__).parents[2] / "docs/results/benchmark.md").read_text(encoding="utf-8")
    assert re.search(rf"^\| {settings['algo']} \|.*\| 3 \|$", results, re.MULTILINE | re.IGNORECASE)


def test_list_and_help(capsys):
    assert main(["list"]) == main([]) == 0
    shown = capsys.readouterr().out
    assert all(name in shown for name in [*RECIPES, "TextGen-Toxicity-v0", "ppo", "generate"])
    with pytest.raises(SystemExit, match="0"):
        main(["train", "toxicity", "--help"])
    assert "passes over each rollout" in " ".join(capsys.readouterr().out.split())
