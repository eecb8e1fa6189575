"""One module or package for each env id."""

from pathlib import Path

__all__: list[str] = []

DATA = Path(__file__).with_name("data")
