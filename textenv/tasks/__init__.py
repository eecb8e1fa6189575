"""One module or package for each env id."""

from functools import cache
from pathlib import Path
from typing import Any

import yaml

__all__: list[str] = []

DATA = Path(__file__).with_name("data")


@cache
def packaged(name: str) -> dict[str, Any]:
    """The contents of a YAML file in `data/`."""
    return yaml.safe_load((DATA / f"{name}.yaml").read_text(encoding="utf-8"))
