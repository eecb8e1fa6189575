"""Trains an algorithm on small tasks whose best policy is known. It is what `textenv check-algorithm` runs."""

import contextlib
import dataclasses
import math
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import transformers

from textenv.agents.agent import Agent
from textenv.agents.stock import StockAgent
from textenv.checking.diagnosis import Mistake, explain, likeliest_first
from textenv.checking.games import GAMES, Game, make_model
from textenv.checking.tree import Tree
from textenv.config.options import check_options, options_of
from textenv.core.user_code import user_lines
from textenv.errors import CheckFailed, InputError, TrainingWarning, require, require_choice, require_count
from textenv.lm.log_probs import episode_log_probs
from textenv.lm.model import LanguageModel
from textenv.rollouts.env_handle import EnvHandle

__all__ = ["TASKS", "Finding", "check_algorithm"]

TASKS = (*GAMES, "micro-batches")
BOUND = 0.02
MICRO_BATCH_BOUND = 1e-5
MICRO_BATCH_SIZE = 5
ROLLOUTS = 30
STRONG_KL_COEF = 1.0
# An algorithm gets those of these that it has.
SETTINGS: dict[str, Any] = {
    "kl_coef": 0.3,
    "learning_rate": 2e-3,
    "schedule": {"decay": "linear"},
    "adam": {"beta1": 0.5},
    "critic": {"head_learning_rate": 0.1},
    "batch_size": 64,
    "n_envs": 64,
    "device": "cpu",
}
# A stock SB3 algorithm counts tokens, and its critic shares the learning rate.
STOCK_SETTINGS = {"n_steps": 4, "n_envs": 32, "batch_size": 128, "learning_rate": 1e-3}


class Finding(NamedTuple):
    """The result of one task.

    :param distance: in nats, from the policy that the algorithm aims at. It is None if the task cannot apply,
        and infinite if training raised an error.
    :param note: what a miss suggests, why the task cannot apply, or how far the aim is from the optimum
    """

    task: str
    distance: float | None
    bound: float = BOUND
    note: str = ""

    @property
    def failed(self) -> bool:
        return self.distance is not None and not self.distance <= self.bound

    def __str__(self) -> str:
        if self.distance is None:
            return f"{self.task:<15}{'not run':<28}{self.note}"
        verdict = "FAILED" if self.failed else "ok"
        return f"{self.task:<15}{verdict:<8}{self.distance:<10.5f}{self.bound:<10.5f}{self.note}".rstrip()


def check_algorithm(
    algorithm: type[Agent],
    *,
    tasks: Sequence[str] = TASKS,
    seed: int = 0,
    rollouts: int = ROLLOUTS,
    **options: Any,
) -> list[Finding]:
    """Raises `CheckFailed`, with an explanation, unless the algorithm reaches its aim on each task.

    :param tasks: some of `TASKS`
    :param rollouts: to learn from on each task. After a first miss, it trains for twice as many more.
    :param options: the algorithm's own
    """
    findings = list(AlgorithmCheck(algorithm, options, seed, rollouts).run(tasks))
    if failed := [str(each) for each in findings if each.failed]:
        raise CheckFailed(
            "\n".join([f"{algorithm.__name__} missed its aim (distance and bound in nats):", *failed])
        )
    return findings


