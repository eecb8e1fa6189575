"""Fast paths for a CPU. Each has a plain twin, and a test of the two."""
