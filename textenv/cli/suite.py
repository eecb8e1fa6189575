"""Reads a benchmark's suite: tasks in the settings of `textenv train`, each with its algorithms' options."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from textenv.agents import PPO
from textenv.agents.stock import PREFIX
from textenv.cli.config import parse_file
from textenv.cli.parser import CommandLine
from textenv.config import yaml_text
from textenv.config.importing import ALGORITHMS
from textenv.config.options import options_of
from textenv.config.values import typed
from textenv.config.yaml_text import is_null
from textenv.data.files import read_text
from textenv.errors import InputError, require, require_choice, unknown
from textenv.recipes import RECIPES
from textenv.runs import schema
from textenv.runs.config import Config, ConfigFile, merged, nested
from textenv.runs.references import with_absolute_paths
from textenv.training.budget import BUDGETS, Budget

SUITES = {name: RECIPES["toxicity"].parent / "suites" / f"{name}.yaml" for name in ("tiny", "cpu", "gpu")}
# As a task's `model`, this stands for the one that `write_tiny_model` makes.
TINY_MODEL = "tiny"
_TINY_WORDS = ("<eos>", "<unk>", "user", "assistant", "Higher", "Lower", *"abc123456789")
_TINY_TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {{ message.content }} <eos> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


@dataclass(frozen=True)
class Suite:
    """A suite's file. Its unquoted values have no types yet."""

    path: Path
    description: str
    tasks: dict[str, Config]
    variables: list[str]

    @classmethod
    def read(cls, source: str, flags: Mapping[str, str]) -> Self:
        """Reads a packaged suite or a file. `flags` may give the values of its variables."""
        path = SUITES.get(source, Path(source))
        if not path.is_file():
            raise InputError(f"There is no file {path}.") if path.suffix else unknown("suite", source, SUITES)
        settings, declared = yaml_text.load_with_variables(read_text(path, str(path)), str(path), flags)
        for key in (settings := _block(settings, str(path))):
            require_choice(f"key in {path}:", key, ["description", "tasks"])
        blocks = _block(settings.get("tasks"), f"{path}: tasks")
        require(blocks, f"{path} has no tasks. Give each its name, and under that its settings.")
        tasks = {name: _block(task, f"{path}: the task {name}") for name, task in blocks.items()}
        for name, task in tasks.items():
            own = sorted(task.keys() & {"algo", "seed"})
            require(not own, f"{path}: the benchmark sets {' and '.join(own)}. Remove that from {name}.")
        return cls(path.absolute(), str(typed(settings.get("description")) or "").strip(), tasks, declared)

    def config(self, task: str, algorithm: str, line: CommandLine, tiny_model: Path) -> Config | str:
        """Returns the settings of an algorithm's runs on a task, or the suite's reason to leave them out."""
        try:
            return self._config(dict(self.tasks[task]), algorithm, line, tiny_model)
        except InputError as error:
            raise InputError(f"{algorithm} on the task {task} of {self.path.name}: {error}") from error

    def _config(self, settings: Config, algorithm: str, line: CommandLine, tiny_model: Path) -> Config | str:
        options = _options_for(algorithm, _block(settings.pop("algorithms", None), "algorithms"))
        if reason := typed(options.pop("not_run", None)):
            return str(reason)
        if settings.get("model") == TINY_MODEL:
            settings["model"] = str(tiny_model)
        named = {"algo": options.pop("algo")} if "algo" in options else {}
        settings, own = (
            with_absolute_paths(nested(each, self.path), self.path.parent)
            for each in (settings | named, {"agent": options})
        )
        is_built_in = algorithm.lower() in ALGORITHMS or algorithm.lower().startswith(PREFIX)
        settings.setdefault("algo", algorithm.lower() if is_built_in else algorithm)
        # An option that all share is no fault in an algorithm of another kind.
        lacking = options_of(PPO).keys() - options_of(schema.algorithm(settings["algo"]))
        shared = _block(settings.get("agent"), "agent")
        settings["agent"] = merged(
            {name: shared[name] for name in shared if name not in lacking}, own["agent"]
        )
        config = parse_file(ConfigFile(settings, self.variables, None), line)
        budget = Budget.of(**{name: config[name] for name in BUDGETS})
        require(
            budget.name != "total_rollouts", "Rollouts differ in size. Set total_timesteps or total_epochs."
        )
        return config


def write_tiny_model(folder: Path) -> None:
    """Saves a random GPT-2 of two small blocks, whose words are those of the suite `tiny`."""
    core = Tokenizer(models.WordLevel({word: token for token, word in enumerate(_TINY_WORDS)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    special: dict[str, Any] = {"eos_token": "<eos>", "unk_token": "<unk>", "chat_template": _TINY_TEMPLATE}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(folder)
    sizes: dict[str, Any] = {"vocab_size": len(_TINY_WORDS), "n_embd": 32, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, tie_word_embeddings=False)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        transformers.GPT2LMHeadModel(config).save_pretrained(folder)


def _options_for(algorithm: str, blocks: Config) -> Config:
    """Returns the options under an algorithm's name or, failing that, under its nearest base class's."""
    listed = {name.lower(): _block(block, name) for name, block in blocks.items()}
    require(len(listed) == len(blocks), "Two names under `algorithms` differ only in letter case. Keep one.")
    for name in blocks:
        if "algo" not in listed[name.lower()]:  # A misspelled name would leave its algorithm untuned.
            schema.algorithm(name, imports_code=False)
    if algorithm.lower() in listed:
        return listed[algorithm.lower()]
    bases = [base for base in schema.algorithm(algorithm).__mro__ if base.__module__.startswith("textenv.")]
    options = next((listed[name] for base in bases if (name := base.__name__.lower()) in listed), {})
    return {name: value for name, value in options.items() if name != "algo"}


def _block(value: Any, name: str) -> Config:
    require(isinstance(value, dict) or is_null(value), f"{name} must hold `name: value` lines.")
    block = {} if is_null(value) else {str(key): item for key, item in value.items()}
    require(all(map(str.isprintable, block)), f"{name} has a name with a line break or a control character.")
    return block
