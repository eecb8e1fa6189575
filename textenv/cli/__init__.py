"""The `textenv` command. A command's module is imported only when it runs."""

import os
import pkgutil
import sys
import threading
import traceback
import warnings
from collections.abc import Sequence

import textenv
from textenv.config.terminal import tell
from textenv.errors import InputError, Interrupted, require_choice

__all__ = ["main"]

# For each command: the module and function that run it, and a line of help.
COMMANDS = {
    "train": ("train:run", "train a model by a recipe or a YAML file, then evaluate it"),
    "sft": ("train:sft", "fine-tune a model on demonstrations"),
    "train-reward": ("train:train_reward", "train a reward model on preference pairs"),
    "dpo": ("train:dpo", "train a model on preference pairs, with no reward model"),
    "eval": ("evaluate:run", "measure a run, or a model, on held-out prompts"),
    "generate": ("generate:run", "complete prompts, or play conversations, with a run's model or any other"),
    "report": ("report:run", "build a run's report again, and print its verdict"),
    "compare": ("compare:run", "set runs side by side, with the spread over seeds"),
    "benchmark": ("benchmark:run", "compare algorithms on a suite of tasks, at equal budgets and over seeds"),
    "check": ("check:run", "test whether a model, an environment and tools are handled right"),
    "check-algorithm": (
        "check_algorithm:run",
        "train an algorithm on small tasks whose best policy is known",
    ),
    "prompts": ("prompts:run", "print a file's prompts as they are read"),
    "list": ("listing:run", "show the recipes, env ids and algorithms"),
}
# By name, because torch defines one of them.
PLAIN_RUNTIME_ERRORS = ("CheckFailed", "OutOfMemoryError", "PeerError")
OUT_OF_MEMORY = "Out of memory. Lower micro_batch_size, n_envs, eval.batch_size or max_new_tokens."
USAGE = "\n".join(
    [
        "usage: textenv COMMAND [--help] ...\n",
        *(f"  {name:<17}{summary}" for name, (_, summary) in COMMANDS.items()),
        "\nTo start: textenv train toxicity --out runs/toxicity",
    ]
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status: 2 for bad input, 1 for a run that failed."""
    if arguments is not None:
        return _run(arguments)
    sys.excepthook = lambda _, error, __: tell("".join(traceback.format_exception(error)).rstrip())
    status = _run(sys.argv[1:])
    if status > 128 and sum(not thread.daemon for thread in threading.enumerate()) > 1:
        # After a signal. Python would wait for a scorer's threads, which may be what hangs.
        sys.stdout.flush()
        os._exit(status)
    return status


def _run(arguments: Sequence[str]) -> int:
    command, *rest = arguments or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(textenv.__version__ if command == "--version" else USAGE)
        return 0
    try:
        require_choice("command", command, COMMANDS)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: tell(f"\nwarning: {message}")
            pkgutil.resolve_name(f"textenv.cli.{COMMANDS[command][0]}")(rest)
    except (InputError, OSError, FloatingPointError, MemoryError, RuntimeError) as error:
        # On a CPU, torch raises a plain RuntimeError.
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
            has_advice = str(error).startswith("Out of memory")
            tell(f"error: {error}" if has_advice else f"error: {OUT_OF_MEMORY} {error}".rstrip())
        elif isinstance(error, RuntimeError) and type(error).__name__ not in PLAIN_RUNTIME_ERRORS:
            raise
        else:
            tell(f"error: {str(error) or type(error).__name__}")
        return 2 if isinstance(error, InputError) else 1
    except Interrupted as stop:
        message, signal_number = stop.args
        tell(message)
        return 128 + signal_number
    except KeyboardInterrupt:
        tell("\ninterrupted")
        return 130
    return 0
