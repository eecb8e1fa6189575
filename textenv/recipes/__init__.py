"""Tuned settings, one YAML file each. A file's first line says what it is for."""

from pathlib import Path

__all__: list[str] = []

RECIPES = {
    path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"), key=lambda path: path.stem)
}
