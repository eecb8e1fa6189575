"""The arithmetic of the updates, as pure functions. Tensors are [episodes, tokens] unless said otherwise."""

import torch


def gae(
    rewards: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor,
    final_values: torch.Tensor,
    gamma: float,
    gae_lambda: float,
) -> torch.Tensor:
    """Generalised advantage estimates. `final_values` [episodes] follow each episode's last token."""
    advantages = torch.zeros_like(rewards)
    next_value, next_advantage = final_values, torch.zeros_like(final_values)
    for step in reversed(range(rewards.shape[1])):
        real = mask[:, step]
        error = rewards[:, step] + gamma * next_value - values[:, step]
        next_advantage = torch.where(real, error + gamma * gae_lambda * next_advantage, next_advantage)
        next_value = torch.where(real, values[:, step], next_value)
        advantages[:, step] = next_advantage * real
    return advantages


def standardized(values: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Zero mean and unit variance over the masked entries. A lone entry has no spread, and stays."""
    real = values[mask]
    if len(real) < 2:
        return values
    return (values - real.mean()) / (real.var(correction=0) + 1e-6).sqrt() * mask


def log_ratio(log_probs: torch.Tensor, old_log_probs: torch.Tensor) -> torch.Tensor:
    # Bounded before `exp`: an overflow that is clipped afterwards still makes the gradient NaN.
    return (log_probs - old_log_probs).clamp(-20, 20)


def clipped_surrogate(ratio: torch.Tensor, advantages: torch.Tensor, low: float, high: float) -> torch.Tensor:
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages)


def token_mean_weights(mask: torch.Tensor) -> torch.Tensor:
    return mask / mask.sum().clamp(min=1)
