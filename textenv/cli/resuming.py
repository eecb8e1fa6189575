"""`--out` and `--resume`, for every command that trains."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from textenv import distributed
from textenv.cli import config as configs
from textenv.cli.parser import Parser
from textenv.cli.run_folder import RunFolder
from textenv.errors import require
from textenv.training.checkpoint import CheckpointFolder

# Options that say how a run is computed, and not what it learns.
MACHINE_OPTIONS = ("device", "sharding", "micro_batch_size", "activation_checkpointing")


def training_parser(command: str, description: str | None) -> Parser:
    parser = Parser(f"textenv {command}", description)
    parser.option("out", str | None, None, "the run folder to make")
    parser.option("resume", bool, False, "go on from the folder's newest checkpoint, if it has one")
    return parser


@contextmanager
def opened_run(
    parser: Parser, source: str | None, config: configs.Config, changeable: Sequence[str]
) -> Iterator[RunFolder]:
    """Takes `out` and `resume` from `config`. A resumed run may differ only in or under the `changeable` options."""
    out = config.pop("out")
    resume = config.pop("resume")
    if resume and not out and source not in configs.RECIPES and Path(source or "").is_dir():
        out = source
    require(out, "Say where the run goes: --out DIR.")
    folder = RunFolder(Path(out))
    begun = distributed.broadcast(folder.config.is_file())
    require(
        resume or not begun,
        f"{out} already exists, and a run is never overwritten. Choose another --out, or add --resume.",
    )
    with folder.locked() if begun else folder.claimed():
        if begun:
            _check_same_run(parser, config, folder, changeable)
        yield folder


def _check_same_run(
    parser: Parser, config: configs.Config, folder: RunFolder, changeable: Sequence[str]
) -> None:
    saved = configs.read_file(folder.config)
    command = saved.pop("command", "train")
    require(
        parser.prog == f"textenv {command}",
        f"{folder.path} is a run of `textenv {command}`, not of `{parser.prog}`.",
    )
    has_results = folder.model.exists() or folder.evaluation_file.exists()
    require(
        CheckpointFolder(folder.checkpoints).saved() or not has_results,
        f"{folder.path} has results but no checkpoint to go on from, and they are never overwritten.",
    )
    old = parser.flatten(configs.with_defaults(saved) if command == "train" else parser.parse([], saved))
    for name, value in parser.flatten(config).items():
        require(
            old.get(name) == value or any(f"{name}.".startswith(f"{each}.") for each in changeable),
            f"{folder.path} was started with {name}={old.get(name)!r}, not {value!r}. "
            f"To go on with its own settings: {parser.prog} {folder.path} --resume",
        )
