"""Lists every episode of a game, with no env, and works out where an update would lead with unlimited samples."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from textenv.agents.aim import AllEpisodes
from textenv.checking.games import FORGET, WORDS, Game, History
from textenv.core.transcript import Transcript
from textenv.errors import require

Aim = Callable[[AllEpisodes], torch.Tensor]
LogProbs = Callable[[list[Transcript]], Sequence[np.ndarray]]
END = 0
# Stands for the log-prob of a token that a mask bars.
LEAST_LOG_PROB = -30.0


class _Step(NamedTuple):
    """One token. `luck` is the chance of what the game then did."""

    state: int
    token: int
    turn: int
    segment: int
    reward: float = 0.0
    luck: float = 1.0
    capped: bool = False


class Tree:
    """A policy is a table of log-probs here: [contexts, words].

    :param reference: gives the starting model's log-probs
    """

    def __init__(self, game: Game, reference: LogProbs, kl_coef: float) -> None:
        self._game = game
        self.kl_coef = kl_coef
        self._contexts: dict[Transcript, int] = {}
        prompts = list(game.skip_chances)
        episodes = [
            (number, steps)
            for number, prompt in enumerate(prompts)
            for steps in self._endings((prompt,), Transcript(_ids(prompt)), 0)
        ]
        steps = pad_sequence([torch.tensor(steps) for _, steps in episodes], batch_first=True)
        self._states, self._tokens, self._turns, self._segments = steps[:, :, :4].long().unbind(2)
        self._rewards, luck, capped = steps[:, :, 4:].unbind(2)
        self._mask = luck > 0
        self._luck = luck.where(self._mask, 1).prod(1)
        self._capped = capped.any(1)
        self._prompts = torch.tensor([number for number, _ in episodes])
        self._skip_chances = torch.tensor(list(game.skip_chances.values()))[self._prompts]
        self.reference = self.read(reference)

    def read(self, log_probs: LogProbs) -> torch.Tensor:
        """Returns the table of a model."""
        texts = [
            context.with_action(token) for context in self._contexts for token in range(len(self._game.words))
        ]
        table = torch.tensor([float(each[-1]) for each in log_probs(texts)])
        return table.view(-1, len(self._game.words)).clamp(min=LEAST_LOG_PROB)

    def episodes(self, policy: torch.Tensor) -> AllEpisodes:
        log_probs = self._along_episodes(policy)
        return AllEpisodes(
            tokens=self._tokens,
            mask=self._mask,
            rewards=self._rewards,
            log_probs=log_probs,
            reference_log_probs=self._along_episodes(self.reference),
            chances=log_probs.sum(1).exp() * self._luck,
            prompts=self._prompts,
            capped=self._capped,
            skip_chances=self._skip_chances,
            turns=self._turns,
            segments=self._segments,
            kl_coef=self.kl_coef,
        )

    def distance(self, policy: torch.Tensor, target: torch.Tensor) -> float:
        """Returns KL(policy || target) over whole episodes, in nats, averaged over the prompts."""
        divergences = (policy.exp() * (policy - target)).sum(1, keepdim=True).expand_as(policy)
        total = self.episodes(policy).chances @ self._along_episodes(divergences).sum(1)
        return total.clamp(min=0).item() / len(self._game.skip_chances)

    def worst_choice(self, policy: torch.Tensor, target: torch.Tensor) -> str:
        """Describes the choice in which `policy` differs most from `target`, weighted by how often it comes up."""
        visits = self._sums(self.episodes(policy).chances[:, None] * self._mask).sum(1, keepdim=True)
        state, token = divmod(int((visits * (policy.exp() - target.exp()).abs()).argmax()), policy.shape[1])
        context = " ".join(WORDS[each] for each in list(self._contexts)[state].ids)
        ours, wanted = policy[state, token].exp(), target[state, token].exp()
        return (
            f'After "{context}" it writes "{WORDS[token]}" {ours:.0%} of the time, and should {wanted:.0%}.'
        )

    def fixed_point(self, aim: Aim, policy: torch.Tensor) -> torch.Tensor:
        """Follows the natural gradient from `policy`, until in each context all tokens expect the same advantage."""
        rate, previous = 1 / self.kl_coef, torch.zeros_like(policy)
        for _ in range(200):
            episodes = self.episodes(policy)
            weights = episodes.chances[:, None].double() * self._mask
            advantages = aim(episodes)
            shapes = (self._mask.shape, (len(self._mask), 1))
            require(
                getattr(advantages, "shape", ()) in shapes,
                "aim() must return [episodes, tokens] or [episodes, 1].",
            )
            expected = self._sums(weights * advantages.where(self._mask, 0)) / self._sums(weights).clamp(
                min=1e-300
            )
            require(expected.isfinite().all(), "aim() returned an advantage that is not finite.")
            gradient = (expected - (policy.exp() * expected).sum(1, keepdim=True)).float()
            # An aim may have any scale, so the rate falls after an overshoot, and otherwise grows.
            rate *= 0.5 if (gradient * previous).sum() < 0 else 1.2
            previous = (rate * gradient).clamp(-1, 1)
            policy = (policy + previous).log_softmax(1).clamp(min=-12)
            if previous.abs().max() < 1e-3:
                break
        return policy

    def _along_episodes(self, table: torch.Tensor) -> torch.Tensor:
        return table[self._states, self._tokens] * self._mask

    def _sums(self, values: torch.Tensor) -> torch.Tensor:
        """Adds up [episodes, tokens] for each entry of a table."""
        return values.new_zeros(self.reference.shape).index_put_((self._states, self._tokens), values, True)

    def _endings(self, history: History, context: Transcript, segment: int) -> Iterator[list[_Step]]:
        """Yields each way in which an episode can go on from `context`."""
        state = self._contexts.setdefault(context, len(self._contexts))
        for token in range(len(self._game.words)):
            step, written = _Step(state, token, len(history) // 2, segment), context.with_action(token)
            if token != END and len(written.turn) < self._game.max_new_tokens:
                yield from ([step, *rest] for rest in self._endings(history, written, segment))
                continue
            answer = " ".join(WORDS[each] for each in written.turn if each != END)
            outcomes = self._game.rule((*history, answer))
            for reward, reply in outcomes:
                step = step._replace(reward=reward, luck=1 / len(outcomes), capped=token != END)
                if reply is None:
                    yield [step]
                    continue
                forgets = reply.startswith(FORGET)
                extended = written.with_reply((END,) * step.capped + _ids(reply))
                following = Transcript(_ids(reply)) if forgets else extended
                for rest in self._endings((*history, answer, reply), following, segment + forgets):
                    yield [step, *rest]


def _ids(text: str) -> tuple[int, ...]:
    return tuple(map(WORDS.index, text.split()))
