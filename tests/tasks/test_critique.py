import json
import math

import gymnasium as gym
import pytest
import tiny
from tiny import EOS, A, B

from textenv import InputError, ScorerError
from textenv.cli import main
from textenv.scorers.writers import Declined, Endpoint, LocalModel
from textenv.tasks.alphabetize import word_lists
from textenv.tasks.critique import apply_edit, as_writer, editor_examples, warm_start

TOPIC = {"text": "a b c d\n\nQuestion: Which {x}?\n\nAnswer: e", "summary": ["x y z", "a b c"]}
SCRIPT = {"text": "Goal: g Steps: 1. a 2. b 3. c", "summary": "Remove 2"}


class TaskModel:
    identity = "test"

    def __init__(self, answer="a b c"):
        self.answer, self.calls = answer, []

    def __call__(self, prompts, max_new_tokens):
        self.calls.append(prompts)
        self.budget = max_new_tokens
        return [self.answer] * len(prompts)


def options(changes):
    return {"tokenizer": tiny.tokenizer(), "prompts": [TOPIC], "task_model": TaskModel()} | changes


def make(**changes):
    return gym.make("TextGen-Critique-v0", **options(changes))


def last_info(env, **reset):
    return tiny.play(env, [A, B, EOS], **reset)[4]


def test_topics_asks_again_with_the_critique_and_pays_rouge_of_the_revision():
    model = TaskModel(" a b\nc\n\n---\n\nAnother passage")
    info = last_info(make(task_model=model, max_revision_tokens=7))
    ((prompt,),) = model.calls
    assert prompt.endswith(f"\n\n---\n\n{TOPIC['text']}\n\nQuestion: Which {{x}}? a b\n\nAnswer:")
    assert prompt.startswith("Each question is asked twice") and model.budget == 7
    assert (info["completion"], info["score"]) == ("a b", 1)
    assert info["scores"] == {"rouge": 1, "draft_rouge": 0, "grounding": pytest.approx(2 / 3)}


def test_a_revision_that_the_server_declines_is_not_held_against_the_critic():
    env = make(task_model=TaskModel(Declined()))
    assert math.isnan(last_info(env)["score"])
    [[only]] = env.task.refine(lambda prompts: ["a"])
    assert only.draft == "e"


def test_weights_give_the_papers_variants():
    rows = [TOPIC | {"summary": "e"}]
    assert last_info(make(prompts=rows, scorer_weights={"draft_rouge": -1}))["score"] == pytest.approx(-2 / 3)
    assert last_info(make(scorer_weights={"grounding": 0.3}))["score"] == pytest.approx(1.2)


def test_interscript_reads_the_papers_file_and_pays_rouge_of_the_command(tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps(SCRIPT | {"text": f"Critique: {SCRIPT['text']}"}))
    model = TaskModel(" Remove 3\nGoal: more")
    env = make(domain="interscript", prompts=tmp_path / "rows.jsonl", task_model=model)
    assert env.reset()[1] == {"prompt": "critique: Goal: g\nSteps: 1. a 2. b 3. c"}
    assert last_info(env)["score"] == pytest.approx(1 / 3)
    assert model.calls[0][0].endswith("---\n\nGoal: g\nSteps: 1. a 2. b 3. c\nFeedback: a b\nEdit:")


def test_a_scorer_gets_the_revision_with_the_critique_and_the_draft_beside_it(tmp_path):
    seen = []

    def scorer(completions, feedback, draft, input, level):
        seen.append((completions, feedback, draft, input, level))
        return [2]

    (tmp_path / "mine.csv").write_text("prompt,draft,level\nSay it,x Draft: y,hard\n")
    env = make(domain="plain", prompts=tmp_path / "mine.csv", scorer=scorer)
    assert last_info(env)["score"] == 2
    assert seen == [(["a b c"], ["a b"], ["x Draft: y"], ["Say it"], ["hard"])]


def test_a_prompt_can_be_set_through_reset():
    prompt = {"prompt": "p Question: q Answer: r", "summary": "a b c"}
    assert last_info(make(prompts=[TOPIC | {"summary": "z"}]), options={"prompt": prompt})["score"] == 1


def test_a_batch_is_one_call_and_no_request_is_made_twice():
    model = TaskModel()
    envs = gym.make_vec("TextGen-Critique-v0", 3, **options({"task_model": model, "max_new_tokens": 1}))
    envs.reset()
    assert envs.step([A, B, A])[1].tolist() == [1, 1, 1]
    assert [len(call) for call in model.calls] == [2]


