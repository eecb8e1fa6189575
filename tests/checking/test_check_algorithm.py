"""The check passes right algorithms, explains wrong ones, and computes its optima correctly."""

import functools
import re
import runpy
from pathlib import Path

import pytest
import torch

from textenv import InputError
from textenv.agents import A2C, GRPO, PPO, RLOO, Quark
from textenv.agents.stock import stock_agent
from textenv.checking import check_algorithm
from textenv.checking.diagnosis import MISTAKES, explain
from textenv.checking.games import GAMES, make_model
from textenv.checking.tree import Tree
from textenv.cli import main
from textenv.errors import CheckFailed

pytestmark = pytest.mark.filterwarnings("ignore::textenv.TrainingWarning")
ROOT = Path(__file__).parents[2]
PLANTED = ROOT / "benchmarks/check_algorithm.py"


@functools.cache
def tree_of(task):
    @torch.no_grad()
    def log_probs(texts):
        model, size = make_model(), len(GAMES[task].words)
        rows = [model(torch.tensor([text.ids[:-1]])).logits[0, -1, :size].log_softmax(0) for text in texts]
        return [[row[text.ids[-1]]] for row, text in zip(rows, texts, strict=True)]

    return Tree(GAMES[task], log_probs, 0.3)


def optimum(episodes):
    return episodes.returns


@pytest.mark.parametrize("task", GAMES)
def test_the_env_plays_the_episodes_that_the_tree_lists(task):
    listed = tree_of(task).episodes(tree_of(task).reference)
    assert listed.chances.sum() == pytest.approx(len(GAMES[task].skip_chances))
    rows = zip(listed.tokens, listed.rewards, listed.log_probs, listed.mask, strict=True)
    known = [
        torch.cat([tokens[real], rewards[real], log_probs[real]]) for tokens, rewards, log_probs, real in rows
    ]
    rollout = A2C(make_model(), GAMES[task].make_envs(48, 0), seed=0, device="cpu").collect_rollout()
    scored = [episode for episode in rollout.episodes if not episode.skipped]
    assert (len(scored) < 48) == (task == "skipped")
    assert {len(episode.transcripts) for episode in scored} == ({1, 2, 3} if task == "segments" else {1})
    for episode in scored:
        played = torch.tensor([*episode.completion, *episode.rewards, *episode.log_probs])
        assert any(each.shape == played.shape and each.allclose(played, atol=1e-3) for each in known)


@pytest.mark.parametrize("task", GAMES)
def test_the_fixed_point_has_the_highest_return(task):
    tree = tree_of(task)
    best = tree.fixed_point(optimum, tree.reference)

    def objective(policy):
        episodes = tree.episodes(policy)
        return (episodes.chances @ episodes.returns).item() / len(GAMES[task].skip_chances)

    # Only for the optimum does the distance from it equal the loss of return, in units of kl_coef.
    for other in (tree.reference, torch.zeros_like(best).log_softmax(1)):
        assert tree.distance(other, best) == pytest.approx(
            (objective(best) - objective(other)) / 0.3, abs=3e-3
        )
    assert tree.distance(tree.reference, best) > 0.1


@pytest.mark.parametrize("mistake", MISTAKES, ids=lambda each: each.words[:30])
def test_each_known_mistake_shows_on_its_task_and_is_recognised(mistake):
    tree = tree_of(mistake.task)
    best = tree.fixed_point(optimum, tree.reference)
    sizes = [mistake.low + share * (mistake.high - mistake.low) for share in (0.2, 0.7)]
    policies = [
        tree.fixed_point(functools.partial(mistake.advantages, optimum, size), tree.reference)
        for size in sizes
    ]
    policy = max(policies, key=lambda each: tree.distance(each, best))
    assert tree.distance(policy, best) > 0.03
    assert explain(tree, optimum, policy, tree.distance(policy, best), [mistake])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "options", "task"),
    [
        (PPO, {}, "segments"),
        (A2C, {}, "credit"),
        (RLOO, {}, "length"),
        (RLOO, {}, "micro-batches"),
        (GRPO, {"scale_rewards": False, "loss_type": "dr_grpo"}, "budget"),
        (stock_agent("PPO"), {}, "skipped"),
    ],
)
def test_unbiased_algorithms_reach_the_optimum(algorithm, options, task):
    [finding] = check_algorithm(algorithm, tasks=[task], **options)
    assert finding.distance <= finding.bound
    assert not finding.note


