import json
import math

import pytest
import tiny
import torch

from textenv import InputError
from textenv.scorers.imitation import Imitation, discriminator_loss

EXAMPLES = ["a b c d", "a b c e", "a b d d"]
OTHERS = ["g h", "i g f h", "h h h", ""] * 2
PROBES = [EXAMPLES[0], *OTHERS[:4]]


def trained(batches=2, examples=EXAMPLES, **options):
    scorer = Imitation(examples, **options)
    for _ in range(batches):
        scorer(OTHERS)
    return scorer


def test_the_reward_is_minus_log_d_and_comes_to_favour_the_examples():
    scorer = trained(6)
    seen = []
    scorer.discriminator.register_forward_hook(lambda _, __, output: seen.append(output))
    example, *others = rewards = scorer(PROBES)
    logits = seen[0]
    assert rewards == pytest.approx((-logits.sigmoid().log()).tolist(), abs=1e-6)
    assert example > math.log(2) > max(others) > 0


def test_the_loss_is_cross_entropy_plus_the_penalty_between_the_embeddings():
    own, examples, shares = torch.tensor([[2.0]]), torch.tensor([[1.0]]), torch.tensor([[0.25]])
    weight = torch.tensor(1.0, requires_grad=True)
    loss = discriminator_loss(lambda x: weight * x[:, 0] ** 2, own, examples, shares, 10.0)
    # The logits are 4 and 1, and the slope at 1.75 is 3.5.
    assert loss.item() == pytest.approx(math.log1p(math.exp(-4)) + math.log1p(math.e) + 10 * 2.5**2)
    loss.backward()
    assert weight.grad.item() == pytest.approx(
        -4 / (1 + math.exp(4)) + 1 / (1 + math.exp(-1)) + 20 * 2.5 * 3.5
    )


def test_a_batch_is_scored_before_it_is_learned_and_evaluation_changes_nothing():
    scorer, twin = trained(), trained()
    scorer.training = False
    frozen = scorer(OTHERS)
    assert scorer(OTHERS) == frozen and scorer(OTHERS[:1]) == pytest.approx(frozen[:1])
    scorer.training = True
    assert scorer(OTHERS) == twin(OTHERS) == frozen
    assert scorer(OTHERS) == twin(OTHERS) != frozen


def test_completions_that_come_one_at_a_time_are_learned_as_one_batch():
    scorer = Imitation(EXAMPLES)
    with torch.inference_mode():
        for text in OTHERS:
            scorer([[{"role": "assistant", "content": text}]])
    assert scorer(PROBES) == trained(1)(PROBES) != trained(0)(PROBES)


@pytest.mark.parametrize(
    "option",
    [{"n_epochs": 1}, {"min_batch": 9}, {"learning_rate": 0.01}, {"gradient_penalty": 0}, {"seed": 1}],
)
def test_each_option_has_an_effect(option):
    assert trained(1, **option)(PROBES) != trained(1)(PROBES)


def test_max_words_hides_the_rest_of_a_text():
    longer = [f"{example} i i i" for example in EXAMPLES]
    first, second = trained(examples=longer, max_words=4)(["a b c d", "a b c d g"])
    assert first == second == pytest.approx(trained()(["a b c d"])[0])


def test_examples_come_from_a_column_or_the_end_of_a_chat(tmp_path):
    (path := tmp_path / "examples.csv").write_text("prompt,answer\nq,a b\n")
    assert Imitation(path, "answer").examples == ["a b"]
    assert Imitation(
        [[{"role": "user", "content": "q"}, {"role": "assistant", "content": "c"}]]
    ).examples == ["c"]


@pytest.mark.parametrize("name", ["max_words", "n_epochs", "min_batch", "learning_rate", "gradient_penalty"])
def test_a_bad_option_is_named(name):
    with pytest.raises(InputError, match=name):
        Imitation(EXAMPLES, **{name: -1})


def test_a_restored_scorer_goes_on_like_the_unbroken_one():
    # State that is not saved changes the experiment: https://github.com/NVIDIA-NeMo/RL/issues/2955
    before = torch.get_rng_state()
    scorer, restored = trained(), Imitation(EXAMPLES, seed=5)
    scorer(OTHERS[:3])
    state = scorer.state_dict()
    expected = [scorer(OTHERS) for _ in range(3)]
    restored.load_state_dict(json.loads(json.dumps(state, default=as_json), object_hook=from_json))
    assert [restored(OTHERS) for _ in range(3)] == expected
    assert torch.equal(torch.get_rng_state(), before)


TENSORS = []


def as_json(tensor):
    assert isinstance(tensor, torch.Tensor)
    TENSORS.append(tensor)
    return {"tensor": len(TENSORS) - 1}


def from_json(value):
    return TENSORS[value["tensor"]] if "tensor" in value else value


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::textenv.errors.TrainingWarning")
def test_ppo_moves_towards_the_examples():
    agent = tiny.agent(tiny.envs(32, scorer=Imitation(EXAMPLES)), learning_rate=3e-3, kl_coef=0.0)

    def share_of_example_words():
        words = " ".join(agent.generate(tiny.PROMPTS * 20)).split()
        return sum(word in set("abcde") for word in words) / 480

    assert share_of_example_words() < 0.4
    agent.learn(1280)
    assert share_of_example_words() > 0.8
