"""What `textenv sft` and `textenv train-reward` share: read the settings, train, export and measure."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from textenv import distributed
from textenv.cli import config as configs
from textenv.cli import names
from textenv.cli.parser import Parser, quiet_libraries, say
from textenv.cli.run_folder import RunFolder
from textenv.cli.signals import StopRequests
from textenv.config.options import options_of
from textenv.errors import require
from textenv.evaluation.report import as_text_table

FORMAT_VERSION = 1
_KINDS = {"model": str | None, "data": Any, "tokenizer": str | None, "tensorboard_log": None, "seed": int}


def run(command: str, description: str | None, trainer_class: Any, arguments: Sequence[str]) -> None:
    parser = Parser(f"textenv {command}", description)
    parser.option("out", str | None, None, "the run folder to make")
    parser.options_from(trainer_class, "", _KINDS)
    parser.set_defaults({"seed": 0})
    if command == "sft":
        parser.option(
            "export", configs.Export, "merged", "with LoRA, write the whole model or only the adapter"
        )
    source, arguments = configs.split_source(arguments)
    settings, arguments = (
        configs.read(source, command, arguments, parser.option_names) if source else ({}, arguments)
    )
    config = configs.with_absolute_paths(parser.parse(arguments, settings), Path.cwd())
    for name, meaning in {"model": "MODEL", "data": "FILE", "out": "DIR"}.items():
        require(config[name] is not None, f"Give --{name} {meaning}.")
    folder = RunFolder(Path(config.pop("out")))
    distributed.start()
    with distributed.failing_together(), folder.claimed():
        _train(command, trainer_class, config, folder)


def _train(command: str, trainer_class: Any, config: configs.Config, folder: RunFolder) -> None:
    quiet_libraries()
    say(f"Loading {config['model']}")
    options = {name: value for name, value in config.items() if name in options_of(trainer_class)}
    if isinstance(config["data"], dict):
        made = names.built(config["data"])
        options["data"] = made() if callable(made) else made
    trainer = trainer_class(**options)
    as_adapter = {"adapter": True} if config.get("export") == "adapter" else {}
    require(not as_adapter or trainer.network.has_adapter, "There is no adapter to export. Set lora.rank.")
    say(trainer.data_summary)
    folder.write(folder.config, configs.dump({"command": command, **config}))

    # A new reward model gives every text the same score, so there is nothing to measure yet.
    result = {"before": trainer.evaluate()} if trainer.held_out and command == "sft" else {}
    trainer.logger = folder.logger()
    with StopRequests() as requests:
        try:
            trainer.learn(progress_bar=True, should_stop=lambda: requests.received is not None)
        except Exception:
            if trainer.updates and distributed.size() == 1:  # The weights are those of the last good step.
                trainer.export(folder.model, **as_adapter)
            raise
        finally:
            trainer.logger.close()
        trainer.export(folder.model, **as_adapter)
    requests.exit_if_asked(f"Stopped after {trainer.updates} steps. The model so far is in {folder.model}.")
    result |= {"after": trainer.evaluate()} if trainer.held_out else {}
    counts = {
        "data": trainer.data_summary,
        "trained_on": len(trainer.examples),
        "held_out": len(trainer.held_out),
    }
    folder.write(folder.evaluation_file, json.dumps({"format": FORMAT_VERSION, **counts, **result}, indent=1))
    if result and distributed.rank() == 0:
        rows = [[name.title(), *(_cell(side[name]) for side in result.values())] for name in result["after"]]
        print(as_text_table([[f"Held out ({len(trainer.held_out)})", *map(str.title, result)], *rows]))
    say(f"\nModel: {folder.model}")


def _cell(value: Mapping[str, float]) -> str:
    return f"{value['mean']:.3f} [{value['low']:.3f}, {value['high']:.3f}]"
