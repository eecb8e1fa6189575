"""The same seed gives the weights that release 0.1.0 got, to rounding."""

import pytest
import release_runs as runs


@pytest.mark.slow
@pytest.mark.parametrize("name", [*runs.SEEDED_AGENTS, *runs.SEEDED_TRAINERS])
def test_a_seeded_run_gives_the_weights_of_the_release(name):
    before, after = runs.seeded_run(name)
    runs.assert_trained_as_released(f"seeded_{name}", before, after)


def test_a_learning_rate_that_is_one_percent_off_is_noticed(monkeypatch):
    monkeypatch.setitem(runs.TRAINING, "learning_rate", 1.01 * runs.TRAINING["learning_rate"])
    before, after = runs.seeded_run("ppo")
    with pytest.raises(AssertionError, match="not close"):
        runs.assert_trained_as_released("seeded_ppo", before, after)
