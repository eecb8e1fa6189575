"""textenv generate RUN|CHECKPOINT|MODEL [PROMPT ...]: prints one completion per line, escaping control codes.

For a run, a recipe or a YAML file whose env has turns, it plays whole conversations, and takes --env.* flags too.
"""

import dataclasses
import json
import math
import secrets
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from textenv.cli import config as configs
from textenv.cli import opening
from textenv.cli.building import Builder
from textenv.cli.parser import CommandLine, quiet_libraries
from textenv.config.options import Option, options_of
from textenv.config.terminal import escaped, say
from textenv.core.answers import SAID
from textenv.core.batching import batched, even_rows
from textenv.core.prompt_format import PromptFormat, as_conversation
from textenv.core.stop_rules import StopRules
from textenv.core.token_mask import TokenMask
from textenv.data import Prompt, load_demonstrations, load_prompts
from textenv.data.images import with_data_urls
from textenv.envs.env import task_class
from textenv.envs.stack import AnyVectorEnv, not_learning
from textenv.envs.task import Task
from textenv.errors import InputError, require
from textenv.lm.load.dtypes import WeightDtype
from textenv.lm.model import LanguageModel
from textenv.rollouts.collector import generate, play_once
from textenv.rollouts.demonstrations import check_new_file, is_good, write_demonstrations
from textenv.rollouts.env_handle import EnvHandle
from textenv.runs.config import Config
from textenv.runs.folder import RunFolder
from textenv.sampling.distribution import Sampling
from textenv.sampling.local import LocalSampler
from textenv.scorers.text import as_text
from textenv.scorers.weighted import WeightedScorers
from textenv.training.state import plain

ROWS = 64
_LIMITS = ("max_new_tokens", "stop_tokens", "stop_strings", "keep_special_tokens")
_OPTIONS = {
    "prompts": Option(str, None, "a file of prompts"),
    "prompt_column": Option(str, None, "its column that holds them, where that is not plain"),
    "max_new_tokens": Option(int, None, "by default as in the run, or 20"),
    "chat": Option(bool | None, None, "take each prompt for a user's turn; a run on chats does so unasked"),
    "chat_template_kwargs": Option(dict[str, Any] | None, None, "the template's variables, over the run's"),
    "keep_special_tokens": Option(bool | None, None, "show special tokens; by default as in the run"),
    "deterministic": Option(bool, False, "always take the likeliest token"),
    "seed": Option(int, None, "the same seed gives the same text"),
    "json": Option(bool, False, "print each prompt and completion as a JSON object"),
    "device": Option(str, "auto", "'auto' takes a GPU if there is one"),
    "weights": Option(WeightDtype | None, None, "how the model is held; by default as in the run"),
}
_TURN_OPTIONS = {
    "episodes": Option(int, None, "with turns: how many; by default 1, or 1 per prompt", {"ge": 1}),
    "min_score": Option(float, None, "with turns: keep only episodes with at least this score"),
    "out": Option(str, None, "with turns: write them to this .jsonl file, for `textenv sft`"),
    "model": Option(str, None, "with turns: the model that plays, in place of the source's"),
}


def run(arguments: Sequence[str]) -> None:
    line = CommandLine.of(arguments, {**_OPTIONS, **options_of(Sampling), **_TURN_OPTIONS}, __doc__)
    if line.wants_help:
        line.read()
    source, *texts = line.positionals(1, math.inf)
    around = opening.run_of(source)
    settings = str(around.path) if around else source
    own, others = line.split()
    has_turns = configs.is_config(settings) and configs.has_turns(settings, line.flags)
    options = (own if has_turns else line).read() | {"source": source, "texts": texts}
    require(not (texts and options["prompts"]), "Give either prompts or --prompts FILE, not both.")
    quiet_libraries()
    if has_turns:
        _play(settings, options, others)
    else:
        _complete(options)


def _complete(options: Config) -> None:
    for name in _TURN_OPTIONS:
        require(options[name] is None, f"--{name} is for a run, a recipe or a file whose env has turns.")
    require(options["texts"] or options["prompts"], "Give either prompts to complete or --prompts FILE.")
    prompts = load_prompts(options["prompts"] or options["texts"], options["prompt_column"])
    lm, config = opening.load_model(options["source"], options["device"], options["weights"])
    env = config.get("env", {})
    limits = {name: env[name] for name in _LIMITS if name in env}
    limits |= {name: options[name] for name in _LIMITS if options.get(name) is not None}
    rules = Task(tokenizer=lm.tokenizer, prompts=prompts, split="all", **limits).rules
    is_chat = options["chat"]
    if is_chat is None:
        is_chat = lm.tokenizer.chat_template and _was_on_chats(config)
    variables = env.get("chat_template_kwargs") or config.get("chat_template_kwargs") or {}
    variables |= options["chat_template_kwargs"] or {}
    prompt_format = PromptFormat(lm.tokenizer, bool(is_chat), env.get("system_prompt"), variables)
    specs = [spec for spec in config.get("wrappers") or [] if isinstance(spec, dict)]
    mask_specs = [spec for spec in specs if spec["class_path"].endswith("ActionMask")]
    masks = [TokenMask(rules, **spec.get("init_args") or {}) for spec in mask_specs]
    sampler = dataclasses.replace(_sampler(lm, rules, options), masks=masks)

    completions = generate(sampler, prompt_format, rules, prompts, batch_size=ROWS)
    for prompt, completion in zip(prompts, completions, strict=True):
        row = {"prompt": prompt.content, "completion": completion}
        print(json.dumps(with_data_urls(row)) if options["json"] else _one_line(completion))


