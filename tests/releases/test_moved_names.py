"""Old import paths give today's classes, and stored state finds its owner whatever that is called."""

import pickle

import pytest
import tiny

from textenv import TrainingWarning, _compat, envs, load_prompts, wrappers
from textenv.agents import PPO


@pytest.mark.parametrize("name", _compat.MOVED_NAMES)
def test_every_moved_name_leads_somewhere(name):
    from textenv import rules

    assert callable(getattr(rules, name))


def test_old_paths_give_the_same_classes_in_imports_and_pickles():
    from textenv.lm.tokens import Tokens
    from textenv.task import Task
    from textenv.tasks.critiques.editor import edit_lists

    assert Task is envs.Task is pickle.loads(b"ctextenv.task\nTask\n.")
    assert Tokens((1,), (2,)).ids == (1, 2)
    assert edit_lists.__module__ == "textenv.tasks.critique.editor"
    with pytest.raises(ImportError):
        from textenv.task import Missing  # noqa: F401


def test_packaged_data_is_found_by_its_path_in_another_install():
    assert len(load_prompts("/gone/site-packages/textenv/tasks/chat_prompts.jsonl")) == 264
    with pytest.raises(FileNotFoundError):
        load_prompts("/gone/site-packages/textenv/tasks/mine.jsonl")


def test_state_survives_renaming_its_class_and_is_never_dropped_silently(tmp_path):
    tiny.agent(wrappers.vector.NormalizeScore(tiny.envs())).learn(1).save(tmp_path / "agent")

    class Renamed(wrappers.vector.NormalizeScore):
        state_key = "NormalizeScore"

    renamed = Renamed(tiny.envs())
    PPO.load(tmp_path / "agent", renamed)
    assert renamed.count == 8
    with pytest.warns(TrainingWarning, match="state of NormalizeScore/1"):
        PPO.load(tmp_path / "agent", tiny.envs())
