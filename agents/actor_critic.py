"""Policy gradients with a learned value function and generalised advantage estimation."""

from dataclasses import dataclass
from typing import Any

import torch

from textenv.agents import losses
from textenv.agents.policy import ValueHead
from textenv.agents.policy_gradient import Outputs, PolicyGradient
from textenv.agents.rollout import Rollout
from textenv.errors import require
from textenv.lm.loading import ModelSource
from textenv.options import as_group


@dataclass(frozen=True)
class Critic:
    """The value function: a head on the policy's last hidden state.

    :param head_learning_rate: about how far the head can move a value in one step
    """

    head_learning_rate: float = 0.02

    def __post_init__(self) -> None:
        require(self.head_learning_rate >= 0, "critic.head_learning_rate must be at least 0.")


class ActorCritic(PolicyGradient):
    """Adds a critic.

    :param gamma: discount for each token
    :param gae_lambda: 1 trusts only the rewards, 0 only the critic
    :param vf_coef: weight of the value loss
    :param normalize_advantage: standardise advantages within each minibatch
    :param critic: the value function
    """

    def __init__(
        self,
        model: ModelSource,
        env: Any,
        *,
        gamma: float = 1.0,
        gae_lambda: float = 0.95,
        vf_coef: float = 0.5,
        normalize_advantage: bool = True,
        critic: Critic = Critic(),
        **options: Any,
    ) -> None:
        for name, value in {"gamma": gamma, "gae_lambda": gae_lambda}.items():
            require(0 <= value <= 1, f"{name} must be from 0 to 1, not {value}.")
        require(vf_coef >= 0, f"vf_coef must be at least 0, not {vf_coef}.")
        self.gamma, self.gae_lambda, self.vf_coef = gamma, gae_lambda, vf_coef
        self.normalize_advantage, self.critic = normalize_advantage, as_group(Critic, critic)
        super().__init__(model, env, **options)

    def advantages(self, rollout: Rollout) -> torch.Tensor:
        return self._gae(rollout)

    def value_loss(self, batch: Rollout, now: Outputs) -> torch.Tensor:
        """Each token's weighted value loss: [episodes, tokens]."""
        loss = (now.values - batch.returns) ** 2
        self.record_tokens("train/value_loss", loss, batch.mask)
        return self.vf_coef * loss

    def _gae(self, rollout: Rollout) -> torch.Tensor:
        return losses.gae(
            rollout.rewards, rollout.values, rollout.mask, rollout.final_values, self.gamma, self.gae_lambda
        )

    def _returns(self, rollout: Rollout) -> torch.Tensor:
        # Not from `advantages`: a subclass that reshapes those must not move the critic's target.
        return self._gae(rollout) + rollout.values

    def _setup_model(self) -> None:
        super()._setup_model()
        self.policy.value_head = ValueHead(self.policy.lm.head.weight.shape[1]).to(self.device)

    def _parameter_groups(self) -> list[dict[str, Any]]:
        head = list(self.policy.get_submodule("value_head").parameters())
        return [*super()._parameter_groups(), {"params": head, "fixed_rate": self.critic.head_learning_rate}]

    def _prepare(self, batch: Rollout) -> Rollout:
        if not self.normalize_advantage:
            return batch
        return batch.replace(advantages=losses.standardized(batch.advantages, batch.mask))

    def _record_update(self, rollout: Rollout) -> None:
        super()._record_update(rollout)
        returns, values = rollout.returns[rollout.mask], rollout.values[rollout.mask]
        if len(returns) > 1 and returns.var() > 0:
            self.logger.record(
                "train/explained_variance", (1 - (returns - values).var() / returns.var()).item()
            )
