"""The arithmetic of the updates, as pure functions. Tensors are [episodes, tokens] unless said otherwise."""

import math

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
    count = mask.sum()
    centered = (values - (values * mask).sum() / count.clamp(min=1)) * mask
    variance = centered.square().sum() / count.clamp(min=1)
    return torch.where(count < 2, values, centered / (variance + 1e-6).sqrt())


def log_ratio(log_probs: torch.Tensor, old_log_probs: torch.Tensor) -> torch.Tensor:
    # Bounded before `exp`: an overflow that is clipped afterwards still makes the gradient NaN.
    return (log_probs - old_log_probs).clamp(-20, 20)


def clipped_surrogate(ratio: torch.Tensor, advantages: torch.Tensor, low: float, high: float) -> torch.Tensor:
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages)


def sequence_ratio(ratio: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """GSPO's ratio: at every token, the geometric mean of its episode's ratios.

    Each token keeps its own gradient. With one advantage for each episode, the sum is GSPO's gradient, and
    advantages that differ by token, as the KL penalty's do, still reach their own token.
    """
    log_ratios = ratio.log()
    mean = (log_ratios * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)
    return (mean.detach() + log_ratios - log_ratios.detach()).exp()


def cispo(ratio: torch.Tensor, log_probs: torch.Tensor, advantages: torch.Tensor, cap: float) -> torch.Tensor:
    """The ratio is only a weight, so a token past the cap still has a gradient."""
    return -ratio.detach().clamp(max=cap) * advantages * log_probs


def divergence(student_logits: torch.Tensor, teacher_logits: torch.Tensor, kind: str) -> torch.Tensor:
    """[tokens, vocabulary] to [tokens]. `kind` is "reverse_kl", "forward_kl" or "jsd"."""
    student = student_logits.log_softmax(1)
    teacher = teacher_logits.log_softmax(1)
    if kind == "jsd":
        mixture = torch.logaddexp(student, teacher) - math.log(2)
        return (_kl(student, mixture) + _kl(teacher, mixture)) / 2
    return _kl(student, teacher) if kind == "reverse_kl" else _kl(teacher, student)


def _kl(log_probs: torch.Tensor, other_log_probs: torch.Tensor) -> torch.Tensor:
    return (log_probs.exp() * (log_probs - other_log_probs)).sum(1)


def value_errors(values: torch.Tensor, returns: torch.Tensor, huber_delta: float | None) -> torch.Tensor:
    if huber_delta is None:
        return (values - returns) ** 2
    return torch.nn.functional.huber_loss(values, returns, reduction="none", delta=huber_delta)


def token_mean_weights(mask: torch.Tensor) -> torch.Tensor:
    return mask / mask.sum().clamp(min=1)


def episode_mean_weights(mask: torch.Tensor) -> torch.Tensor:
    return mask / mask.sum(1, keepdim=True).clamp(min=1) / mask.any(1).sum().clamp(min=1)


def budget_weights(mask: torch.Tensor, max_new_tokens: int) -> torch.Tensor:
    """A divisor that does not depend on the lengths sampled, and so favours none."""
    return mask / (max_new_tokens * mask.any(1).sum().clamp(min=1))


def returns_to_go(rewards: torch.Tensor) -> torch.Tensor:
    return rewards.flip(1).cumsum(1).flip(1)


def group_centered(values: torch.Tensor, counted: torch.Tensor) -> torch.Tensor:
    """[episodes, ...] less their group's mean. `counted` [groups, size] marks the episodes that have a value."""
    groups = values.unflatten(0, counted.shape)
    counted = counted.view(*counted.shape, *[1] * (values.dim() - 1)).expand_as(groups)
    # Equal values become exactly 0, which their mean would not give.
    groups = (groups - groups.gather(1, counted.int().argmax(1, keepdim=True))) * counted
    means = groups.sum(1, keepdim=True) / counted.sum(1, keepdim=True).clamp(min=1)
    return ((groups - means) * counted).flatten(0, 1)


def group_std(returns: torch.Tensor, counted: torch.Tensor) -> torch.Tensor:
    """For each of [episodes], its group's standard deviation, or 0 where that is only rounding."""
    squares = group_centered(returns, counted).view_as(counted).square().sum(1)
    std = (squares / (counted.sum(1) - 1).clamp(min=1)).sqrt()
    rounding = 1e-6 * returns.view_as(counted).abs().amax(1) + 1e-12
    return torch.where(std > rounding, std, 0.0).repeat_interleave(counted.shape[1])


def quark_terms(logits: torch.Tensor, reference_logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """Negative log-likelihood, exact KL and entropy: [tokens, 3].

    `logits` have columns for the reward tokens, which `reference_logits` lack and the KL leaves out.
    """
    log_probs = logits.log_softmax(1)
    entropy = -(log_probs.exp() * log_probs).sum(1)
    ordinary = logits[:, : reference_logits.shape[1]].log_softmax(1)
    kl = _kl(ordinary, reference_logits.log_softmax(1))
    return torch.stack([-log_probs.gather(1, tokens[:, None])[:, 0], kl, entropy], dim=1)
