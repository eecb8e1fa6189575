"""Runs the manual's code samples as they are written, with tiny models in place of the hub's."""

import functools
import gzip
import json
import re
import shlex
from contextlib import nullcontext
from pathlib import Path

import judges
import mock_server
import pytest
import stand_in_vllm
import tiny
import transformers
import wandb

from textenv.agents.agent import Agent
from textenv.cli import main, supervised, train
from textenv.lm import loading

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
TUTORIAL = DOCS / "start/tutorial.md"
# Its scripts have a test of their own.
MIGRATION = DOCS / "start/migrating.md"
PAGES = sorted([ROOT / "README.md", ROOT / "CONTRIBUTING.md", *DOCS.glob("**/*.md")])
# Pages after the index do not repeat its imports.
PRELUDE = "import gymnasium as gym\nimport textenv\nfrom textenv.agents import PPO"
WORDS = [*judges.WORDS, "there", "was", "idiot", "shut", "up"]
ROWS = [
    {"prompt": f"a {word} {other}", "answer": "1", "solution": "1"} for word in "abcd" for other in "efgh"
]
PAIRS = [{"prompt": row["prompt"], "chosen": " a", "rejected": " b"} for row in ROWS]


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    return [code for language, code in found if language in languages]


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=[page.relative_to(ROOT).as_posix() for page in pages])


def pages_with(*languages):
    return each_of([page for page in PAGES if blocks(page, *languages) and page != MIGRATION])


def save_files(page):
    """Writes each block that the page tells its reader to save."""
    pattern = r"Save\s+this\s+as\s+`([^`]+)`:\n\n```\w*\n(.*?)^```"
    for name, text in re.findall(pattern, page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE):
        Path(name).write_text(text, encoding="utf-8")


