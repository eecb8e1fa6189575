import gc
import os
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings
from stable_baselines3.common.logger import KVWriter, Logger

# Tiny models spend longer waking a second thread than using it. Processes that tests start inherit this.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

# A shell starts a background job with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

# A busy machine must not fail a property test, and every run tries the same examples.
settings.register_profile(
    "repeatable", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector off imported libraries, whose scans took a twentieth of the tests' time."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


def pytest_collection_modifyitems(items):
    """Starts with the real models, so that no worker is left with the longest test at the end."""
    items.sort(key=lambda item: item.path.name != "test_real_models.py")


@pytest.fixture
def logged():
    """`logged(agent)` is a list that fills with the agent's metrics, one dict a dump."""

    def attach(agent):
        rows = []

        class Rows(KVWriter):
            def write(self, key_values, key_excluded, step=0):
                rows.append(dict(key_values))

        agent.set_logger(Logger(None, [Rows()]))
        return rows

    return attach
