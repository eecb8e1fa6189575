"""textenv eval RUN|RECIPE|FILE.yaml: measures a run before and after training, or else --model alone."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from textenv.cli import config as configs
from textenv.cli.building import Builder
from textenv.cli.parser import Parser, quiet_libraries, say
from textenv.cli.run_folder import RunFolder
from textenv.evaluation.report import as_text_table, cautions, figures
from textenv.lm.model import LanguageModel


def run(arguments: Sequence[str]) -> None:
    parser = Parser("textenv eval", __doc__)
    parser.option("out", str | None, None, "a new folder for eval.json and report.html")
    source, arguments = configs.split_source(arguments)
    config = configs.parse(parser, source, arguments)
    out = config.pop("out")
    if out:
        RunFolder(Path(out)).check_free()
    measured = RunFolder(Path(source or ""))
    is_run = source not in configs.RECIPES and measured.config.is_file()
    sources = [config["model"], *([measured.trained_model()] if is_run else [])]

    quiet_libraries()
    builder = Builder(config)
    evaluator = builder.evaluator()
    models = [LanguageModel(each, builder.tokenizer, config["agent"]["device"]) for each in sources]
    evaluator.task.check_fits(models[0].room_for_prompt(evaluator.task.rules.max_new_tokens))
    say(f"Evaluating on {len(evaluator.prompts)} prompts")
    result = evaluator.compare(*models)
    show(result)
    if out:
        folder = RunFolder(Path(out))
        with folder.claimed():
            folder.write(folder.config, configs.dump(config))
            folder.write_evaluation(title_of(config), result, measured.progress() if is_run else [])


def title_of(config: configs.Config) -> str:
    return f"{config['model']} on {config['env']['id']}"


def show(result: dict[str, Any]) -> None:
    print(as_text_table(figures(result)))
    for warning in cautions(result):
        say(f"warning: {warning}")
