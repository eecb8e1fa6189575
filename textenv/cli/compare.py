"""textenv compare RUN...: one table and one page, with the spread over seeds."""

from collections.abc import Sequence
from pathlib import Path

from textenv.cli.config import read_file, with_defaults
from textenv.cli.parser import Parser, say
from textenv.cli.run_folder import RunFolder
from textenv.errors import require
from textenv.evaluation import comparison
from textenv.evaluation.report import as_text_table


def run(arguments: Sequence[str]) -> None:
    parser = Parser("textenv compare", __doc__)
    parser.add_argument("runs", nargs="+", help="run folders")
    parser.option("out", str, "compare.html", "the page to write; only an earlier comparison is overwritten")
    options = parser.parse(arguments)
    out = Path(options["out"])
    is_ours = out.is_file() and f"<title>{comparison.TITLE}</title>".encode() in out.read_bytes()
    require(is_ours or not out.exists(), f"{out} exists and is not a comparison. Choose another --out.")

    paths = dict.fromkeys(Path(name).resolve() for name in options["runs"])
    runs = [_read(RunFolder(path)) for path in paths]
    groups = comparison.grouped(runs)
    warnings = []
    if differing := comparison.incomparable(runs):
        warnings.append(f"These runs were not measured alike: they differ in {', '.join(differing)}.")
    print(as_text_table(comparison.summary(groups)))
    for warning in warnings:
        say(f"warning: {warning}")
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(comparison.comparison_page(groups, warnings), encoding="utf-8")
    say(f"\nPage: {out}")


def _read(folder: RunFolder) -> comparison.Run:
    result, progress = folder.evaluation(), folder.progress()
    config = read_file(folder.config)
    require(
        "command" not in config,
        f"{folder.path} is a run of `textenv {config.get('command')}`, not of `train`.",
    )
    require("after" in result and progress, f"{folder.path} holds an evaluation, but no training run.")
    return comparison.Run(with_defaults(config), result, progress)
