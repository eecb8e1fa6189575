"""The `textenv` command. A command's module is imported only when it runs, so help comes at once."""

import importlib
import sys
import warnings
from collections.abc import Sequence

import textenv
from textenv.errors import InputError, Interrupted, unknown

__all__ = ["main"]

# For each command: its module, and a line of help.
COMMANDS = {
    "train": ("train", "train a model by a recipe or a YAML file, then evaluate it"),
    "sft": ("sft", "fine-tune a model on demonstrations"),
    "train-reward": ("train_reward", "train a reward model on preference pairs"),
    "eval": ("evaluate", "measure a run, or a model, on held-out prompts"),
    "generate": ("generate", "complete prompts with a run's model, or any other"),
    "compare": ("compare", "set runs side by side, with the spread over seeds"),
    "check": ("check", "test whether a model is handled right, and estimate its memory"),
    "prompts": ("prompts", "print a file's prompts as they are read"),
    "list": ("listing", "show the recipes, env ids and algorithms"),
}
# By name, because torch defines one of them.
PLAIN_RUNTIME_ERRORS = ("CheckFailed", "OutOfMemoryError", "PeerError")
USAGE = "\n".join(
    [
        "usage: textenv COMMAND [--help] ...\n",
        *(f"  {name:<14}{summary}" for name, (_, summary) in COMMANDS.items()),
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
    except (InputError, OSError, FloatingPointError, MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and type(error).__name__ not in PLAIN_RUNTIME_ERRORS:
            raise
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except Interrupted as stop:
        message, signal_number = stop.args
        print(message, file=sys.stderr)
        return 128 + signal_number
    except KeyboardInterrupt:
        print("\ninterrupted", file=sys.stderr)
        return 130
    return 0
