"""textenv check-algorithm ALGO: trains it on small tasks whose best policy is known, and explains any miss.

ALGO is one of ours, file.py:Class or sb3:NAME. The check sets the learning rate, the batches and kl_coef to suit
its tasks, unless you give them. It exits with 0 if every task holds, and with 1 if not.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from textenv.checking import ROLLOUTS, TASKS, AlgorithmCheck, with_settings
from textenv.cli.parser import CommandLine, quiet_libraries
from textenv.config.options import REQUIRED, Option, options_of
from textenv.config.terminal import escaped
from textenv.errors import CheckFailed
from textenv.runs import schema

OPTIONS = {
    "task": Option(str, None, f"run only this one of: {', '.join(TASKS)}"),
    "seed": Option(int, 0, "the same seed gives the same result", {"ge": 0, "lt": 2**32}),
    "rollouts": Option(int, ROLLOUTS, "to learn from on each task", {"ge": 1}),
}


def run(arguments: Sequence[str]) -> None:
    line = CommandLine.of(arguments, OPTIONS, __doc__)
    [name] = (line.words[:1] or ["ppo"]) if line.wants_help else line.positionals(1, 1)
    algorithm = schema.algorithm(name, imports_code=not line.wants_help)
    fields = {key: each for key, each in options_of(algorithm).items() if key not in schema.SET_BY_COMMAND}
    line = replace(line, options=OPTIONS | {"agent": Option(Any, REQUIRED, fields=fields)})
    config = line.read({"agent": with_settings(algorithm, {})})
    # The others are left out, so that the algorithm's own constructor can choose them.
    flagged = {flag.split(".")[1] for flag in line.flags if flag.startswith("agent.")}
    given = {key: value for key, value in config["agent"].items() if key in flagged or "agent" in line.flags}

    quiet_libraries()
    check = AlgorithmCheck(algorithm, given, config["seed"], config["rollouts"])
    findings = check.run(TASKS if config["task"] is None else [config["task"]])
    print(f"{'Task':<23}{'Distance':<10}Bound (nats)", flush=True)
    failed = []
    for finding in findings:
        print(escaped(str(finding)), flush=True)
        failed += [finding.task] * finding.failed
    if failed:
        raise CheckFailed(f"{algorithm.__name__} failed: {', '.join(failed)}.")