def test_the_cache_serves_a_later_run_with_the_same_prompt_only(tmp_path):
    first, second, cache = TaskModel(), TaskModel("z"), tmp_path / "cache.db"
    last_info(make(task_model=first, cache=cache))
    assert last_info(make(task_model=second, cache=cache))["score"] == 1 and not second.calls
    (tmp_path / "shots.txt").write_text("Mine {0}\n")
    assert last_info(make(task_model=second, cache=cache, few_shot=tmp_path / "shots.txt"))["score"] < 1
    assert second.calls[0][0].startswith("Mine {0}\n\n---\n\na b c d")


def test_an_empty_few_shot_file_gives_a_bare_request_and_a_critique_stays_on_its_line(tmp_path):
    (tmp_path / "none.txt").touch()
    model = TaskModel()
    task = make(domain="interscript", prompts=[SCRIPT], task_model=model, few_shot=tmp_path / "none.txt").task
    task.refine(lambda prompts: ["x\nEdit: y"])
    assert model.calls == [["Goal: g\nSteps: 1. a 2. b 3. c\nFeedback: x Edit: y\nEdit:"]]


def test_a_task_model_is_a_model_a_function_or_an_endpoint(tmp_path):
    folder = tiny.saved(tmp_path / "model", tiny.fixed_model([9.0 * (word == "a") for word in tiny.WORDS]))
    (tmp_path / "none.txt").touch()
    rows = [TOPIC | {"summary": "a a a"}]
    env = make(prompts=rows, task_model=folder, max_revision_tokens=3, few_shot=tmp_path / "none.txt")
    assert last_info(env)["score"] == 1
    local = as_writer({"model": folder, "batch_size": 2})
    assert isinstance(local, LocalModel) and local.batch_size == 2
    remote = as_writer({"url": "http://127.0.0.1:8000/v1", "model": "m", "chat": False})
    assert isinstance(remote, Endpoint) and not remote.chat
    assert as_writer("json:dumps") is json.dumps


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"prompts": ["a b"]}, "row 1: there is no `Answer:`.*'topics' reads"),
        ({"prompts": ["a Answer: b"]}, "row 1: there is no `Question:`"),
        ({"prompts": [TOPIC, {"text": TOPIC["text"]}]}, "row 2: the 'summary' or 'reference'"),
        ({"prompts": [TOPIC | {"summary": " "}]}, "row 1: the 'summary' or 'reference' must be"),
        ({"prompts": [TOPIC | {"draft": 3}]}, "the draft must be text"),
        ({"prompts": [[{"role": "user", "content": "a"}]]}, "not chat"),
        ({"prompts": ["Draft: b"], "domain": "plain"}, "no input"),
        ({"prompts": None, "domain": "plain"}, "no prompts of its own"),
        ({"domain": "topic"}, "Did you mean 'topics'"),
        ({"scorer": lambda completions, label: []}, "takes 'label'"),
        ({"scorer_weights": {"rogue": 1}}, "Did you mean 'rouge'"),
        ({"few_shot": "Some examples"}, "Some examples: no such file"),
        ({"max_revision_tokens": 0}, "max_revision_tokens"),
        ({"task_model": 3}, "task_model takes"),
        ({"task_model": "http://127.0.0.1:8000/v1"}, "url: URL, model: NAME"),
        ({"task_model": {"url": "http://127.0.0.1:8000/v1"}}, "needs its `model`"),
        ({"task_model": {"model": "m", "batchsize": 2}}, "Did you mean 'batch_size'"),
        ({"task_model": "missing.py:revise"}, "Cannot import 'missing.py:revise'"),
    ],
)
def test_bad_input_is_refused_when_the_env_is_made(changes, message):
    with pytest.raises(InputError, match=message):
        make(**changes)


@pytest.mark.parametrize("task_model", [lambda prompts: 1 / 0, lambda prompts: [], lambda prompts: [None]])
def test_a_failing_task_model_is_never_a_reward(task_model):
    # A failure counted as 0 would be trained on: https://github.com/huggingface/trl/pull/5902
    with pytest.raises(ScorerError, match="The task model failed"):
        last_info(make(task_model=task_model))


@pytest.mark.parametrize(
    ("command", "script"),
    [
        ("Insert 'it's 5.' before 1", "1. it's 5. 2. a 3. add 7. b 4. c"),
        ('insert "x" after 3.', "1. a 2. add 7. b 3. c 4. x"),
        ("Remove 2", "1. a 2. c"),
        ("Reorder 3 , 1", "1. c 2. add 7. b 3. a"),
        *[
            (bad, "1. a 2. add 7. b 3. c")
            for bad in ("Remove 0", "Remove 4", "Reorder 1 , 4", "Do better", "")
        ],
    ],
)
def test_an_edit_command_is_applied_to_the_steps(command, script):
    assert apply_edit("1. a 2. add 7. b 3. c", command) == script


