import copy
import io

import pytest
import tiny
import torch
from stable_baselines3.common import callbacks as sb3
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from textenv import InputError, ScorerError, TrainingWarning
from textenv.agents import NLPO, PPO

FULL = {"sampling": {"min_new_tokens": 4}}  # 32 tokens a rollout.


def test_max_episodes_counts_for_each_row_as_in_sb3():
    stop = sb3.StopTrainingOnMaxEpisodes(4)
    agent = tiny.agent(n_episodes=16).learn(10_000, stop)
    assert (stop.n_episodes, agent.n_rollouts, len(agent.ep_info_buffer)) == (32, 2, 32)


def test_the_stock_bar_follows_tokens():
    bar, seen = sb3.ProgressBarCallback(), []
    watch = sb3.ConvertCallback(lambda *_: seen.append(bar.pbar.n) or True)
    tiny.agent(**FULL).learn(80, [watch, sb3.CallbackList([bar])])
    assert [*seen, bar.pbar.n] == [0, 32, 64, 80]


def test_an_error_starts_below_the_bar(capsys):
    with pytest.raises(ScorerError) as held:
        tiny.agent(tiny.envs(scorer=lambda completions: 1 / 0)).learn(8, progress_bar=True)
    assert held.traceback and capsys.readouterr().err.endswith("\n")


def test_events_count_tokens_and_a_plateau_ends_training(logged):
    agent = tiny.agent(**FULL)
    rows = logged(agent)
    agent.learn(128, sb3.LogEveryNTimesteps(64), log_interval=None)
    assert [row["time/total_timesteps"] for row in rows] == [64, 128]
    plateau = sb3.StopTrainingOnNoModelImprovement(1)
    evaluation = sb3.EvalCallback(Monitor(tiny.env(scorer=tiny.one)), None, plateau, 1, eval_freq=1)
    assert agent.learn(10_000, sb3.EveryNTimesteps(64, evaluation)).n_rollouts == 6


def test_a_frequency_that_is_never_reached_is_named(tmp_path):
    with pytest.warns(TrainingWarning, match="save_freq=5 counts rollouts"):
        tiny.agent().learn(8, sb3.CheckpointCallback(5, str(tmp_path)))


def test_a_vec_normalize_is_found_and_saved(tmp_path):
    env = VecNormalize(DummyVecEnv([tiny.env] * 2), norm_obs=False)
    agent = tiny.agent(env).learn(1, sb3.CheckpointCallback(1, str(tmp_path), save_vecnormalize=True))
    assert agent.get_vec_normalize_env() is env and list(tmp_path.glob("*vecnormalize*"))


@pytest.mark.parametrize("options", [{}, {"trainable_blocks": 1}, {"algorithm": NLPO}])
def test_set_parameters_takes_a_checkpoint_or_a_dict(options, tmp_path):
    trained = tiny.agent(learning_rate=0.01, **options).learn(8)
    trained.save(tmp_path / "agent")
    for source in tmp_path / "agent", trained.get_parameters():
        fresh = tiny.agent(**options)
        reference = copy.deepcopy(fresh.policy.reference().state_dict())
        fresh.set_parameters(source)
        assert torch.equal(tiny.weights(fresh), tiny.weights(trained))
        torch.testing.assert_close(fresh.policy.reference().state_dict(), reference)


def test_what_cannot_work_is_refused_and_changes_nothing(tmp_path):
    agent = tiny.agent(trainable_blocks=1)
    before = tiny.weights(agent)
    for message, call in {
        "frozen": lambda: agent.set_parameters(tiny.agent(using=tiny.model(seed=1)).get_parameters()),
        "missing": lambda: agent.set_parameters({"policy": {}}),
        "one key": lambda: agent.set_parameters({"policy.optimizer": {}}),
        "exclude": lambda: agent.save(tmp_path, exclude=["policy"]),
        "needs a path": lambda: agent.save(io.BytesIO()),
    }.items():
        with pytest.raises(InputError, match=message):
            call()
    assert torch.equal(tiny.weights(agent), before)


def test_load_takes_the_keywords_of_sb3(tmp_path):
    tiny.agent().save(tmp_path / "agent", exclude=None)
    loaded = PPO.load(tmp_path / "agent", custom_objects={"learning_rate": 0.5}, force_reset=False)
    assert loaded.learning_rate == 0.5
