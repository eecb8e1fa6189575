"""An off-policy algorithm, with its own update loop, a replay buffer, and a second network with its own optimiser.

textenv check-algorithm examples/off_policy.py:SoftQ
"""

from typing import Any

import torch

from textenv.agents import Agent, Rollout
from textenv.config.options import option
from textenv.core.transcript import Transcript
from textenv.lm.log_probs import token_log_probs
from textenv.lm.model import LanguageModel


class SoftQ(Agent):
    """Soft Q-learning (Haarnoja et al., 2017), in which Q is V + kl_coef * log(policy / reference).

    At the optimum, each token's Q is its reward plus the next V, whichever policy sampled that token. So old
    episodes need no importance weights.

    :param kl_coef: reward lost for each nat from the starting model
    :param buffer_size: episodes that are kept, newest first
    :param gradient_steps: minibatches from the buffer after each rollout
    :param value_learning_rate: of the network that gives V
    """

    kl_coef: float = option(0.05, gt=0)
    buffer_size: int = option(2048, ge=1)
    gradient_steps: int = option(3, ge=1)
    value_learning_rate: float = option(1e-3, gt=0, frozen=True)

    checkpointed = ("buffer", "value_net", "value_optimizer")

    def __init__(self, model: Any, env: Any, **options: Any) -> None:
        super().__init__(model, env, **options)
        self.buffer: list[dict[str, Any]] = []
        # It reads the frozen reference's states, so what it has learned stays valid.
        self.value_net = torch.nn.Linear(self.policy.reference().head.weight.shape[1], 1, device=self.device)
        for weight in self.value_net.parameters():
            torch.nn.init.zeros_(weight)
        self.value_optimizer = torch.optim.Adam(
            self.value_net.parameters(), self.value_learning_rate, (0.5, 0.999)
        )

    def train(self, rollout: Rollout) -> None:
        for episode in rollout.episodes:
            if not episode.skipped:
                segments = [[each.ids, each.actions] for each in episode.transcripts]
                self.buffer.append({"segments": segments, "rewards": episode.rewards})
        del self.buffer[: -self.buffer_size]
        for _ in range(self.gradient_steps if self.buffer else 0):
            self.learn_from(
                [self.buffer[row] for row in self.random.integers(len(self.buffer), size=self.batch_size)]
            )

    def learn_from(self, episodes: list[dict[str, Any]]) -> None:
        lengths = [len(each["rewards"]) for each in episodes]
        with torch.no_grad():
            states, reference_log_probs = self.read(self.policy.reference(), episodes)
            _, log_probs = self.read(self.policy.lm, episodes)
        values = self.value_net(states)[:, 0]
        next_values = [torch.cat([each[1:], each.new_zeros(1)]) for each in values.detach().split(lengths)]
        rewards = torch.tensor(
            [reward for each in episodes for reward in each["rewards"]], device=self.device
        )
        # What kl_coef * log(policy) should be, for Q to equal its target.
        wanted = rewards + torch.cat(next_values) - values + self.kl_coef * reference_log_probs

        value_loss = (self.kl_coef * log_probs - wanted).square().mean()
        self.value_optimizer.zero_grad()
        value_loss.backward()
        self.value_optimizer.step()
        self.logger.record_mean("train/value_loss", value_loss.item())

        def policy_loss(rows: list[int]) -> torch.Tensor:
            _, log_probs = self.read(self.policy.lm, [episodes[row] for row in rows])
            targets = wanted.detach().split(lengths)
            return (
                self.kl_coef * log_probs - torch.cat([targets[row] for row in rows])
            ).square().sum() / sum(lengths)

        self.optimize(len(episodes), policy_loss)

    def read(self, model: LanguageModel, episodes: list[dict[str, Any]]) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the state before each sampled token, and that token's log-prob, episode after episode."""
        texts = [
            Transcript(tuple(ids), tuple(actions)) for each in episodes for ids, actions in each["segments"]
        ]
        states = model.hidden(texts)
        return states, token_log_probs(model, states, texts, self.sampling.temperature)[0]
