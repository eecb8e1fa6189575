"""`textenv train` and `textenv eval` on an env of turns."""

import json
from pathlib import Path

import pytest
import turn_project
from turn_project import events, lines

from textenv.cli import config as configs
from textenv.cli import main
from textenv.cli.building import Builder
from textenv.cli.options import parser_of
from textenv.envs.turn_batch import SEEDS

pytestmark = pytest.mark.filterwarnings("ignore::textenv.TrainingWarning")


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(turn_project.make(tmp_path / "project"))
    return Path.cwd()


def builder(*flags):
    return Builder(configs.parse(parser_of("eval"), "job.yaml", flags))


def result(run="run"):
    return json.loads(Path(run, "eval.json").read_text())


@pytest.mark.slow
def test_a_run_plays_fixed_episodes_and_measures_its_turns(project, capsys):
    assert (
        main(["train", "job.yaml", "--out", "run", "--validation.n_prompts=3", "--validation.every=1"]) == 0
    )
    seeds = [seed for seed, _ in events("reset")]
    assert len({seed for seed in seeds if seed < SEEDS}) == 8
    assert sorted(seed - 2 * SEEDS for seed in seeds if seed >= 2 * SEEDS) == [0, 0, 1, 1, 2, 2]
    # Before, after, and for the KL.
    assert sorted(seed - SEEDS for seed in seeds if SEEDS <= seed < 2 * SEEDS) == sorted([*range(5)] * 3)
    assert len(events("closed")) == len(events("made"))

    # These five seeds ask for 1, 2, 3, 4 and 1 turns, and there may be 3.
    found = result()
    for side in ("before", "after"):
        means = {name: value["mean"] for name, value in found[side].items()}
        assert means["turns"] == pytest.approx(2)
        assert {name: mean for name, mean in means.items() if "/" in name} == pytest.approx(
            {"endings/terminated": 0.8, "endings/max_turns": 0.2}
        )
        assert not means.keys() & {"perplexity", "dist_1", "words"}
        shown = [sample[side] for sample in found["samples"]]
        assert [len(each["messages"]) for each in shown] == [3, 5, 7, 7, 3]
        said = [[m["content"] for m in each["messages"] if m["role"] == "assistant"] for each in shown]
        returns = [sum(sum(text.encode()) % 7 / 7 for text in texts) for texts in said]
        assert means["score"] == pytest.approx(sum(returns) / 5)
    assert found["settings"]["perplexity_model"] is None
    table = capsys.readouterr().out
    assert all(label in table for label in ("Turns", "Ending: max_turns", "80.0%", "Failed tool calls"))

    logged = lines("run/progress.jsonl")
    first = [1 + seed % 4 for seed in seeds[:4]]
    assert logged[0]["rollout/turns"] == sum(min(turns, 3) for turns in first) / 4
    assert logged[0]["rollout/endings/max_turns"] == first.count(4) / 4
    assert [row["eval/turns"] for row in logged if "eval/turns" in row] == [2, 2]


@pytest.mark.slow
def test_rows_keep_their_seeds_and_validation_takes_its_own(project):
    Path("rows.jsonl").write_text("".join(json.dumps({"level": level}) + "\n" for level in range(10)))
    flags = ["--prompts=rows.jsonl", "--validation.n_prompts=2", "--validation.every=1", "--total_rollouts=2"]
    assert main(["train", "job.yaml", "--out", "run", *flags]) == 0
    played = [{(seed, row["level"]) for seed, row in events("reset") if seed // SEEDS == n} for n in range(3)]
    training, test, validation = ({level for _, level in each} for each in played)
    assert (len(training), len(test), len(validation)) == (7, 1, 2)
    assert training | test | validation == set(range(10))
    assert (len(played[1]), len(played[2])) == (1, 2)


@pytest.mark.parametrize("name", ["Game", "make", "maker"])
def test_a_factory_takes_arguments(project, name):
    spec = f"{{class_path: 'game.py:{name}', init_args: {{word: hello}}}}"
    with builder("--env.environment", spec) as built:
        factory = built.task("train").world.environment
    assert len(events("made")) == len(events("closed"))
    one, other = factory(), factory()
    assert one is not other
    assert one.word == other.word == "hello"


def test_names_in_one_file_share_its_state_and_tools_are_closed(project):
    tools = "[game.py:add, {class_path: 'game.py:served', init_args: {name: plus}}]"
    with builder("--env.tools", tools, "--env.scorer=game.py:remembered") as built:
        task = built.task("train")
        assert list(task.world.tools) == ["add", "plus"]
        task.world.tools["add"].function(1, 2)
        assert task.scorers.scorers["remembered"](["any"]) == [1]
        assert not events("stopped")
    assert events("stopped")


@pytest.mark.slow
def test_a_dict_of_factories_is_routed_by_the_rows(project):
    rows = [{"prompt": name, "environment": name} for name in ("low", "high")]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    factories = "--env.environment_factory={low: 'game.py:Counter', high: 'game.py:Other'}"
    flags = ["--prompts=rows.jsonl", "--env.environment=null", factories, "--eval.split=all", "--out=run"]
    assert main(["eval", "job.yaml", *flags]) == 0
    assert [sample["before"]["score"] for sample in result()["samples"]] == [0.25, 0.75]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--total_epochs=2"], "this env has none"),
        (["--eval.perplexity_model=model"], "not measured over turns"),
        (["--env.environment=game.py:Gane"], "Did you mean 'Game'"),
        (["--env.environment.init_args.wort=a"], "Did you mean 'word'"),
        (["--env.environment=null", "--env.tools=game.py:add", "--prompts=[a, b]"], "There is no reward"),
    ],
)
def test_bad_settings_are_named(project, capsys, flags, message):
    assert main(["train", "job.yaml", "--out=run", *flags]) == 2
    assert message in capsys.readouterr().err
