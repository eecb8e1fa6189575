"""The commands that train."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from textenv import distributed
from textenv.cli import config as configs
from textenv.cli.building import Builder
from textenv.cli.evaluate import show
from textenv.cli.parser import CommandLine, quiet_libraries
from textenv.config.importing import built
from textenv.config.options import Option, options_of
from textenv.config.terminal import say
from textenv.errors import require
from textenv.evaluation.report import as_text_table, headline
from textenv.evaluation.report.held_out import label_of, with_interval
from textenv.evaluation.run_log import PAGE, RunLog
from textenv.recipes import RECIPES
from textenv.runs.folder import RunFolder
from textenv.runs.jobs import AgentJob, TrainerJob
from textenv.runs.run import Run
from textenv.runs.schema import TRAINERS
from textenv.training.budget import BUDGETS, Budget

OPTIONS = {
    "out": Option(str, None, "the run folder to make"),
    "resume": Option(bool, False, "go on from the folder's newest checkpoint, if it has one"),
    "accept_changes": Option(bool, False, "resume although the prompts, data or a model have changed"),
}


def run(arguments: Sequence[str]) -> None:
    """textenv train RECIPE|FILE.yaml --out DIR: trains a model, exports it, and measures it before and after."""
    with _opened("train", run.__doc__, arguments) as opened:
        train_agent(opened)
    if distributed.rank() == 0:
        log = RunLog.read(opened.folder.path, opened.config)
        show(log.result)
        say(f"\n{headline(log)}\nModel:  {opened.folder.model}\nReport: {opened.folder.path / PAGE}")


def train_agent(opened: Run) -> None:
    """Builds what the run's config describes, and trains it to the end."""
    with Builder(opened.config) as builder:
        agent = builder.agent(opened.checkpoint)
        evaluator, callbacks = builder.evaluator(), builder.callbacks(opened.folder.best)
        AgentJob(opened, agent, builder.training_prompts, evaluator, callbacks).execute()


def sft(arguments: Sequence[str]) -> None:
    """textenv sft [RECIPE|FILE.yaml] --model M --data FILE --out DIR: fine-tunes a model on demonstrations."""
    _run_trainer("sft", sft.__doc__, arguments)


def train_reward(arguments: Sequence[str]) -> None:
    """textenv train-reward [RECIPE|FILE.yaml] --model M --data FILE --out DIR: learns from preference pairs."""
    _run_trainer("train-reward", train_reward.__doc__, arguments)


def dpo(arguments: Sequence[str]) -> None:
    """textenv dpo [FILE.yaml] --model M --data FILE --out DIR: trains a model on preference pairs."""
    _run_trainer("dpo", dpo.__doc__, arguments)


def _run_trainer(command: str, usage: str | None, arguments: Sequence[str]) -> None:
    trainer_class = TRAINERS[command]
    with _opened(command, usage, arguments) as opened:
        options = {name: value for name, value in opened.config.items() if name in options_of(trainer_class)}
        if isinstance(options["data"], dict):
            made = built(options["data"])
            options["data"] = made() if callable(made) else made
        job = TrainerJob(opened, trainer_class(**options))
        job.execute()
    sides = {side.title(): job.result[side] for side in ("before", "after") if side in job.result}
    if sides and distributed.rank() == 0:
        rows = [
            [label_of(name), *(with_interval(name, side[name]) for side in sides.values())]
            for name in sides["After"]
        ]
        print(as_text_table([[f"Held out ({job.result['held_out']})", *sides], *rows]))
    say(f"\nModel: {opened.folder.model}")


@contextmanager
def _opened(command: str, usage: str | None, arguments: Sequence[str]) -> Iterator[Run]:
    line = CommandLine.of(arguments, OPTIONS, usage)
    source = next(iter(line.positionals(0, 1)), "")
    config = configs.parse(source, line, command)
    out, resume, accept_changes = map(config.pop, OPTIONS)
    if command == "train":
        require(source, "Name a recipe, a YAML file or a run: textenv train toxicity")
        Budget.of(**{name: config[name] for name in BUDGETS})
    else:
        require(config["model"] and config["data"], "Give --model MODEL and --data FILE.")
        config = {"command": command, **config}
    if resume and not out and source and source not in RECIPES:
        named = Path(source.removesuffix("config.yaml"))
        out = named if RunFolder(named).progress_file.exists() else None
    require(out, "Say where the run goes: --out DIR.")
    require(resume or not accept_changes, "--accept_changes has an effect only with --resume.")
    quiet_libraries()
    with Run.open(out, config, resume, accept_changes) as opened:
        say(f"Going on from {opened.checkpoint}" if opened.checkpoint else f"Loading {config['model']}")
        yield opened
