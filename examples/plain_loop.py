"""REINFORCE with a KL penalty, in torch and transformers alone. The env needs no framework, with turns too."""

import copy

import gymnasium as gym
import numpy as np
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel


def log_probs(model: PreTrainedModel, observation: dict[str, np.ndarray]) -> torch.Tensor:
    """After each column that any row uses: [rows, columns, vocabulary]."""
    used = observation["attention_mask"].any(0)
    ids, mask = (torch.as_tensor(observation[key][:, used]) for key in ("input_ids", "attention_mask"))
    # Prompts are left-padded, so positions must be counted from the mask.
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    return model(input_ids=ids, attention_mask=mask, position_ids=positions).logits.log_softmax(-1)


def next_log_probs(model: PreTrainedModel, observation: dict[str, np.ndarray]) -> torch.Tensor:
    """After each row's last token: [rows, vocabulary]."""
    mask = observation["attention_mask"]
    last = mask[:, mask.any(0)].cumsum(1).argmax(1)
    return log_probs(model, observation)[range(len(last)), last]


def train(
    model: PreTrainedModel, envs: gym.vector.VectorEnv, iterations: int, rate: float, kl_coef: float
) -> list[float]:
    """Returns each iteration's mean score."""
    reference = copy.deepcopy(model.eval())  # In eval mode: no dropout.
    optimizer = torch.optim.Adam(model.parameters(), lr=rate)
    history = []
    for iteration in range(iterations):
        # In lockstep every row ends on the same step, and the scorer is called once.
        observation, _ = envs.reset(seed=iteration, options={"lockstep": True})
        prompt_mask, ended = observation["attention_mask"], False
        scores = np.zeros(envs.num_envs)
        while not ended:
            with torch.no_grad():
                actions = torch.multinomial(next_log_probs(model, observation).exp(), 1)[:, 0]
            observation, rewards, terminated, truncated, _ = envs.step(actions.numpy())
            scores += rewards
            ended = (terminated | truncated).all()

        used = observation["attention_mask"].any(0)
        tokens = torch.as_tensor(observation["input_ids"][:, used])[:, 1:, None]
        # An env of turns writes tokens too, and marks the model's own.
        is_action = observation.get("is_action", observation["attention_mask"] - prompt_mask)
        generated = torch.as_tensor(is_action[:, used])[:, 1:]
        ours = (log_probs(model, observation)[:, :-1].gather(2, tokens)[..., 0] * generated).sum(1)
        with torch.no_grad():
            theirs = (log_probs(reference, observation)[:, :-1].gather(2, tokens)[..., 0] * generated).sum(1)
            returns = torch.as_tensor(scores) - kl_coef * (ours - theirs)

        optimizer.zero_grad()
        (-(returns - returns.mean()) * ours).mean().backward()
        optimizer.step()
        history.append(float(scores.mean()))
        print(f"iteration {iteration}: score {history[-1]:.3f}")
    return history


if __name__ == "__main__":
    torch.manual_seed(0)
    name = "distilbert/distilgpt2"
    envs = gym.make_vec("textenv:TextGen-Toxicity-v0", num_envs=16, tokenizer=name, max_new_tokens=4)
    train(AutoModelForCausalLM.from_pretrained(name), envs, iterations=20, rate=5e-5, kl_coef=0.02)