@pytest.mark.slow
def test_an_algorithm_is_held_to_the_aim_that_it_declares():
    [finding] = check_algorithm(GRPO, tasks=["kl"])
    assert "declared aim is 0.2" in finding.note

    class ClaimsScaling(RLOO):
        scale_rewards, loss_type, aim = True, "grpo", GRPO.aim

    with pytest.raises(CheckFailed, match="declared aim"):
        check_algorithm(ClaimsScaling, tasks=["skipped"], rollouts=6)

    class ClaimsNothing(RLOO):
        def aim(self, episodes):
            return 0 * episodes.returns

    with pytest.raises(CheckFailed, match="starting model"):
        check_algorithm(ClaimsNothing, tasks=["skipped"], rollouts=1)


@pytest.mark.slow
def test_quark_reaches_its_aim_and_is_not_run_on_turns():
    one_turn, turns = check_algorithm(Quark, tasks=["kl", "credit"], rollouts=12, gradient_steps=8)
    assert "declared aim" in one_turn.note
    assert turns.distance is None
    assert "one turn" in str(turns)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "task", "explanation"),
    [
        ("KLTwice", "kl", r"kl_coef were 0\.[56]\d, not 0\.3"),
        ("TrainsOnSkipped", "skipped", "skipped episodes were trained on"),
        ("CentersInLoss", "micro-batches", "another policy with micro_batch_size"),
    ],
)
def test_the_command_explains_a_mistake_and_exits_with_1(name, task, explanation, capsys):
    assert main(["check-algorithm", f"{PLANTED}:{name}", "--task", task, "--rollouts", "15"]) == 1
    assert re.search(f"{task} +FAILED .*{explanation}", capsys.readouterr().out)


def test_the_command_passes_options_on_and_exits_with_0(capsys):
    flags = (
        "--task skipped --rollouts 12 --agent.scale_rewards false --agent.group_size 6 --agent.kl_coef 0.5"
    )
    assert main(["check-algorithm", "grpo", *flags.split()]) == 0
    assert re.search(r"skipped +ok +0\.0\d+ +0\.020*\n", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        ("", "ALGO"),
        ("pop", "ppo"),
        ("missing.py:Mine", "Cannot import"),
        ("distill", "rewards"),
        ("textenv.agents:PolicyGradient", "advantages"),
        ("ppo --task lenght", "length"),
        ("ppo --agent.kl_coef 0", "above 0"),
        ("ppo --agent.clip_rang 1", "clip_range"),
        ("ppo --agent.dual_clip 1", "dual_clip"),
    ],
)
def test_bad_input_exits_with_2(arguments, word, capsys):
    assert main(["check-algorithm", *arguments.split()]) == 2
    assert word in capsys.readouterr().err


def test_an_error_in_training_fails_its_task_and_names_the_line():
    class Broken(RLOO):
        def advantages(self, rollout):
            return 1 / 0

    with pytest.raises(CheckFailed, match=r"(?s)kl .*ZeroDivisionError.*1 / 0.*budget"):
        check_algorithm(Broken, tasks=["kl", "budget"])
    with pytest.raises(InputError, match="list"):
        check_algorithm(Broken, tasks=[])


@pytest.mark.slow
def test_the_off_policy_example_passes():
    soft_q = runpy.run_path(str(ROOT / "examples/off_policy.py"))["SoftQ"]
    findings = check_algorithm(soft_q, tasks=["segments", "micro-batches"], rollouts=15)
    assert all(each.distance <= each.bound for each in findings)
