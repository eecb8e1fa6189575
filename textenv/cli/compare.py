"""textenv compare RUN...: one table and one page, with the spread over seeds."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from textenv.cli.config import read_file, with_defaults
from textenv.cli.parser import Parser
from textenv.cli.record import Record
from textenv.cli.references import named_by_contents
from textenv.cli.report import setup_of
from textenv.cli.run_folder import RunFolder
from textenv.cli.terminal import escaped, say
from textenv.errors import require
from textenv.evaluation import comparison
from textenv.evaluation.report import Progress, Result, as_text_table
from textenv.evaluation.run import Run


def run(arguments: Sequence[str]) -> None:
    parser = Parser("textenv compare", __doc__)
    parser.add_argument("runs", nargs="+", help="run folders")
    parser.option("out", str, "compare.html", "the page to write; only an earlier comparison is overwritten")
    options = parser.parse(arguments)
    out = Path(options["out"])
    is_ours = out.is_file() and f"<title>{comparison.TITLE}</title>".encode() in out.read_bytes()
    require(is_ours or not out.exists(), f"{out} exists and is not a comparison. Choose another --out.")

    paths = {Path(name).resolve(): name for name in options["runs"]}
    folders = [RunFolder(path) for path in paths]
    records, results, progresses = zip(*map(_read, folders), strict=True)
    cautions = [caution for folder in folders for caution in folder.cautions()]
    configs = named_by_contents([(with_defaults(record.config), record.digests) for record in records])
    runs = [
        Run(
            dataclasses.replace(setup_of(folder.path), title=paths[folder.path], settings=config),
            progress,
            result,
        )
        for folder, config, progress, result in zip(folders, configs, progresses, results, strict=True)
    ]
    groups = comparison.grouped(runs)
    if differing := comparison.incomparable(runs):
        cautions.append(f"These runs were not measured alike: they differ in {', '.join(differing)}.")
    print(escaped(as_text_table(comparison.summary(groups))))
    own = [f"{run.setup.title}: {warning}" for run in runs for warning in comparison.warnings_of(run)]
    for warning in [*own, *cautions]:
        say(f"warning: {warning}")
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(comparison.comparison_page(groups, cautions), encoding="utf-8")
    say(f"\nPage: {out}")


def _read(folder: RunFolder) -> tuple[Record, Result, Progress]:
    """All three are of the state that eval.json measured."""
    result, progress = folder.evaluation(), folder.exported_progress()
    config = read_file(folder.config)
    require(
        "command" not in config,
        f"{folder.path} is a run of `textenv {config.get('command')}`, not of `train`.",
    )
    require("after" in result and progress, f"{folder.path} holds an evaluation, but no training run.")
    stored = result.get("state", {}).get("run")
    record = Record.stored(stored, folder.path) if stored else Record.of(config, folder.path)
    return record, result, progress
