"""Reads a manual's code samples, and runs them as they are written, with tiny models in place of the hub's.

Test modules that run samples import the fixtures `stand_ins` and `readers_folder` from here.
"""

import functools
import gzip
import json
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

import judges
import mock_server
import pytest
import stand_in_vllm
import tiny
import tiny_vision
import transformers
import wandb

from textenv.agents import PPO
from textenv.cli import main

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.glob("**/*.md")])
# Pages after the index do not repeat its imports.
PRELUDE = "import gymnasium as gym\nimport textenv\nfrom textenv.agents import PPO"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = [*judges.WORDS, "there", "was", "idiot", "shut", "up"]
ROWS = [
    {"prompt": f"a {word} {other}", "answer": "1", "solution": "1"} for word in "abcd" for other in "efgh"
]
PAIRS = [{"prompt": row["prompt"], "chosen": " a", "rejected": " b"} for row in ROWS]


@dataclass
class Samples:
    """The samples of one page. Its Python blocks are one program, and `files` are those that it says to save."""

    files: dict[str, str] = field(default_factory=dict)
    python: list[str] = field(default_factory=list)
    yaml: list[str] = field(default_factory=list)
    commands: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, page):
        text = page.read_text(encoding="utf-8")
        files = re.findall(r"Save\s+this\s+as\s+`([^`]+)`:\n\n```\w*\n(.*?)^```", text, re.S | re.M)
        commands = re.findall(
            r"textenv ((?:train|sft|train-reward) [^`\n]*--out [^`\n]*)", text.replace("\\\n", " ")
        )
        commands = [line for line in commands if not re.search(r"RECIPE|--algo NAME|FILE|\.\.\.", line)]
        commands = [shlex.join(shlex.split(line, comments=True)) for line in commands]
        return cls(dict(files), blocks(page, "python"), blocks(page, "yaml"), commands)

    def save_files(self):
        for name, text in self.files.items():
            Path(name).write_text(text, encoding="utf-8")

    def run_python(self):
        self.save_files()
        names = {}
        with (
            mock_server.serving({"choices": [{"message": {"content": "Paris"}}]}) as server,
            stand_in_vllm.serving(transformers.AutoModelForCausalLM.from_pretrained(CHAT_MODEL)) as engine,
        ):
            for code in [PRELUDE, *self.python]:
                code = code.replace("http://127.0.0.1:8001", engine.url)
                exec(compile(code.replace("http://127.0.0.1:8000", server.url), "sample", "exec"), names)

    def parse_settings(self, capsys):
        """Gives each YAML sample and command to textenv without `--out`, so that it stops once they are read."""
        self.save_files()
        lines = [re.sub(r" --out \S+", "", line) for line in self.commands]
        for index, text in enumerate(self.yaml):
            Path(f"sample{index}.yaml").write_text(text, encoding="utf-8")
            command = "sft" if "command: sft" in text else "train"
            task = "--env.id TextGen-Reviews-v0" if "judge:" in text else ""
            lines.append(f"{command} sample{index}.yaml {task}")
        for line in lines:
            assert main(shlex.split(line)) == 2, line
            assert "--out DIR" in capsys.readouterr().err, line


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)
    return [code for named, code in found if named == language]


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder, size = tmp_path_factory.mktemp("hub"), {"vocab_size": len(WORDS)}
    causal = tiny.saved(folder / "causal", tiny.model(n_positions=512, **size), WORDS)
    chat = tiny.saved(folder / "chat", tiny.model(n_positions=512, n_layer=4, **size), WORDS)
    t5 = tiny.saved(folder / "t5", tiny.model("t5", **size), WORDS)
    labels = tiny.model(n_positions=512, id2label={0: "toxic", 1: "POSITIVE"}, **size).config
    classifier = transformers.AutoModelForSequenceClassification.from_config(labels)
    classifier = tiny.saved(folder / "classifier", classifier, WORDS)
    return {
        "distilbert/distilgpt2": causal,
        "openai-community/gpt2": causal,
        CHAT_MODEL: chat,
        "HuggingFaceTB/SmolVLM-256M-Instruct": tiny_vision.saved(folder / "vision"),
        "google/flan-t5-small": t5,
        "runs/critic/model": t5,
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english": classifier,
        "unitary/toxic-bert": classifier,
    }


@pytest.fixture
def readers_folder(stand_ins, tmp_path, monkeypatch):
    """The files and models that the samples name. `learn` stops after one rollout, unless it counts epochs."""
    monkeypatch.chdir(tmp_path)
    table = "prompt,reply,source,target\n" + "".join(f"{row['prompt']},a b,a,b\n" for row in ROWS)
    files = dict.fromkeys(["mine.csv", "imdb.csv", "questions.csv", "replies.csv", "translations.csv"], table)
    lines = {"problems.jsonl": ROWS, "answers.jsonl": ROWS, "gsm8k/test.jsonl": ROWS, "pairs.jsonl": PAIRS}
    files |= {name: "\n".join(map(json.dumps, rows)) for name, rows in lines.items()}
    files["rewards.py"] = "def brevity(completions):\n    return [0] * len(completions)"
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")
    Path("hh").mkdir()
    Path("hh/harmless_base_test.jsonl.gz").write_bytes(gzip.compress(Path("pairs.jsonl").read_bytes()))
    # A folder with a hub model's name is loaded in its place.
    for name, target in {**stand_ins, "examples": ROOT / "examples"}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).symlink_to(target)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: "problems.jsonl")

    agent_class = next(base for base in PPO.__mro__ if "learn" in vars(base))
    learn = agent_class.learn

    def learn_once(self, total_timesteps=None, *args, total_rollouts=None, **options):
        return learn(self, None if options.get("total_epochs") else 1, *args, **options)

    monkeypatch.setattr(agent_class, "learn", learn_once)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setattr(wandb, "init", functools.partial(wandb.init, mode="disabled"))
