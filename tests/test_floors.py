"""The oldest versions that we admit are the ones that `make test-oldest` trains on."""

import os
import tomllib
from importlib import metadata
from pathlib import Path

import huggingface_hub
import pytest
import transformers
from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[1]


def bounds(requirements, operator):
    found = {}
    for requirement in map(Requirement, requirements):
        [version] = [bound.version for bound in requirement.specifier if bound.operator == operator]
        found[requirement.name] = Version(version)
    return found


def pins():
    lines = (ROOT / "constraints-oldest.txt").read_text(encoding="utf-8").splitlines()
    return bounds([line for line in lines if line and not line.startswith("#")], "==")


def test_the_oldest_pins_are_the_floors_of_everything_that_trains():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    assert pins() == bounds([*project["dependencies"], *extras["contrib"], *extras["lora"]], ">=")


@pytest.mark.skipif("TEXTENV_TEST_OLDEST" not in os.environ, reason="only under `make test-oldest`")
def test_the_oldest_versions_are_the_ones_loaded():
    # Newer copies lie further down the path, and would pass every other test unnoticed.
    expected = pins()
    del expected["torch"]
    assert {name: Version(metadata.version(name)) for name in expected} == expected
    assert Version(transformers.__version__) == expected["transformers"]
    assert Version(huggingface_hub.__version__) == expected["huggingface-hub"]
