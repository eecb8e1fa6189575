"""Writes played episodes of turns as a file that supervised training reads."""

import json
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from textenv.core.prompt_format import PromptFormat
from textenv.core.stop_rules import Sample
from textenv.data.images import with_data_urls
from textenv.data.messages import says_something
from textenv.envs.stack import AnyEnv, tasks_of
from textenv.envs.turns_task import TurnsTask
from textenv.errors import require
from textenv.training.files import PathLike, atomically


def write_demonstrations(
    path: PathLike, env: AnyEnv, infos: Iterable[Mapping[str, Any]], min_score: float | None = None
) -> int:
    """Writes a row for each good episode, and returns how many there were.

    A row has the first messages as `prompt`, the rest up to the model's last turn as `completion`, and the
    `tools` that were offered. `SFT` learns the model's turns, and only reads the replies between them.

    :param path: a new `.jsonl` file
    :param env: the env that was played
    :param infos: the last `info` of each episode, such as a rollout's `infos`
    :param min_score: keep the episodes with at least this score; by default all that have one
    """
    check_new_file(path)
    tasks = [task for task in tasks_of(env) if isinstance(task, TurnsTask) and not hasattr(task, "program")]
    require(tasks, "write_demonstrations takes an env of turns in this process, and no program or mix.")
    good = [info for info in infos if is_good(info, min_score)]
    whole = [info for info in good if not _has_empty_turn(info["sample"])]
    if len(whole) < len(good):
        warnings.warn(
            f"Left out {len(good) - len(whole)} of {len(good)} episodes with an empty turn, "
            "past which supervised training does not read.",
            stacklevel=2,
        )
    wanted = "" if min_score is None else f" with a score of at least {min_score:g}"
    require(whole, f"There is no episode{wanted} to write, so {path} was not made.")
    with atomically(Path(path)) as new, new.open("w", encoding="utf-8") as file:
        for info in whole:
            row = _row(info["sample"], tasks[0].prompt_format) | {"score": info["score"]}
            print(json.dumps(with_data_urls(row), default=str), file=file)
    return len(whole)


def check_new_file(path: PathLike) -> None:
    require(Path(path).suffix == ".jsonl", f"Demonstrations are JSON lines, so end {path} with .jsonl.")
    require(not Path(path).exists(), f"{path} already exists. Choose another file, or remove it.")


def is_good(info: Mapping[str, Any], min_score: float | None) -> bool:
    """A skipped episode's score is NaN, which is below every bar."""
    return bool(info.get("score", float("nan")) >= (float("-inf") if min_score is None else min_score))


def _row(sample: Sample, prompt_format: PromptFormat) -> dict[str, Any]:
    variables = prompt_format.options(sample.prompt)
    columns = {name: variables.pop(name, None) for name in ("tools", "documents")}
    columns["chat_template_kwargs"] = variables
    given = {name: value for name, value in columns.items() if value}
    return {"prompt": sample.prompt.messages or [], "completion": sample.messages} | given


def _has_empty_turn(sample: Sample) -> bool:
    messages = [*(sample.prompt.messages or []), *(sample.messages or [])]
    return not all(says_something(each) for each in messages if each["role"] in ("user", "assistant"))
