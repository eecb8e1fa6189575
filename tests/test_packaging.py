import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_every_file_under_one_top_level_package(tmp_path):
    junk = shutil.ignore_patterns("__pycache__")
    for folder in ("textenv", "agents", "wrappers"):
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True, ignore=junk)
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, tmp_path)
    places = {"textenv": "", "agents": "textenv/", "wrappers": "textenv/"}
    expected = {
        prefix + path.relative_to(tmp_path).as_posix()
        for folder, prefix in places.items()
        for path in (tmp_path / folder).rglob("*")
        if path.is_file()
    }
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=tmp_path, check=True)
    [wheel] = (tmp_path / "dist").iterdir()
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
    assert "textenv/agents/ppo.py" in expected
