"""Help and mistyped flags, which are answered from outlines of the classes."""

import subprocess
import sys

import pytest
import tiny

from textenv import InputError
from textenv.agents import GRPO
from textenv.cli import main, options
from textenv.cli.names import ALGORITHMS
from textenv.config.outline import loaded, outlined
from textenv.config.trl_names import OURS
from textenv.registry import env_ids
from textenv.supervised import SFT


def train_parser(env_id, algorithm, find):
    parser = options.parser_of("train", find)
    options.declare_top_options(parser)
    options.declare_groups(parser, env_id, find("textenv.agents", algorithm), find)
    return parser


def described(parser):
    return parser.option_names, parser.format_help()


@pytest.mark.slow
def test_outlines_give_the_options_and_the_help_of_the_real_classes():
    algorithms = [*ALGORITHMS.values(), "PolicyGradient"] * len(env_ids())
    for env_id, algorithm in zip(env_ids(), algorithms, strict=False):
        assert described(train_parser(env_id, algorithm, outlined)) == described(
            train_parser(env_id, algorithm, loaded)
        )
    for command in options.TRAINERS:
        assert described(options.parser_of(command, outlined)) == described(options.parser_of(command))


@pytest.mark.slow
def test_help_and_a_mistyped_flag_import_no_torch():
    script = """
import contextlib, sys
from textenv.cli import main
for command in ("train", "eval", "sft", "train-reward"):
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
assert main(["train", "toxicity", "--algo", "grpo", "--agent.group_sise", "4"]) == 2
assert not {"torch", "transformers"} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--agent.kl_coef" in done.stdout
    assert "Did you mean 'agent.group_size'" in done.stderr


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tiny.agent(algorithm=GRPO, beta=0.1), "TRL's name. Did you mean 'kl_coef'"),
        (lambda: tiny.agent(algorithm=GRPO, max_completion_length=9), "counterpart is 'env.max_new_tokens'"),
        (lambda: tiny.agent(lora={"r": 2}), "Did you mean 'rank'"),
        (lambda: tiny.envs(reward_funcs=[]), "Did you mean 'scorer'"),
        (lambda: SFT(tiny.model(), [], num_train_epochs=2), "Did you mean 'n_epochs'"),
    ],
)
def test_trls_names_get_ours_in_python(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_trls_names_get_ours_as_flags_and_each_of_those_exists(capsys):
    assert main(["train", "toxicity", "--beta", "0.1"]) == 2
    assert "Did you mean 'agent.kl_coef'" in capsys.readouterr().err
    names = {
        name
        for each in ("PPO", "GRPO", "Distill")
        for name in train_parser("TextGen-v0", each, loaded).option_names
    }
    assert {*OURS.values()} - names == {f"agent.lora.{name}" for name in ("rank", "alpha")}
