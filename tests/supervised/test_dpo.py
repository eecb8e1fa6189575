"""DPO against TRL's trainer, against known odds, and against plain forward passes."""

import copy
import itertools
import math

import pytest
import tiny
import torch
import transformers as tf
from stable_baselines3.common.logger import KVWriter, Logger

from textenv import InputError
from textenv.core import Transcript
from textenv.supervised import DPO

PAIRS = [
    {"prompt": f"{prompt} ", "chosen": "a " * (1 + row % 3) + "b", "rejected": ["c", "a d e"][row % 2]}
    for row, prompt in enumerate(tiny.PROMPTS)
]
CHATS = [
    {
        "prompt": [{"role": "user", "content": row["prompt"]}],
        **{side: [{"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")},
    }
    for row in PAIRS
]
SETTINGS = {"learning_rate": 1e-2, "test_share": 0, "seed": 0, "device": "cpu"}


def tokenizer():
    made = tiny.tokenizer()
    made.chat_template = made.chat_template.replace("<turn>", "<eos>")
    return made


def dpo(data=PAIRS, model=None, **options):
    return DPO(model or tiny.model("llama"), data, tokenizer=tokenizer(), **SETTINGS | options)


def logged(trainer):
    rows = []

    class Rows(KVWriter):
        def write(self, values, *_):
            rows.append(dict(values))

    trainer.logger = Logger(None, [Rows()])
    return rows


def words(ids):
    return " ".join(tiny.WORDS[token] for token in ids)


def sides(trainer):
    [pair] = trainer.examples
    return [[(words(turn.prompt), words(turn.completion)) for turn in side] for side in pair[:2]]


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "micro_batch_size"), [(PAIRS, None), (CHATS, 4)])
def test_the_loss_and_its_gradient_are_trls(rows, micro_batch_size, tmp_path):
    import trl
    from datasets import Dataset

    ours = dpo(rows, beta=0.3, max_grad_norm=1e9, micro_batch_size=micro_batch_size)
    model = ours.learn().network.model  # One step takes it away from the reference.
    config = trl.DPOConfig(tmp_path, beta=0.3, use_cpu=True, bf16=False, activation_checkpointing=False)
    theirs = trl.DPOTrainer(
        copy.deepcopy(model),
        tiny.model("llama"),
        config,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer(),
    )
    loss = theirs.compute_loss(theirs.model, theirs.data_collator(list(theirs.train_dataset)))
    loss.backward()

    gradients, log = [], logged(ours)
    ours.optimizer.step = lambda: gradients.extend(weight.grad.clone() for weight in model.parameters())
    ours.learn()
    assert log[0]["train/loss"] == pytest.approx(loss.item(), abs=1e-6)
    assert abs(loss.item() - math.log(2)) > 0.1
    expected = [weight.grad for weight in theirs.model.parameters()]
    torch.testing.assert_close(gradients, expected, atol=1e-6, rtol=1e-4)


