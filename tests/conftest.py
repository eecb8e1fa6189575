import pytest
import torch
from stable_baselines3.common.logger import KVWriter, Logger

# Tiny models spend longer waking a second thread than using it.
torch.set_num_threads(1)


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
