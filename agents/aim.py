"""What an algorithm's `aim` is given, to say which policy it is meant to reach."""

from dataclasses import dataclass

import torch

# Groups that `AllEpisodes.groups` draws around each episode.
DRAWS = 512


@dataclass(frozen=True)
class AllEpisodes:
    """Every episode that a small task can have, under one policy. Tensors are [episodes, tokens], as in a `Rollout`.

    :param rewards: without the KL penalty
    :param chances: [episodes]; those of one prompt add up to 1
    :param prompts: [episodes]; the number of each one's prompt
    :param capped: [episodes]; whether the token budget cut it, or one of its turns, short
    :param skip_chances: [episodes]; how often the scorer gives it no score
    :param turns: the number of each token's turn, from 0
    :param segments: the number of each token's segment, from 0
    """

    tokens: torch.Tensor
    mask: torch.Tensor
    rewards: torch.Tensor
    log_probs: torch.Tensor
    reference_log_probs: torch.Tensor
    chances: torch.Tensor
    prompts: torch.Tensor
    capped: torch.Tensor
    skip_chances: torch.Tensor
    turns: torch.Tensor
    segments: torch.Tensor
    kl_coef: float

    @property
    def kl_rewards(self) -> torch.Tensor:
        """Each token's KL penalty."""
        return -self.kl_coef * (self.log_probs - self.reference_log_probs)

    @property
    def returns(self) -> torch.Tensor:
        """Each episode's reward less its KL penalty: [episodes, 1]. As an advantage, it leads to the optimum."""
        return (self.rewards + self.kl_rewards).sum(1, keepdim=True)

    def centered(self, values: torch.Tensor) -> torch.Tensor:
        """Returns `values` less their expectation on the same prompt."""
        return values - self._same_prompt_chances() @ values

    def groups(self, values: torch.Tensor, size: int) -> torch.Tensor:
        """Draws groups around each of `values` [episodes]: [episodes, draws, size], with its own value first.

        A member that the scorer skipped is NaN.
        """
        generator = torch.Generator().manual_seed(0)
        engine = torch.quasirandom.SobolEngine(size - 1, scramble=True, seed=0)
        order = values.argsort()
        bounds = self._same_prompt_chances()[:, order].cumsum(1)[:, :-1].contiguous()
        draws = engine.draw(DRAWS).flatten().repeat(len(values), 1)
        others = values[order][torch.searchsorted(bounds, draws)]
        others[torch.rand(draws.shape[1], generator=generator) < self.skip_chances[:, None]] = torch.nan
        return torch.cat([values[:, None, None].expand(-1, DRAWS, 1), others.unflatten(1, (DRAWS, -1))], 2)

    def _same_prompt_chances(self) -> torch.Tensor:
        return (self.prompts[:, None] == self.prompts) * self.chances