def _sampler(lm: LanguageModel, rules: StopRules, options: Config) -> LocalSampler:
    sampling = Sampling(**{name: options[name] for name in options_of(Sampling)})
    generator = torch.Generator(lm.device).manual_seed(_seed(options))
    return LocalSampler(lm, sampling, rules.stop_ids, generator, options["deterministic"])


def _seed(options: Config) -> int:
    return secrets.randbits(63) if options["seed"] is None else options["seed"] % 2**64


def _play(settings: str, options: Config, line: CommandLine) -> None:
    require(options["chat"] is None, "Turns are always a chat. Leave out --chat.")
    require(
        not options["texts"] or options["min_score"] is None,
        "Typed prompts are not scored, so --min_score needs them in a file: --prompts FILE.",
    )
    if options["out"]:
        options["out"] = Path(options["out"]).absolute()  # Users' code may change the working directory.
        check_new_file(options["out"])
    config = configs.parse_for_playing(settings, line, ("env", "wrappers"))
    env = config["env"]
    env |= {name: options[name] for name in (*_LIMITS, "prompt_column") if options.get(name) is not None}
    if options["chat_template_kwargs"]:
        env["chat_template_kwargs"] = (env["chat_template_kwargs"] or {}) | options["chat_template_kwargs"]
    if options["prompts"]:
        config["prompts"] = options["prompts"]
        env["split"] = env["split"] if "env.split" in line.flags else "all"

    is_trained = opening.is_checkpoint(options["source"]) or RunFolder(Path(settings)).config.is_file()
    model = options["model"] or (options["source"] if is_trained else config["model"])
    weights = options["weights"] or (None if is_trained or options["model"] else config["agent"]["weights"])
    lm, _ = opening.load_model(model, options["device"], weights)
    # The starting model of a run may be gone, and is not needed.
    env["tokenizer"] = env["tokenizer"] or lm.tokenizer
    config["model"] = lm.model
    with Builder(config) as builder:
        _play_episodes(builder, lm, options)


def _was_on_chats(config: Config) -> bool:
    env = config.get("env", {})
    if config.get("as_chat") or task_class(env.get("id", "TextGen-v0")).is_chat:
        return True
    try:
        if isinstance(config.get("data"), str | list):
            rows = load_demonstrations(
                config["data"], config.get("prompt_column"), config.get("answer_column")
            )
            return all(row.prompt.messages for row in rows.items)
        if config.get("prompts"):
            return all(
                prompt.messages for prompt in load_prompts(config["prompts"], env.get("prompt_column"))
            )
    except (InputError, OSError) as error:
        say(f"warning: if the run was trained on chats, add --chat. Its data cannot be read to tell: {error}")
    return False


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def _play_episodes(builder: Builder, lm: LanguageModel, options: Config) -> None:
    """Plays episodes, and prints them or writes them as demonstrations."""
    task = builder.task()
    given = task.prompts if options["prompts"] else []
    if options["texts"]:
        given = load_prompts(options["texts"])
        task.scorers = WeightedScorers(None)  # They may need columns, which typed prompts lack.
    count = options["episodes"] or len(given) or 1
    envs = builder.envs(task, even_rows(count, ROWS))
    EnvHandle(envs).attach_model(lm)
    played = _episodes(envs, _sampler(lm, task.rules, options), given, count, _seed(options))
    if options["out"]:
        written = write_demonstrations(options["out"], envs, played, options["min_score"])
        say(f"Wrote {written} of {count} episodes to {options['out']}")
        return
    for info in played:
        if options["min_score"] is None or is_good(info, options["min_score"]):
            print(_as_json(info) if options["json"] else _as_text(info), flush=True)


def _episodes(
    envs: AnyVectorEnv, sampler: LocalSampler, given: Sequence[Prompt], count: int, seed: int
) -> Iterator[Mapping[str, Any]]:
    with not_learning(envs):
        for numbers in batched(range(count), envs.num_envs):
            rows = range(numbers[0], numbers[0] + envs.num_envs)
            chosen = {"prompt": [given[row % len(given)] for row in rows]} if given else {}
            episodes = play_once(envs, sampler, None if numbers[0] else seed, **chosen)
            yield from (episode.info for episode in episodes[: len(numbers)])


def _as_json(info: Mapping[str, Any]) -> str:
    score = info["score"] if info["scores"] and is_good(info, None) else None
    row = {name: plain(info[name]) for name in ("task", "finish_reason", "error", "seed") if name in info}
    return json.dumps({"messages": with_data_urls(_messages(info)), **row, "score": score}, default=str)


def _messages(info: Mapping[str, Any]) -> list[dict[str, Any]]:
    if "messages" in info:
        return info["messages"]
    prompt = as_conversation(info["sample"].prompt)  # A mix's task of one turn.
    return [*(prompt.messages or []), {"role": "assistant", "content": info["completion"]}]


def _as_text(info: Mapping[str, Any]) -> str:
    """Formats a conversation. Later lines are indented, so that none can pass for another speaker's."""
    lines = []
    for message in _messages(info):
        reasoning = [str(message[key]) for key in SAID[1:] if message.get(key)]
        said = "\n".join([*(f"(reasoning) {text}" for text in reasoning), as_text([message])])
        lines.append(textwrap.indent(f"{message['role']}: {said}", "    ").removeprefix("    "))
    score = [f"score {info['score']:g}"] if info["scores"] else []
    labels = [f"{name} {info[name]}" for name in ("task", "seed") if name in info]
    summary = ", ".join([info["finish_reason"], *score, *labels])
    return escaped("\n".join([*lines, f"[{summary}]\n"]))
