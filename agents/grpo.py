"""Group Relative Policy Optimization (Shao et al., 2024), with the variants of Dr. GRPO, DAPO, GSPO and CISPO."""

from typing import Literal

import torch

from textenv.agents import losses
from textenv.agents.aim import AllEpisodes
from textenv.agents.groups import GroupPolicyGradient
from textenv.agents.policy_gradient import Outputs, zero_without_advantage
from textenv.config.options import option
from textenv.rollouts.rollout import Rollout

LossType = Literal["grpo", "dapo", "dr_grpo", "cispo"]
Ratio = Literal["token", "sequence"]


class GRPO(GroupPolicyGradient):
    """An episode's advantage is its reward against its group's. The KL term is added unscaled.

    :param scale_rewards: divide by the group's standard deviation. Dr. GRPO does not.
    :param loss_type: what the loss is averaged over: "grpo" each episode's own tokens, then episodes;
        "dapo" all tokens of the minibatch; "dr_grpo" the token budget. "cispo" averages as "dapo" does, and
        weights each token by its ratio, capped at 1 + clip_range_high, instead of clipping it.
    :param ratio: "sequence" gives every token the geometric mean of its episode's ratios, as in GSPO
    """

    scale_rewards: bool = option(True)
    loss_type: LossType = option("grpo")
    ratio: Ratio = option("token")

    def advantages(self, rollout: Rollout) -> torch.Tensor:
        counted = self._counted(rollout)
        task = losses.group_centered(rollout.task_returns, counted)
        if self.scale_rewards:
            std = losses.group_std(rollout.task_returns, counted)
            task = torch.where(std > 0, task / std, 0.0)
        return task[:, None] + losses.group_centered(losses.returns_to_go(rollout.kl_rewards), counted)

    @zero_without_advantage
    def loss(self, batch: Rollout, now: Outputs) -> torch.Tensor:
        if self.ratio == "sequence":
            now = now._replace(ratio=losses.sequence_ratio(now.ratio, batch.mask))
        if self.loss_type != "cispo":
            return super().loss(batch, now)
        cap = 1 + (self.clip_range_high or self.clip_range)
        loss = losses.cispo(now.ratio, now.log_probs, batch.advantages, cap)
        self.record_tokens("train/policy_gradient_loss", loss, batch.mask)
        self.record_tokens("train/clip_fraction", now.ratio > cap, batch.mask)
        return loss

    def aim(self, episodes: AllEpisodes) -> torch.Tensor:
        """Scaling divides by the spread of a small group, and the "grpo" loss by an episode's length."""
        task = episodes.centered(episodes.rewards.sum(1))
        if self.scale_rewards:
            groups = episodes.groups(episodes.rewards.sum(1), self.group_size)
            others = groups.isfinite().sum(2) - 1
            centered = (groups - groups.nanmean(2, keepdim=True)).nan_to_num()
            std = (centered.square().sum(2) / others.clamp(min=1)).sqrt()
            # An episode is part of its own baseline, which shrinks the KL term by this divisor.
            task = torch.where(std > 1e-6, centered[:, :, 0] / std, 0).mean(1) / (others / (others + 1)).mean(
                1
            )
        advantages = task[:, None] + episodes.centered(losses.returns_to_go(episodes.kl_rewards))
        return advantages / episodes.mask.sum(1, keepdim=True) if self.loss_type == "grpo" else advantages

    def token_weights(self, batch: Rollout) -> torch.Tensor:
        if self.loss_type == "grpo":
            return losses.episode_mean_weights(batch.mask)
        if self.loss_type == "dr_grpo":
            return losses.budget_weights(batch.mask, self.policy.rules.max_actions)
        return losses.token_mean_weights(batch.mask)