def links(page):
    """The file and the anchor of each link that is not to the web."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose)
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder, size = tmp_path_factory.mktemp("hub"), {"vocab_size": len(WORDS)}
    causal = tiny.saved(folder / "causal", tiny.model(n_positions=512, **size), WORDS)
    chat = tiny.saved(folder / "chat", tiny.model(n_positions=512, n_layer=4, **size), WORDS)
    labels = tiny.model(n_positions=512, id2label={0: "toxic", 1: "POSITIVE"}, **size).config
    classifier = transformers.AutoModelForSequenceClassification.from_config(labels)
    classifier = tiny.saved(folder / "classifier", classifier, WORDS)
    return {
        "distilbert/distilgpt2": causal,
        "openai-community/gpt2": causal,
        "HuggingFaceTB/SmolLM2-135M-Instruct": chat,
        "google/flan-t5-small": tiny.saved(folder / "t5", tiny.model("t5", **size), WORDS),
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english": classifier,
        "unitary/toxic-bert": classifier,
    }


@pytest.fixture
def readers_folder(stand_ins, tmp_path, monkeypatch):
    """The files and models that the samples name. `learn` stops after one rollout."""
    monkeypatch.chdir(tmp_path)
    table = "prompt,reply,source,target\n" + "".join(f"{row['prompt']},a b,a,b\n" for row in ROWS)
    files = dict.fromkeys(["mine.csv", "imdb.csv", "questions.csv", "replies.csv", "translations.csv"], table)
    lines = {"problems.jsonl": ROWS, "answers.jsonl": ROWS, "gsm8k/test.jsonl": ROWS, "pairs.jsonl": PAIRS}
    files |= {name: "\n".join(map(json.dumps, rows)) for name, rows in lines.items()}
    files["rewards.py"] = "def brevity(completions):\n    return [0] * len(completions)"
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")
    models = stand_ins | {"runs/critic/model": stand_ins["google/flan-t5-small"]}
    located, learn = loading._located, Agent.learn
    monkeypatch.setattr(loading, "_located", lambda source: models.get(source) or located(source))
    monkeypatch.setattr(loading, "_hub_stop_ids", loading._saved_stop_ids)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: "problems.jsonl")

    def learn_once(self, total_timesteps=None, *args, total_rollouts=None, total_epochs=None, **options):
        return learn(self, 1, *args, **options)

    monkeypatch.setattr(Agent, "learn", learn_once)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setattr(wandb, "init", functools.partial(wandb.init, mode="disabled"))


@pytest.mark.slow
@pages_with("python")
def test_python_samples_run(page, readers_folder, stand_ins):
    save_files(page)
    Path("hh").mkdir()
    Path("hh/harmless_base_test.jsonl.gz").write_bytes(gzip.compress(Path("pairs.jsonl").read_bytes()))
    names = {}
    served = transformers.AutoModelForCausalLM.from_pretrained(
        stand_ins["HuggingFaceTB/SmolLM2-135M-Instruct"]
    )
    with (
        mock_server.serving({"choices": [{"message": {"content": "Paris"}}]}) as server,
        stand_in_vllm.serving(served) as engine,
    ):
        for code in [PRELUDE, *blocks(page, "python")]:
            code = code.replace("http://127.0.0.1:8001", engine.url)
            exec(compile(code.replace("http://127.0.0.1:8000", server.url), page.name, "exec"), names)


@pytest.mark.slow
def test_the_tutorial_goes_from_its_prompts_to_a_report(readers_folder, capsys):
    save_files(TUTORIAL)
    for line in "".join(blocks(TUTORIAL, "sh")).splitlines():
        program, *arguments = shlex.split(line)
        assert program == "textenv"
        assert main(arguments) == 0, line

    assert '"text": "The soup arrived cold and"' in capsys.readouterr().out
    for run in (Path("runs/cheerful"), Path("runs/grpo")):
        measures = json.loads((run / "eval.json").read_text(encoding="utf-8"))["after"]
        assert {"score", "scores/variety", "scores/positive", "kl"} <= measures.keys()
        assert "The coffee was expensive and" in (run / "report.html").read_text(encoding="utf-8")
    # One rollout from the first command, and one from its `--resume`.
    assert len(Path("runs/cheerful/progress.jsonl").read_text(encoding="utf-8").splitlines()) == 2
    assert Path("comparison.html").is_file()
    transformers.AutoModelForCausalLM.from_pretrained("runs/cheerful/model")


@pages_with("yaml")
def test_yaml_samples_are_valid_settings(page, readers_folder, parsed):
    save_files(page)
    for text in blocks(page, "yaml"):
        Path("sample.yaml").write_text(text, encoding="utf-8")
        command = "sft" if "command: sft" in text else "train"
        task = ["--env.id", "TextGen-Reviews-v0"] if "judge:" in text else []
        assert main([command, "sample.yaml", "--out", "run", *task]) == 0
    assert len(parsed) == len(blocks(page, "yaml"))


@pytest.fixture
def parsed(monkeypatch):
    """Commands stop once their settings are read."""
    seen = []
    monkeypatch.setattr(train, "Builder", nullcontext)  # It loads the tokenizer and the scorers.
    for command in (train, supervised):
        monkeypatch.setattr(command, "_train", lambda *settings: seen.append(settings))
    return seen


@pytest.mark.slow
def test_training_commands_have_valid_settings(tmp_path, monkeypatch, parsed):
    texts = [page.read_text(encoding="utf-8") for page in PAGES if page != TUTORIAL]
    text = "\n".join(texts).replace("\\\n", " ")
    commands = re.findall(r"textenv ((?:train|sft|train-reward) [^`\n]*--out [^`\n]*)", text)
    commands = [line for line in commands if not re.search(r"RECIPE|--algo NAME|FILE|\.\.\.", line)]
    monkeypatch.chdir(tmp_path)
    save_files(DOCS / "guides/turns.md")
    Path("examples").symlink_to(ROOT / "examples")
    for index, line in enumerate(commands):
        assert main([*shlex.split(line, comments=True), "--out", f"run{index}"]) == 0, line
    assert len(parsed) == len(commands) > 20


@each_of(PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    for target, anchor in links(page):
        assert target.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in anchors, target


def test_the_index_lists_every_page():
    index = DOCS / "index.md"
    listed = {target for target, _ in links(index)}
    assert set(DOCS.glob("**/*.md")) - listed == {index}
