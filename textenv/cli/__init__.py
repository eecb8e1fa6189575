"""The `textenv` command. A command's module is imported only when it runs, so help comes at once."""

import importlib
import sys
import warnings
from collections.abc import Sequence

import textenv
from textenv.errors import InputError, unknown

__all__ = ["main"]

# For each command: its module, and a line of help.
COMMANDS = {
    "train": ("train", "train a model by a recipe or a YAML file, then evaluate it"),
    "eval": ("evaluate", "measure a run, or a model, on held-out prompts"),
    "generate": ("generate", "complete prompts with a run's model, or any other"),
    "compare": ("compare", "set runs side by side, with the spread over seeds"),
    "list": ("listing", "show the recipes, env ids and algorithms"),
}
USAGE = "\n".join(
    [
        "usage: textenv COMMAND [--help] ...\n",
        *(f"  {name:<10}{summary}" for name, (_, summary) in COMMANDS.items()),
        "\nTo start: textenv train toxicity --out runs/toxicity",
    ]
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status: 2 for bad input, 1 for a run that failed."""
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(textenv.__version__ if command == "--version" else USAGE)
        return 0
    try:
        if command not in COMMANDS:
            raise unknown("command", command, COMMANDS)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"\nwarning: {message}", file=sys.stderr)
            importlib.import_module(f"textenv.cli.{COMMANDS[command][0]}").run(rest)
    except (InputError, OSError, FloatingPointError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("\ninterrupted", file=sys.stderr)
        return 130
    return 0
