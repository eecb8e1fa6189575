"""What a user of release 0.1.0 could import, call or type still means the same. Additions pass."""

import importlib
import json
import pkgutil

import gymnasium as gym
import pytest
import release_api as api
from release_runs import FORMAT_2

RELEASED = json.loads((FORMAT_2 / "api.json").read_text())
CLASSES = sorted({name.rpartition(".")[0] for name in RELEASED["members"]})


def test_every_module_still_imports():
    missing = []
    for name in RELEASED["modules"]:
        try:
            importlib.import_module(name)
        except ImportError as error:
            missing.append(f"{name}: {error}")
    assert missing == []


@pytest.mark.parametrize("module", RELEASED["exports"])
def test_a_module_exports_what_it_did(module):
    assert set(RELEASED["exports"][module]) <= set(importlib.import_module(module).__all__)


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_public_name_takes_what_it_did(name):
    assert api.broken_promises(RELEASED["names"][name], api.describe(name)) == []


@pytest.mark.parametrize("name", CLASSES)
def test_a_public_class_keeps_its_methods_and_properties(name):
    cls = pkgutil.resolve_name(name)
    problems = {}
    for path, released in RELEASED["members"].items():
        owner, _, member = path.rpartition(".")
        if owner != name:
            continue
        now = api.describe_member(cls, member) if member in dir(cls) else "gone"
        if broken := api.broken_promises(released, now):
            problems[member] = broken
    assert problems == {}


@pytest.mark.parametrize("env_id", RELEASED["envs"])
def test_an_env_id_takes_the_options_that_it_did(env_id):
    assert gym.spec(env_id).vector_entry_point
    assert api.broken_promises(RELEASED["envs"][env_id], api.describe_env(env_id)) == []


def test_every_recipe_env_id_and_algorithm_is_still_listed():
    listed = api.listed()
    for heading, names in RELEASED["listed"].items():
        assert set(names) <= set(listed[heading])


def assert_has_flags(arguments, released):
    found = api.flags(arguments)
    assert {name: found.get(name, "gone") for name in released} == released


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_a_command_keeps_its_flags_and_their_defaults(command):
    assert_has_flags([command], RELEASED["flags"][command])


@pytest.mark.slow
@pytest.mark.parametrize("command", ["train", "eval"])
@pytest.mark.parametrize("choice", RELEASED["flags of train and eval"])
def test_an_algorithm_or_an_env_keeps_its_flags_and_their_defaults(command, choice):
    assert_has_flags([command, *choice.split()], RELEASED["flags of train and eval"][choice])


@pytest.mark.parametrize(
    ("now", "is_broken"),
    [
        ("a b=1 * c=2", False),
        ("a b=1 new=0 * c=2 newer=0", False),
        ("a=0 b=1 c=2", False),
        ("a b=1", True),
        ("a b=1 * c=3", True),
        ("a b * c=2", True),
        ("a * b=1 c=2", True),
        ("a new=0 b=1 * c=2", True),
        ("a b=1 * c=2 new", True),
    ],
)
def test_an_addition_passes_and_any_other_change_of_a_signature_fails(now, is_broken):
    assert bool(api.broken_promises(["a", "b=1", "*", "c=2"], now.split())) == is_broken