class AlgorithmCheck:
    """Refuses an algorithm or options that cannot be checked, and then runs the tasks one by one."""

    def __init__(self, algorithm: type[Agent], options: Mapping[str, Any], seed: int, rollouts: int) -> None:
        is_agent = isinstance(algorithm, type) and issubclass(algorithm, Agent)
        require(is_agent, f"{algorithm!r} is not a subclass of a textenv agent.")
        name = algorithm.__name__
        require(
            algorithm.learns_from_reward,
            f"{name} does not learn from rewards, so it has no optimum to reach.",
        )
        missing = ", ".join(sorted(algorithm.__abstractmethods__))
        require(not missing, f"{name} lacks the methods {missing}.")
        require_count(rollouts=rollouts)
        check_options(algorithm, options)
        self.algorithm = algorithm
        self.seed = seed
        self.rollouts = rollouts
        self.options = with_settings(algorithm, options)
        self.kl_coef = self.options.get("kl_coef", SETTINGS["kl_coef"])
        require(
            self.kl_coef and not self.options.get("kl_target"),
            "The optimum is that of a fixed kl_coef above 0. Leave kl_coef and kl_target out.",
        )
        self._has_failed = False
        self._mistakes: list[Mistake] = []
        # Options that it refuses here are bad input, and no finding.
        with self._agent(GAMES["kl"]) as agent:
            tree = _tree(GAMES["kl"], agent, self.kl_coef)
            # Samples cannot confirm a chance that is nearly 0, as scaled GRPO's are at a small kl_coef.
            if "kl_coef" not in options and tree.fixed_point(agent.aim, tree.reference).min() < math.log(
                1e-3
            ):
                self.kl_coef = STRONG_KL_COEF
                self.options |= {"kl_coef": self.kl_coef} if "kl_coef" in self.options else {}

    def run(self, tasks: Sequence[str] = TASKS) -> Iterator[Finding]:
        require(tasks and not isinstance(tasks, str), f"tasks is a list of some of {', '.join(TASKS)}.")
        for task in tasks:
            require_choice("task", task, TASKS)
        return map(self._run_task, tasks)

    def _run_task(self, task: str) -> Finding:
        try:
            finding = self._reach(task) if task in GAMES else self._compare_micro_batches(task)
        except _Refused as refusal:
            finding = Finding(task, None, note=str(refusal))
        except Exception as error:  # The algorithm is the user's code, and another task may say more.
            lines = user_lines(traceback.walk_tb(error.__traceback__))
            finding = Finding(task, math.inf, note="\n".join([f"Raised {error!r}", *lines]))
        self._has_failed |= finding.failed
        return finding

    def _reach(self, task: str) -> Finding:
        with self._agent(GAMES[task]) as agent:
            tree = _tree(GAMES[task], agent, self.kl_coef)
            # A slow or noisy algorithm is not a wrong one, so after the first miss it trains on.
            for rollouts in [self.rollouts] if self._has_failed else [self.rollouts, 2 * self.rollouts]:
                agent.learn(total_rollouts=rollouts, reset_num_timesteps=False)
                policy = tree.read(agent.policy.log_probs)
                target = tree.fixed_point(agent.aim, policy)
                if (distance := tree.distance(policy, target)) <= BOUND:
                    break
        if tree.distance(tree.reference, tree.fixed_point(agent.aim, tree.reference)) <= BOUND:
            return Finding(
                task, math.inf, note="Its aim is the starting model, so reaching it would show nothing."
            )
        offset = tree.distance(target, tree.fixed_point(lambda episodes: episodes.returns, tree.reference))
        aims_elsewhere = offset > BOUND / 20
        notes = (
            [f"Its declared aim is {offset:.3f} nats from the optimum for kl_coef={self.kl_coef:g}."]
            if aims_elsewhere
            else []
        )
        if not distance <= BOUND:
            if found := explain(tree, agent.aim, policy, distance, likeliest_first(task, self._mistakes)):
                self._mistakes.append(found[0])
                notes.insert(0, found[1])
            else:
                notes[:0] = [tree.worst_choice(policy, target), GAMES[task].advice]
        return Finding(task, distance, BOUND, " ".join(notes))

    def _compare_micro_batches(self, task: str) -> Finding:
        if "micro_batch_size" not in options_of(self.algorithm):
            raise _Refused(f"{self.algorithm.__name__} has no micro_batch_size.")
        game = GAMES["budget"]

        def trained(size: int | None) -> tuple[Tree, torch.Tensor]:
            with self._agent(game, micro_batch_size=size) as agent:
                for group in agent.optimizer.param_groups:
                    group["eps"] = 1e-3  # Or Adam makes whole steps of gradients that are only rounding.
                tree = _tree(game, agent, self.kl_coef)
                return tree, tree.read(agent.learn(total_rollouts=2).policy.log_probs)

        tree, whole = trained(None)
        distance = tree.distance(trained(MICRO_BATCH_SIZE)[1], whole)
        if distance <= MICRO_BATCH_BOUND:
            note = ""
        elif tree.distance(trained(None)[1], whole) > MICRO_BATCH_BOUND:
            note = "Two runs with one seed differ. Draw random numbers from `self.random`."
        else:
            note = (
                f"It learns another policy with micro_batch_size={MICRO_BATCH_SIZE}. A loss sees one micro-batch, so "
                "take means, spreads and counts over episodes in `advantages` or `token_weights`."
            )
        return Finding(task, distance, MICRO_BATCH_BOUND, note)

    @contextlib.contextmanager
    def _agent(self, game: Game, **changes: Any) -> Iterator[Agent]:
        options = self.options | changes
        envs = game.make_envs(options.get("n_envs") or SETTINGS["n_envs"], self.seed)
        transformers.set_seed(self.seed)  # For an algorithm that draws from the global streams.
        with contextlib.closing(envs), warnings.catch_warnings():
            warnings.simplefilter("ignore", TrainingWarning)
            penalized = envs if "kl_coef" in options else EnvHandle(envs).with_kl(self.kl_coef, None).envs
            try:
                agent = self.algorithm(make_model(), penalized, seed=self.seed, **options)
            except InputError as error:
                raise _Refused(str(error)) from error
            yield agent


class _Refused(InputError):
    """The algorithm cannot be built for a task, and says why."""


def with_settings(algorithm: type[Agent], given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `given` options, and for the others the check's settings where the algorithm has them."""
    known = options_of(algorithm)
    settings = SETTINGS | (STOCK_SETTINGS if issubclass(algorithm, StockAgent) else {})
    options: dict[str, Any] = {name: value for name, value in settings.items() if name in known}
    if "group_size" in known and "n_envs" in known:
        size = known["group_size"].validate(
            "group_size", given.get("group_size", known["group_size"].default)
        )
        options["n_envs"] = math.ceil(options["n_envs"] / size) * size
    for name, value in (options | dict(given)).items():
        if isinstance(value, dict) and dataclasses.is_dataclass(default := known[name].default):
            value = vars(default) | options.get(name, {}) | value
        options[name] = value
    return options


def _tree(game: Game, agent: Agent, kl_coef: float) -> Tree:
    """The reference is a new copy of the starting model, since the agent's own may be what is wrong."""
    start = LanguageModel(make_model(), agent.policy.lm.tokenizer, "cpu")
    return Tree(game, lambda texts: episode_log_probs(start, texts, agent.sampling.temperature), kl_coef)
