"""textenv train-reward [RECIPE|FILE.yaml] --model M --data FILE --out DIR: learns a reward from preference pairs."""

from collections.abc import Sequence

from textenv.cli import supervised
from textenv.supervised import RewardTrainer


def run(arguments: Sequence[str]) -> None:
    supervised.run("train-reward", RewardTrainer, arguments)