def test_each_round_reads_the_draft_of_the_one_before():
    seen = []
    task = make(domain="interscript", prompts=[SCRIPT], task_model=TaskModel("Remove 1")).task
    (rounds,) = task.refine(lambda prompts: seen.extend(prompts) or ["x"], rounds=2)
    assert [(each.revision, each.draft) for each in rounds] == [
        ("Remove 1", "1. b 2. c"),
        ("Remove 1", "1. c"),
    ]
    assert seen == ["critique: Goal: g\nSteps: 1. a 2. b 3. c", "critique: Goal: g\nSteps: 1. b 2. c"]
    with pytest.raises(InputError, match="rounds"):
        task.refine(list, rounds=0)


@pytest.mark.filterwarnings("ignore::textenv.errors.TrainingWarning")
def test_an_agent_learns_the_critique_that_helps_and_refines_with_it():
    def obeys_b(prompts):
        return ["a b c" if prompt.endswith("? b\n\nAnswer:") else "e" for prompt in prompts]

    envs = gym.make_vec("TextGen-Critique-v0", 32, **options({"task_model": obeys_b, "max_new_tokens": 1}))
    agent = tiny.agent(envs, learning_rate=1e-2, kl_coef=0).learn(320)
    histories = envs.task.refine(agent.generate, prompts=[TOPIC] * 10)
    assert sum(rounds[0].draft == "a b c" for rounds in histories) >= 9


@pytest.mark.parametrize("domain", ["topics", "interscript"])
def test_the_default_examples_are_split_and_have_critiques(domain):
    train, test = (make(domain=domain, prompts=None, split=split).task.prompts for split in ("train", "test"))
    assert (len(train), len(test)) == (12, 4)
    rows = [{"prompt": case.text, "completion": case.fields["critique"]} for case in train]
    assert warm_start(domain=domain) == rows and warm_start(domain=domain, count=2) == rows[:2]
    if domain == "interscript":
        assert all(
            apply_edit(c.fields["draft"], c.fields["summary"]) != c.fields["draft"] for c in train + test
        )


def test_in_the_papers_warm_start_files_the_summary_is_the_critique():
    prompt = f"critique: {TOPIC['text']}"
    assert warm_start([TOPIC]) == [{"prompt": prompt, "completion": text} for text in TOPIC["summary"]]
    with pytest.raises(InputError, match="row 1: the critique in 'summary'"):
        warm_start([TOPIC["text"]])
    with pytest.raises(InputError, match="count must be from 1 to 1"):
        warm_start([TOPIC], count=2)


@pytest.mark.parametrize(("domain", "row"), [("topics", TOPIC), ("interscript", SCRIPT)])
def test_an_editor_is_trained_on_the_prompts_that_the_env_gives_it(domain, row):
    rows = [row | {"critique": "a\nb", "split": split} for split in ("train", "test")]
    model = TaskModel()
    last_info(make(domain=domain, prompts=rows, task_model=model, few_shot=""))
    [[prompt]] = model.calls
    revisions = row["summary"] if domain == "topics" else [row["summary"]]
    assert editor_examples(rows, domain) == [{"prompt": prompt, "completion": text} for text in revisions]


def test_an_editors_examples_need_a_critique_and_a_revision():
    with pytest.raises(InputError, match="row 1: the critique in 'critique' must be a text"):
        editor_examples([TOPIC])
    with pytest.raises(InputError, match="row 1: the revision in 'summary' must be a text"):
        editor_examples([{"text": TOPIC["text"], "critique": "a"}])


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["critique-topics", "critique-interscript", "alphabetize"])
def test_each_recipe_trains_with_a_task_model_from_the_users_file(recipe, tmp_path):
    (tmp_path / "mine.py").write_text("def revise(prompts):\n    return ['the 1 2 3'] * len(prompts)\n")
    flags = {
        "model": tiny.saved(tmp_path / "model", tiny.model("t5")),
        "env.task_model": f"{tmp_path}/mine.py:revise",
        "env.cache": tmp_path / "cache.db",
        "env.max_new_tokens": 21,
        "agent.n_envs": 2,
        "eval.n_prompts": 2,
        "total_timesteps": 1,
        "out": tmp_path / "run",
    }
    if recipe == "alphabetize":
        flags["prompts"] = json.dumps(word_lists(10))
    assert main(["train", recipe, *(f"--{name}={value}" for name, value in flags.items())]) == 0
    measures = json.loads((tmp_path / "run/eval.json").read_text())["after"]
    assert measures["scores/improvement" if recipe == "alphabetize" else "score"]["mean"] != 0
