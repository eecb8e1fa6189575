"""The parts of benchmarks/gpu.py."""

import sys
from pathlib import Path

# The case `real` is defined there.
sys.path.append(str(Path(__file__).parents[1] / "speed"))
