"""Writes played episodes of turns as a file that supervised training reads."""

import json
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from textenv.core.answers import AnswerFormat
from textenv.core.stop_rules import Sample, StopRules
from textenv.core.transcript import Ids
from textenv.data import Demonstration, Prompt
from textenv.data.messages import Message, says_something
from textenv.envs.stack import AnyEnv, tasks_of
from textenv.envs.turns_task import TurnsTask
from textenv.errors import InputError, require
from textenv.lm.loading import stop_ids_of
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
    tasks = [task for task in tasks_of(env) if isinstance(task, TurnsTask)]
    require(tasks, "write_demonstrations takes an env of turns that runs in this process.")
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
    writer = _RowWriter(tasks[0])
    with atomically(Path(path)) as new, new.open("w", encoding="utf-8") as file:
        for info in whole:
            print(json.dumps(writer.row(info["sample"]) | {"score": info["score"]}, default=str), file=file)
    if writer.changed_turns:
        warnings.warn(
            f"The chat template writes {writer.changed_turns} of the turns otherwise than they were sampled. "
            "They will be learned as it writes them.",
            stacklevel=2,
        )
    return len(whole)


def check_new_file(path: PathLike) -> None:
    require(Path(path).suffix == ".jsonl", f"Demonstrations are JSON lines, so end {path} with .jsonl.")
    require(not Path(path).exists(), f"{path} already exists. Choose another file, or remove it.")


def is_good(info: Mapping[str, Any], min_score: float | None) -> bool:
    """A skipped episode's score is NaN, which is below every bar."""
    return bool(info.get("score", float("nan")) >= (float("-inf") if min_score is None else min_score))


class _RowWriter:
    def __init__(self, task: TurnsTask) -> None:
        self.rules = task.rules
        tokenizer = task.rules.tokenizer
        # As supervised training will have it, which knows nothing of the env's own stop tokens.
        stop_ids = stop_ids_of(tokenizer.name_or_path, tokenizer)
        self.answers = AnswerFormat(task.prompt_format, stop_ids).with_end_of_turn()
        self.changed_turns = 0

    def row(self, sample: Sample) -> dict[str, Any]:
        opening = sample.prompt.messages or []
        turns = _turns(self.rules, sample.completion_ids)
        played: list[Message] = []
        for message in sample.messages or []:
            if message["role"] == "assistant":
                before = replace(sample.prompt, messages=[*opening, *played])
                played.append(self._as_sampled(before, message, next(turns)))
            else:
                played.append(message)
        variables = self.answers.prompt_format.options(sample.prompt)
        columns = {name: variables.pop(name, None) for name in ("tools", "documents")}
        columns["chat_template_kwargs"] = variables
        return {"prompt": opening, "completion": played} | {
            name: each for name, each in columns.items() if each
        }

    def _as_sampled(self, before: Prompt, message: Message, ids: Ids) -> Message:
        """A call that the model spelled its own way, with other spaces for instance, is kept as that text."""
        text = self._text(ids)
        for form in (message, {"role": "assistant", "content": text}):
            try:
                [answer] = self.answers.encode([Demonstration(before, "", [form])])
            except InputError:  # Some templates take no result that follows plain text.
                continue
            if self._text(answer.ids) == text:
                return form
        self.changed_turns += 1
        return message

    def _text(self, ids: Ids) -> str:
        written = ids[:-1] if ids[-1] in self.answers.stop_ids else ids
        return str(self.rules.tokenizer.decode(list(written), clean_up_tokenization_spaces=False))


def _turns(rules: StopRules, sampled: Ids) -> Iterator[Ids]:
    start = 0
    for end in range(1, len(sampled) + 1):
        if end == len(sampled) or rules.finish_reason(sampled[start:end]):
            yield sampled[start:end]
            start = end


def _has_empty_turn(sample: Sample) -> bool:
    messages = [*(sample.prompt.messages or []), *(sample.messages or [])]
    return not all(says_something(each) for each in messages if each["role"] in ("user", "assistant"))
