"""textenv generate RUN|MODEL [PROMPT ...]: prints one completion a line, with control characters escaped."""

import json
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from textenv.cli.config import read_file
from textenv.cli.moved_base import loadable
from textenv.cli.parser import Parser, quiet_libraries
from textenv.cli.run_folder import RunFolder
from textenv.cli.terminal import say
from textenv.core.prompt_format import PromptFormat
from textenv.core.token_mask import TokenMask
from textenv.data import load_prompts
from textenv.envs.entry_point import task_class
from textenv.envs.task import Task
from textenv.errors import require
from textenv.lm.model import LanguageModel
from textenv.rollouts.generation import generate
from textenv.sampling.distribution import Sampling
from textenv.sampling.local import LocalSampler

_LIMITS = ("max_new_tokens", "stop_tokens", "stop_strings", "keep_special_tokens")


def run(arguments: Sequence[str]) -> None:
    parser = Parser("textenv generate", __doc__)
    parser.add_argument("source", type=str, help="a run folder, a model folder or a hub name")
    parser.add_argument("texts", nargs="*", help="the prompts")
    parser.option("prompts", str | None, None, "a file of prompts")
    parser.option("prompt_column", str | None, None, "its column that holds them, where that is not plain")
    parser.option("max_new_tokens", int | None, None, "by default as in the run, or 20")
    parser.options_from(Sampling, "")
    parser.option(
        "chat", bool, False, "take each prompt for a user's turn, as a run on TextGen-Chat-v0 does anyway"
    )
    parser.option(
        "chat_template_kwargs", dict[str, Any] | None, None, "the template's variables, over the run's"
    )
    parser.option("keep_special_tokens", bool | None, None, "show special tokens; by default as in the run")
    parser.option("deterministic", bool, False, "always take the likeliest token")
    parser.option("seed", int | None, None, "the same seed gives the same text")
    parser.option("json", bool, False, "print each prompt and completion as a JSON object")
    parser.option("device", str, "auto", "'auto' takes a GPU if there is one")
    options = parser.parse(arguments)
    has_one_source = bool(options["texts"]) != bool(options["prompts"])
    require(has_one_source, "Give either prompts to complete or --prompts FILE.")
    prompts = load_prompts(options["prompts"] or options["texts"], options["prompt_column"])
    sampling = Sampling(**{name: options[name] for name in Sampling.__dataclass_fields__})

    quiet_libraries()
    folder = RunFolder(Path(options["source"]))
    is_run = folder.config.is_file()
    config = read_file(folder.config) if is_run else {}
    for caution in folder.cautions() if is_run else []:
        say(f"warning: {caution}")
    env = config.get("env", {})
    with (
        loadable(folder.trained_model(), config["model"])
        if is_run
        else nullcontext(options["source"]) as model
    ):
        lm = LanguageModel(model, device=options["device"])
    limits = {name: env[name] for name in _LIMITS if name in env}
    limits |= {name: options[name] for name in _LIMITS if options.get(name) is not None}
    rules = Task(tokenizer=lm.tokenizer, prompts=prompts, split="all", **limits).rules
    is_chat = options["chat"] or config.get("as_chat") or task_class(env.get("id", "TextGen-v0")).is_chat
    variables = env.get("chat_template_kwargs") or config.get("chat_template_kwargs") or {}
    variables |= options["chat_template_kwargs"] or {}
    prompt_format = PromptFormat(lm.tokenizer, bool(is_chat), env.get("system_prompt"), variables)
    specs = [spec for spec in config.get("wrappers") or [] if isinstance(spec, dict)]
    mask_specs = [spec for spec in specs if spec["class_path"].endswith("ActionMask")]
    masks = [TokenMask(rules, **spec.get("init_args") or {}) for spec in mask_specs]
    generator = torch.Generator(lm.device)
    generator.manual_seed(generator.seed() if options["seed"] is None else options["seed"])
    sampler = LocalSampler(lm, sampling, rules.stop_ids, generator, options["deterministic"], masks=masks)

    completions = generate(sampler, prompt_format, rules, prompts, batch_size=64)
    for prompt, completion in zip(prompts, completions, strict=True):
        row = {"prompt": prompt.content, "completion": completion}
        print(json.dumps(row) if options["json"] else _one_line(completion))


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