@pytest.mark.slow
def test_beta_times_the_margin_ends_at_the_log_of_the_odds():
    answers = ("c", "d e")
    wins = {"a ": (3, 1), "b ": (2, 5)}
    rows = [
        {"prompt": prompt, "chosen": answers[side], "rejected": answers[1 - side]}
        for prompt, counts in wins.items()
        for side in (0, 1)
        for _ in range(counts[side])
    ]
    settings = {"n_epochs": 100, "batch_size": 11, "learning_rate": 2e-3, "schedule": {"decay": "linear"}}
    trained = dpo(rows, beta=0.5, **settings).learn().network.model
    start = tiny.model("llama")

    def gain(prompt, answer):
        episode = Transcript.of(tokenizer().encode(prompt), [*tokenizer().encode(answer), tiny.EOS])
        return (tiny.plain_log_probs(trained, episode) - tiny.plain_log_probs(start, episode)).sum().item()

    for prompt, (first, second) in wins.items():
        margin = gain(prompt, answers[0]) - gain(prompt, answers[1])
        assert 0.5 * margin == pytest.approx(math.log(first / second), abs=0.01)


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_the_logged_measures_are_those_of_the_export(family, tmp_path):
    trainer = dpo(model=tiny.model(family), test_share=0.3, n_epochs=2, batch_size=2, lora={"rank": 2})
    assert trainer.evaluate()["accuracy"]["mean"] == 0.5
    log = logged(trainer)
    trainer.learn().export(tmp_path)
    assert ["eval/margin" in row for row in log] == [False, True, False, True]

    def log_probs(model):
        sums = [[tiny.plain_log_probs(model, turn).sum() for [turn] in pair[:2]] for pair in trainer.held_out]
        return torch.tensor(sums)

    auto = tf.AutoModelForSeq2SeqLM if family == "t5" else tf.AutoModelForCausalLM
    with torch.no_grad():
        after, before = log_probs(auto.from_pretrained(tmp_path)), log_probs(tiny.model(family))
    margins = (after - before) @ torch.tensor([1.0, -1.0])
    expected = {"margin": margins, "accuracy": (margins > 0).float(), "chosen_log_prob": after[:, 0]}
    for name, values in expected.items():
        assert log[-1][f"eval/{name}"] == pytest.approx(values.mean().item(), abs=1e-4)


def test_a_prompt_is_read_once_a_pass_and_the_reference_once_a_run(tmp_path):
    def counted():
        trainer, read = dpo([{"prompt": "a b c d e ", "chosen": "f", "rejected": "g h"}], n_epochs=3), []
        trainer.network.embeddings.register_forward_pre_hook(lambda _, ids: read.append(ids[0].numel()))
        return trainer, read

    first, read = counted()
    first.learn(should_stop=lambda: first.steps == 2).save(tmp_path / "stopped")
    assert read == [8] * 3
    resumed, read = counted()
    resumed.restore(tmp_path / "stopped").learn()
    assert read == [8]


@pytest.mark.parametrize("new_data", [False, True])
def test_a_restored_trainer_keeps_the_starting_model_as_its_reference(new_data, tmp_path):
    options = {"n_epochs": 2, "batch_size": 2, "test_share": 0.3}
    counter = itertools.count(1)
    dpo(**options).learn(should_stop=lambda: next(counter) == 1).save(tmp_path / "stopped")
    resumed = dpo(**options).restore(tmp_path / "stopped", new_data).learn()
    unbroken = dpo(**options).learn()
    assert all(map(torch.equal, resumed.network.parameters(), unbroken.network.parameters()))
    assert resumed.evaluate() == unbroken.evaluate()


def test_both_answers_of_a_long_pair_follow_the_same_prompt():
    trainer = dpo([{"prompt": "a b c d e f ", "chosen": "g", "rejected": "h h h h h"}], max_tokens=8)
    assert sides(trainer) == [[("c d e f", "g <eos>")], [("c d e f", "h h h h")]]
    alike = {"prompt": "a ", "chosen": "b b b c", "rejected": "b b b d"}
    assert "left out 1" in dpo([alike, PAIRS[0]], max_tokens=4).data_summary
    with pytest.raises(InputError, match="max_tokens"):
        dpo([alike], max_tokens=4)


@pytest.mark.parametrize(
    ("rejected", "expected"),
    [
        ("a b", [[("a", "b c <eos>")], [("a", "b <eos>")]]),
        ("d", [[("<bos>", "a b c <eos>")], [("<bos>", "d <eos>")]]),
    ],
)
def test_texts_with_no_prompt_follow_the_start_that_they_share(rejected, expected):
    assert sides(dpo([{"chosen": "a b c", "rejected": rejected}])) == expected


def test_a_tools_result_is_read_but_not_scored():
    call = {"role": "assistant", "content": "b", "tool_calls": [{"function": {"name": "b", "arguments": {}}}]}
    chosen = [call, {"role": "tool", "content": "c"}, {"role": "assistant", "content": "d"}]
    [(_, called), (context, answered)], _ = sides(dpo([CHATS[0] | {"chosen": chosen}]))
    assert (called, answered) == ("b <eos>", "d <eos>")
    assert context.endswith("c <eos> assistant")
