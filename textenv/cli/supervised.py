"""What `textenv sft` and `textenv train-reward` share: read the settings, train, export and measure."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from textenv import distributed
from textenv.cli import config as configs
from textenv.cli import names
from textenv.cli.options import parser_of
from textenv.cli.parser import quiet_libraries
from textenv.cli.references import with_absolute_paths
from textenv.cli.resuming import MACHINE_OPTIONS, Run, opened_run
from textenv.cli.signals import StopRequests
from textenv.cli.terminal import say
from textenv.config.options import options_of
from textenv.core.estimates import Estimate
from textenv.errors import require
from textenv.evaluation.progress import UPDATES
from textenv.evaluation.report import as_text_table
from textenv.lm.export import dtype_of
from textenv.supervised import SFT, RewardTrainer
from textenv.training.checkpoint import CheckpointFolder

TrainerClass = type[SFT | RewardTrainer]
FORMAT_VERSION = 1
CHANGEABLE = ("n_epochs", "export", "export_dtype", "checkpoints", *MACHINE_OPTIONS)


def run(command: str, trainer_class: TrainerClass, arguments: Sequence[str]) -> None:
    parser = parser_of(command)
    source, arguments = configs.split_source(arguments)
    settings, arguments = configs.read(source, command, arguments, parser.option_names)
    configs.name_code(settings, arguments)
    config = with_absolute_paths(parser.parse(arguments, settings), Path.cwd())
    for name, meaning in {"model": "MODEL", "data": "FILE"}.items():
        require(config[name] is not None, f"Give --{name} {meaning}.")
    distributed.start()
    with distributed.failing_together(), opened_run(parser, source, config, CHANGEABLE) as opened:
        _train(command, trainer_class, config, opened)


def _train(command: str, trainer_class: TrainerClass, config: configs.Config, opened: Run) -> None:
    quiet_libraries()
    folder = opened.folder
    checkpoints = CheckpointFolder(folder.checkpoints, **config["checkpoints"])
    say(f"Loading {config['model']}")
    options = {name: value for name, value in config.items() if name in options_of(trainer_class)}
    if isinstance(config["data"], dict):
        made = names.built(config["data"])
        options["data"] = made() if callable(made) else made
    trainer = trainer_class(**options)
    as_adapter: dict[str, Any] = {"adapter": True} if config.get("export") == "adapter" else {}
    require(not as_adapter or trainer.network.has_adapter, "There is no adapter to export. Set lora.rank.")
    dtype_of(config["export_dtype"], trainer.network.base_dtype, bool(as_adapter))
    say(trainer.data_summary)

    # A new reward model gives every text the same score, so there is nothing to measure yet.
    result = {"before": trainer.evaluate()} if trainer.held_out and command == "sft" else {}
    if opened.checkpoint:
        say(f"Going on from {opened.checkpoint}")
        trainer.restore(opened.checkpoint, new_data=opened.accepts_changes)
    trainer.notes["run"] = opened.record
    folder.write(folder.config, configs.dump({"command": command, **config}, folder.path))
    folder.rewind(trainer.updates, UPDATES)
    is_measured = distributed.broadcast(folder.evaluation_file.exists())
    trainer.logger = folder.logger()

    def save() -> None:
        if not distributed.broadcast(checkpoints.path(trainer.steps).exists()):
            checkpoints.add(trainer.steps, trainer.save)

    def export(path: Path) -> None:
        trainer.export(path, dtype=config["export_dtype"], **as_adapter)

    def export_unfinished() -> None:
        """Never in place of a finished run's model, which its eval.json describes."""
        if not is_measured:
            with folder.replacing_model(export):
                pass

    def after_step() -> bool:
        if checkpoints.is_due(trainer.steps):
            save()
        return requests.received is not None

    with StopRequests() as requests:
        try:
            trainer.learn(progress_bar=True, should_stop=after_step)
        except Exception:
            if trainer.updates and distributed.size() == 1:  # The weights are those of the last good step.
                with suppress(OSError):  # The first error is the one to show.
                    save()
                    export_unfinished()
            raise
        finally:
            trainer.logger.close()
        save()
        if is_stopped := any(distributed.all_gather([requests.received])):
            export_unfinished()
    if is_stopped:
        model = "The model of the finished run is still" if is_measured else "The model so far is"
        stopped = f"Stopped after {trainer.updates} steps, and saved. {model} in {folder.model}."
        requests.exit_if_asked(f"{stopped} Add --resume to go on.")
    with folder.replacing_model(export) as files:
        result |= {"after": trainer.evaluate()} if trainer.held_out else {}
        described = {
            "format": FORMAT_VERSION,
            "data": trainer.data_summary,
            "trained_on": len(trainer.examples),
            "held_out": len(trainer.held_out),
            "state": {"steps": trainer.updates},
            "warnings": opened.record["changes"],
        }
        files["eval.json"] = json.dumps(described | result, indent=1)
    if result and distributed.rank() == 0:
        rows = [[name.title(), *(_cell(side[name]) for side in result.values())] for name in result["after"]]
        print(as_text_table([[f"Held out ({len(trainer.held_out)})", *map(str.title, result)], *rows]))
    say(f"\nModel: {folder.model}")


def _cell(value: Estimate | None) -> str:
    if value is None:
        return "-"
    return f"{value['mean']:.3f} [{value['low']:.3f}, {value['high']:.3f}]"
