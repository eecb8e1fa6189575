"""textenv sft [RECIPE|FILE.yaml] --model M --data FILE --out DIR: fine-tunes a model on demonstrations."""

from collections.abc import Sequence

from textenv.cli import supervised
from textenv.supervised import SFT


def run(arguments: Sequence[str]) -> None:
    supervised.run("sft", SFT, arguments)
