"""A run never changes its meaning silently, and never loses a result."""

import json
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace

import jobs
import pytest
import tiny
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from textenv import load_prompts
from textenv.agents import PPO
from textenv.cli import main, watchdog
from textenv.cli.run_folder import RunFolder
from textenv.cli.signals import StopRequests
from textenv.supervised.trainer import Trainer

RELEASES = Path(__file__).parents[1] / "releases"
PROMPTS = [f"{first} {second}" for first in "abcd" for second in "efghi"]
ROWS = [{"prompt": f"{text} ", "completion": "a b"} for text in PROMPTS]
PAIRS = [{"prompt": f"{text} ", "chosen": "a", "rejected": "b c"} for text in PROMPTS]
JOB = """
model: start
prompts: prompts.txt
total_timesteps: 60
env: {scorer: "rewards.py:total", max_new_tokens: 4}
agent:
  n_envs: 8
  n_epochs: 1
  learning_rate: 0.01
  sampling: {min_new_tokens: 4}
  pretrain: {data: sft.json, ratio: 0.25}
checkpoints: {every: 1, keep: 2}
eval: {perplexity_model: null, samples_per_prompt: 1, kl_samples: 0}
"""
REWARDS = """
import os, signal
def total(completion_ids):
    if os.environ.get("SCORER") == "down":
        raise ConnectionError("refused")
    if os.environ.get("SCORER") == "interrupts":
        signal.raise_signal(signal.SIGINT)
    return [sum(ids) for ids in completion_ids]
def unused():
    import reward_helpers
"""
RESULTS = ("eval.json", "report.html", "model/model.safetensors")
SUPERVISED = ("sft", "train-reward")
LONGER = {"train": "--total_timesteps 128", "sft": "--n_epochs 2", "train-reward": "--n_epochs 2"}
DATA = {"train": "prompts.txt", "sft": "sft.json", "train-reward": "train-reward.json"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A project with a finished run of each command, in runs/COMMAND."""
    folder = tmp_path_factory.mktemp("first") / "project"
    tiny.saved(folder / "start")
    texts = {
        "job.yaml": JOB,
        "rewards.py": REWARDS,
        "reward_helpers.py": "",
        "prompts.txt": "\n".join(PROMPTS),
    }
    texts |= {"sft.json": json.dumps(ROWS), "train-reward.json": json.dumps(PAIRS)}
    for name, text in texts.items():
        (folder / name).write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert main(["train", "job.yaml", "--out", "runs/train"]) == 0
        for command in SUPERVISED:
            flags = f"--model start --data {command}.json --checkpoints.every 2 --checkpoints.keep 2"
            assert main([command, *flags.split(), "--out", f"runs/{command}"]) == 0
    return folder.rename(folder.with_name("elsewhere"))


@pytest.fixture
def cli(files, tmp_path, monkeypatch, capsys):
    """Runs a line in the project, which has been moved. It checks the status, and returns all that was printed."""
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "moved"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(line, status=0):
        capsys.readouterr()
        found = main(line.split())
        printed = "".join(capsys.readouterr())
        assert found == status, printed
        return printed

    return run


def resume(command="train"):
    return f"{command} runs/{command} --resume {LONGER[command]}"


def replace(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new, 1))


def results(command="train"):
    paths = [Path("runs", command, name) for name in RESULTS]
    return {path: path.read_bytes() for path in paths if path.exists()}


def checkpoints(command="train"):
    return sorted(Path("runs", command, "checkpoints").glob("step_*.zip"))


def cut_short(path):
    Path(path).write_bytes(Path(path).read_bytes()[:-999])


def steps_in_tensorboard(run):
    paths = Path(run, "tensorboard").iterdir()
    events = [event for path in paths for event in LegacyEventFileLoader(str(path)).Load()]
    return sorted((value.tag, event.step) for event in events for value in event.summary.value)


@pytest.mark.parametrize("command", LONGER)
def test_an_edited_config_is_refused_as_a_flag_is(command, cli):
    replace(f"runs/{command}/config.yaml", "max_grad_norm: 1.0", "max_grad_norm: 9.0")
    printed = cli(resume(command), 2)
    assert "max_grad_norm=1.0, not 9.0" in printed and "config.yaml has been edited" in printed


def test_eval_names_a_setting_that_is_not_the_runs(cli):
    assert "was trained with" not in cli("eval runs/train --eval.n_prompts 1 --agent.device cpu")
    replace("runs/train/config.yaml", "max_new_tokens: 4", "max_new_tokens: 5")
    assert "was trained with env.max_new_tokens=4, not 5" in cli("eval runs/train --out again")
    assert "max_new_tokens=4, not 5" in Path("again/report.html").read_text()


def test_an_edited_config_may_change_what_a_flag_may(cli):
    replace("runs/train/config.yaml", "total_timesteps: 60", "total_timesteps: 9e1")
    cli("train runs/train/config.yaml --resume")
    assert checkpoints()[-1].name == "step_000000096.zip"


@pytest.mark.parametrize(("command", "data"), [*DATA.items(), ("train", "sft.json")])
def test_edited_data_needs_consent_once_and_is_noted(command, data, cli):
    replace(data, "a e", "i i")
    printed = cli(resume(command), 2)
    assert f"{data} has changed" in printed and "--accept_changes" in printed
    cli(f"{resume(command)} --accept_changes")
    cli(resume(command))
    [note] = [each for each in RunFolder(Path("runs", command)).evaluation()["warnings"] if data in each]
    assert "found on resuming at" in note


def test_another_base_under_a_supervised_run_is_refused(cli):
    tiny.saved(Path("start"), tiny.model(seed=1))
    assert "a different model" in cli(resume("sft"), 2)
    assert "The starting model in" in cli("eval runs/train")


@pytest.mark.parametrize("name", ["rewards.py", "reward_helpers.py"])
def test_edited_code_is_named_and_stays_in_the_report(name, cli):
    shutil.copytree("runs/train", "runs/untouched")
    Path(name).write_text(Path(name).read_text() + "\nSCALE = 2")
    assert f"{name} has changed" in cli("eval runs/train")
    assert f"{name} has changed" in cli(resume()).partition("Loading")[0]
    cli(resume())
    assert (
        Path("runs/train/report.html")
        .read_text()
        .count(f"{name} has changed (found on resuming at 64 tokens)")
        == 1
    )
    assert f"{name} has changed" in cli("compare runs/train runs/untouched")


def test_an_edited_algorithm_or_wrapper_is_named(cli):
    Path("algo.py").write_text("from textenv.agents import PPO\nclass Mine(PPO): pass")
    Path("my_wrapper.py").write_text("def same(env): return env")
    cli("train job.yaml --out own --algo algo.py:Mine --wrappers [my_wrapper:same]")
    replace("algo.py", "pass", "...")
    replace("my_wrapper.py", "return env", "return (env)")
    printed = cli("train own --resume")
    assert "algo.py has changed" in printed and "my_wrapper.py has changed" in printed


@pytest.mark.parametrize("command", LONGER)
def test_a_moved_project_goes_on_and_takes_new_paths_to_the_same_contents(command, cli):
    assert "has changed" not in cli(f"{command} runs/{command} --resume")
    Path("start").rename("base")
    data = Path(DATA[command]).rename(f"renamed{Path(DATA[command]).suffix}")
    Path("rewards.py").rename("scores.py")
    flags = f"--prompts {data} --env.scorer scores.py:total" if command == "train" else f"--data {data}"
    assert "has changed" not in cli(f"{resume(command)} --model base {flags}")
    assert not re.search("has changed|earlier release", cli(resume(command)))
    tiny.saved(Path("other"), tiny.model(seed=1))
    assert "was started with model=" in cli(f"{resume(command)} --model other", 2)


def test_a_moved_run_is_evaluated_and_compared_with_a_new_one(cli):
    cli("eval runs/train --out again")
    cli("generate runs/train a")
    assert (
        RunFolder(Path("again")).evaluation()["after"] == RunFolder(Path("runs/train")).evaluation()["after"]
    )
    shutil.copy("prompts.txt", "same.txt")
    cli("train job.yaml --out runs/new --seed 1 --prompts same.txt")
    assert re.search(r"^ppo +2 ", cli("compare runs/train runs/new"), re.MULTILINE)
    replace("prompts.txt", "a e", "i i")
    cli("train job.yaml --out runs/edited")
    assert "they differ in prompts" in cli("compare runs/train runs/edited")


def test_an_exported_adapter_finds_its_base_after_a_move(cli, monkeypatch):
    cli("train job.yaml --out lora --agent.lora.rank 2 --export adapter")
    text = cli("generate lora a --seed 0")
    monkeypatch.chdir(Path.cwd().rename(Path.cwd().with_name("again")))
    assert cli("generate lora a --seed 0") == text
    cli("eval lora")
    cli("train lora --resume --total_timesteps 90")
    base = json.loads(Path("lora/model/adapter_config.json").read_text())["base_model_name_or_path"]
    assert base == str(Path("start").resolve())


def test_an_envs_own_prompts_are_checked_too(cli, monkeypatch):
    prompts = list(PROMPTS)
    monkeypatch.setattr("textenv.envs.task.load_prompts", lambda *_: load_prompts(prompts))
    cli("train job.yaml --out hub --prompts hf://datasets/never/fetched/prompts.txt")
    prompts[:] = [f"{text} a" for text in prompts]
    assert "--accept_changes" in cli("train hub --resume", 2)
    assert "prompts are not those" in cli("train hub --resume --accept_changes")


def test_quarks_reference_moves_with_the_project_and_other_weights_in_it_are_a_change(cli, monkeypatch):
    replace("job.yaml", "  pretrain: {data: sft.json, ratio: 0.25}\n", "  gradient_steps: 1\n")
    tiny.saved(Path("other"), tiny.model(seed=1))
    cli("train job.yaml --out quark --algo quark --agent.reference other --total_timesteps 1")
    monkeypatch.chdir(Path.cwd().rename(Path.cwd().with_name("again")).parent)
    assert "has changed" not in cli("train again/quark --resume --total_timesteps 60")
    tiny.saved(Path("again/other"), tiny.model(seed=2))
    assert "other has changed" in cli("train again/quark --resume", 2)


def test_a_pattern_of_shards_moves_with_the_project_and_a_new_shard_is_a_change(cli, monkeypatch):
    Path("shard-0.json").write_text(json.dumps(ROWS))
    cli("train job.yaml --out shards --agent.pretrain.data shard-*.json")
    monkeypatch.chdir(Path.cwd().rename(Path.cwd().with_name("again")).parent)
    assert "has changed" not in cli("train again/shards --resume")
    Path("again/shard-1.json").write_text(json.dumps(ROWS))
    assert "shard-*.json has changed" in cli("train again/shards --resume", 2)


def test_a_run_inside_its_models_folder_is_no_change_of_the_model(cli):
    cli("sft --model start --data sft.json --out start/tuned")
    assert "has changed" not in cli("sft start/tuned --resume")


def test_a_copy_of_a_project_uses_its_own_files(cli, monkeypatch):
    cli("train runs/train --resume")
    monkeypatch.chdir(shutil.copytree(Path.cwd(), Path.cwd().with_name("copy")))
    replace("prompts.txt", "a e", "i i")
    assert "copy/prompts.txt has changed" in cli(resume(), 2)


def test_a_moved_run_of_an_earlier_release_works_and_is_checked_as_far_as_it_can_be(cli, monkeypatch):
    for name in ("start", "run"):
        shutil.copytree(RELEASES / "format2" / name, Path("old", name))
    assert "the run has moved" in cli("eval old/run")
    cli("generate old/run a")
    replace("old/run/config.yaml", "gae_lambda: 0.9", "gae_lambda: 0.5")
    assert "agent.gae_lambda=0.9, not 0.5" in cli("train old/run --resume", 2)
    replace("old/run/config.yaml", "gae_lambda: 0.5", "gae_lambda: 0.9")
    with monkeypatch.context() as patch:
        patch.setattr(PPO, "export", lambda *_: signal.raise_signal(signal.SIGINT))
        cli("train old/run --resume --total_timesteps 120", 130)
    assert "those at 101 tokens" in cli("compare old/run")


@pytest.mark.parametrize("flags", ["--algo nlpo", "--algo grpo", "--algo quark --agent.kl_target 0.01"])
def test_a_checkpoint_with_no_record_is_not_taken_for_an_edited_run(flags, cli):
    replace("job.yaml", "  pretrain: {data: sft.json, ratio: 0.25}\n", "")
    cli(f"train job.yaml --out plain --checkpoints.keep 1 {flags}")
    [path] = Path("plain/checkpoints").iterdir()
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    values = json.loads(parts["textenv.json"])
    del values["training"]["notes"]["run"]
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in (parts | {"textenv.json": json.dumps(values)}).items():
            archive.writestr(name, data)
    assert "edits to the run's files until now cannot be seen" in cli("train plain --resume")


def test_results_stay_while_the_scorer_is_down(cli, monkeypatch):
    before = results()
    monkeypatch.setenv("SCORER", "down")
    cli("train runs/train --resume", 2)
    assert re.search(r"\nerror: ", cli(resume(), 2))
    assert results() == before and not list(Path("runs/train").glob(".*"))


@pytest.mark.parametrize("command", LONGER)
@pytest.mark.parametrize("step", ["export", "measure"])
def test_results_stay_until_all_the_new_ones_exist(step, command, cli, monkeypatch):
    def fail(self, *_, **__):
        if step == "export":
            raise OSError("No space left on device")
        if not isinstance(self, Trainer) or self.updates:
            raise KeyboardInterrupt

    owner = {"train": "agents.PPO", "sft": "supervised.SFT", "train-reward": "supervised.RewardTrainer"}[
        command
    ]
    measure = "evaluation.evaluator.Evaluator.compare" if command == "train" else f"{owner}.evaluate"
    before = results(command)
    with monkeypatch.context() as patch:
        patch.setattr(f"textenv.{owner}.export" if step == "export" else f"textenv.{measure}", fail)
        cli(resume(command), 1 if step == "export" else 130)
    left = results(command)
    if command == "train":  # Its report has followed the training, and keeps the old figures.
        page = Path("runs/train/report.html")
        assert b"These figures are from before the run trained on" in left.pop(page)
        del before[page]
    assert left == before
    cli(resume(command))
    assert all(results(command)[path] != data for path, data in before.items())


def test_a_run_that_trained_on_and_was_interrupted_shows_one_state(cli, monkeypatch):
    finished = cli("compare runs/train").splitlines()[:3]
    with monkeypatch.context() as patch:
        patch.setenv("SCORER", "interrupts")
        cli(resume(), 130)
    printed = cli("compare runs/train")
    assert printed.splitlines()[:3] == finished
    for shown in (
        printed,
        Path("compare.html").read_text(),
        cli("eval runs/train"),
        cli("generate runs/train a"),
    ):
        assert "trained on to 96 tokens" in shown and "those at 64 tokens" in shown


def test_an_interrupted_supervised_run_keeps_the_finished_ones_results(cli, monkeypatch):
    before = results("sft")
    monkeypatch.setattr(
        "textenv.training.checkpoint.CheckpointFolder.is_due", lambda *_: signal.raise_signal(2)
    )
    cli(resume("sft"), 130)
    assert results("sft") == before and checkpoints("sft")[-1].name == "step_000000004.zip"


@pytest.mark.parametrize("command", LONGER)
def test_a_damaged_checkpoint_gives_way_to_the_one_before_and_no_step_is_logged_twice(command, cli):
    model, steps = jobs.exported(f"runs/{command}"), steps_in_tensorboard(f"runs/{command}")
    earlier, newest = checkpoints(command)
    cut_short(newest)
    printed = cli(f"{command} runs/{command} --resume")
    assert f"{newest} is damaged" in printed and f"Going on from {earlier}" in printed
    assert jobs.exported(f"runs/{command}") == model and zipfile.is_zipfile(newest)
    assert steps_in_tensorboard(f"runs/{command}") == steps == sorted(set(steps))


def test_with_no_whole_checkpoint_nothing_is_touched(cli):
    before = results(), checkpoints()
    first, second = checkpoints()
    cut_short(first)
    data = bytearray(second.read_bytes())
    data[len(data) // 2] ^= 1
    second.write_bytes(data)
    assert "--checkpoints.keep 2" in cli(resume(), 2)
    assert (results(), checkpoints()) == before


def test_the_best_checkpoint_is_a_last_resort_and_is_checked_before_it_is_needed(cli):
    validation = "--validation.n_prompts 2 --validation.every 1 --validation.export_best"
    cli(f"train job.yaml --out best --checkpoints.keep 1 {validation}")
    model, steps = jobs.exported("best"), steps_in_tensorboard("best")
    assert len(steps) == len(set(steps))
    cut_short("best/checkpoints/step_000000064.zip")
    assert "Going on from best/checkpoints/best.zip" in cli("train best --resume")
    assert checkpoints("../best")
    cut_short("best/checkpoints/best.zip")
    assert "export_best false" in cli("train best --resume", 2)
    assert jobs.exported("best") == model


def test_damaged_metrics_do_not_end_a_run(cli):
    path = Path("runs/train/progress.jsonl")
    path.write_bytes(b"\xff\0" + path.read_bytes())
    assert "progress.jsonl is damaged at line 1" in cli("compare runs/train")
    cli(resume())
    assert len(path.read_text().splitlines()) == 3


@pytest.mark.parametrize("flags", ["", "--resume", "--agent.n_epochs 2"])
def test_a_run_that_failed_before_any_update_starts_again(flags, cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("SCORER", "down")
        cli("train job.yaml --out new", 2)
    replace("job.yaml", "rewards.py:total", "tiny:id_sum")
    cli(f"train job.yaml --out new {flags}")


def test_a_folder_with_the_users_own_config_is_not_taken_for_a_failed_run(cli):
    shutil.copy("job.yaml", "config.yaml")
    assert "never overwritten" in cli("train config.yaml --out .", 2)


HANGS = {
    "python": "time.sleep(1000)",
    "thread": "with ThreadPoolExecutor() as pool: pool.submit(time.sleep, 1000).result()",
    "c_with_the_gil": "sum(range(10**15))",
}


@pytest.mark.parametrize(
    ("hang", "number"), zip(HANGS, [signal.SIGTERM, signal.SIGINT, signal.SIGTERM], strict=True)
)
def test_a_second_signal_ends_a_run_whose_scorer_hangs(hang, number, cli):
    hanging = f"    open('hanging', 'w').close()\n    {HANGS[hang]}\n"
    replace("rewards.py", "(completion_ids):\n", f"(completion_ids):\n{hanging}")
    replace("rewards.py", "import os,", "from concurrent.futures import ThreadPoolExecutor\nimport time, os,")
    before = results(), checkpoints()
    process = jobs.start(jobs.command, *resume().split())
    while process.is_alive() and not Path("hanging").exists():
        time.sleep(0.02)
    for _ in range(2):
        time.sleep(0.2)
        os.kill(process.pid, number)
    assert jobs.status(process) == (128 + number if hang == "python" else -signal.SIGKILL)
    assert (results(), checkpoints()) == before
    Path("rewards.py").write_text(REWARDS)
    cli(resume())


def test_the_program_does_not_wait_for_a_hanging_thread_after_a_signal():
    program = """
import sys, threading, textenv.cli as cli
threading.Thread(target=threading.Event().wait).start()
cli._run = lambda arguments: 143
sys.exit(cli.main())
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=120, check=False).returncode == 143


pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("processes", "seconds", "answers"),
    [
        (1, [0, 1], [False, True]),
        (1, [0, 0.001, 1], [False, False, True]),
        (2, [0, 1, 2], [False, False, True]),
    ],
)
def test_a_signal_that_a_launcher_repeats_is_one_request(processes, seconds, answers, monkeypatch):
    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=iter(seconds).__next__))
    requests = watchdog.Requests(processes)
    assert [requests.insists(signal.SIGTERM) for _ in seconds] == answers


def test_a_scorers_worker_process_can_be_terminated_without_stopping_the_run():
    with watchdog.watched(), StopRequests() as requests:
        worker = multiprocessing.get_context("fork").Process(
            target=signal.raise_signal, args=[signal.SIGTERM]
        )
        worker.start()
        assert jobs.status(worker) == -signal.SIGTERM and requests.received is None


def test_a_scorers_error_shows_its_own_line_and_the_completion_on_new_lines(cli):
    Path("broken.py").write_text("def score(completions):\n    return 1 / 0")
    printed = cli("train job.yaml --out new --env.scorer broken.py:score", 2)
    message = printed[printed.index("\nerror: ") :]
    assert re.search(r'\n.*broken\.py", line 2, in score', message) and "ompletion" in message
    assert "token/s" not in message


@pytest.mark.parametrize(
    ("old", "new", "advice"),
    [
        ("prompts: prompts.txt", "prompts:\n- a b\n- Translate to French: good day", "quote"),
        ("prompts: prompts.txt", "prompts:\n- summarize: a b\n- summarize: c d", "quote"),
        ("max_new_tokens: 4", "max_new_tokens: 1000000000", "max_new_tokens"),
    ],
)
def test_a_mistake_in_the_settings_is_refused_before_a_run_is_made(old, new, advice, cli):
    replace("job.yaml", old, new)
    assert advice in cli("train job.yaml --out new", 2).lower()
    assert advice in cli("eval job.yaml --out new", 2).lower()
    assert not Path("new").exists()
