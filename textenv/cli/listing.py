"""textenv list: shows the recipes, env ids and algorithms."""

from collections.abc import Sequence

from textenv.agents.stock import NAMES, PREFIX
from textenv.cli.parser import CommandLine
from textenv.config.importing import ALGORITHMS
from textenv.recipes import RECIPES
from textenv.registry import env_ids


def run(arguments: Sequence[str]) -> None:
    CommandLine.of(arguments, usage=__doc__).read()
    print("Recipes")
    for name, path in RECIPES.items():
        print(f"  {name:<22}{path.read_text(encoding='utf-8').splitlines()[0].removeprefix('# ')}")
    print("Envs", *env_ids(), sep="\n  ")
    print("Algorithms", *ALGORITHMS, *(PREFIX + name for name in NAMES.values()), sep="\n  ")
