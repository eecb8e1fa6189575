"""benchmarks/gpu.py, with tiny shapes on the CPU."""

import importlib
from pathlib import Path

import pytest

from textenv.lm.forward import packing

pytestmark = pytest.mark.slow


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("gpu")


def test_every_check_passes_and_every_timing_runs(gpu, capsys):
    assert gpu.main(["--tiny", "--device", "cpu", "--parts", "checks", "timings"]) == 0
    printed = capsys.readouterr().out
    assert "skipped" not in printed
    assert printed.count("times as fast") == 3
    assert "| GRPO, real | our tokens over its tokens | 1 |" in printed


def test_a_wrong_path_and_an_error_each_fail_and_the_rest_still_runs(gpu, capsys, monkeypatch):
    trials = gpu.PARTS["checks"]
    monkeypatch.setitem(gpu.PARTS, "checks", {"raises": lambda _: 1 / 0, "fp32": trials["fp32"]})
    monkeypatch.setattr("textenv.lm.decode.batch.pad", lambda rows, device, left: packing.pad(rows, device))
    assert gpu.main(["--tiny", "--device", "cpu", "--parts", "checks"]) == 1
    assert "Failed: raises, fp32." in capsys.readouterr().out
