"""Plays one episode in each row of an env. Everything recorded comes from what `step` returned."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from textenv.core.stop_rules import StopRules
from textenv.core.transcript import Ids, Transcript, read_observation
from textenv.data import Prompt
from textenv.envs.info import is_skipped, last_transition
from textenv.envs.stack import mask_reader
from textenv.errors import require
from textenv.sampling.local import Actor, Choice


@dataclass
class Episode:
    """`rewards` leave out the KL penalty, which is in `kl_rewards`."""

    prompt: Ids
    choices: list[Choice] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    info: dict[str, Any] = field(default_factory=dict)
    ended: bool = False
    cut_short: bool = False
    final_value: float = 0.0

    @property
    def tokens(self) -> Transcript:
        return Transcript.of(self.prompt, tuple(choice.token for choice in self.choices))

    @property
    def skipped(self) -> bool:
        """A scorer gave it no score, so nothing is learned from it."""
        return is_skipped(self.info)

    @property
    def kl_rewards(self) -> list[float]:
        """The penalty is settled at the end, but each term belongs to the token that caused it."""
        return self.info.get("kl_terms", np.zeros(len(self.choices)))[: len(self.choices)].tolist()

    @property
    def log_probs(self) -> np.ndarray:
        return np.array([choice.log_prob for choice in self.choices])


class Player:
    """Steps `envs` in lockstep where they offer it. `episodes` are those being played, or played last."""

    def __init__(self, envs: VectorEnv[Any, Any, Any], rules: StopRules) -> None:
        self.envs, self.rules = envs, rules
        self.episodes: list[Episode] = []
        self._read_masks = mask_reader(envs)

    def play(self, actor: Actor, seed: int | None = None, **options: Any) -> list[Episode]:
        observations, _ = self.envs.reset(seed=seed, options={"lockstep": True, **options})
        starts = read_observation(observations, self.rules.max_new_tokens)
        self.episodes = episodes = [Episode(start.prompt) for start in starts]
        actor.start(starts)
        deciding = list(range(len(episodes)))
        # A held row repeats its last token, so wrappers see that action beside the transition it caused.
        actions = np.zeros(len(episodes), dtype=np.int64)
        while not all(episode.ended for episode in episodes):
            masks = self._read_masks() if self._read_masks else None
            choices = actor.choose(None if masks is None else masks[deciding]) if deciding else []
            for row, choice in zip(deciding, choices, strict=True):
                episodes[row].choices.append(choice)
                actions[row] = choice.token
            for row in np.flatnonzero([episode.ended for episode in episodes]).tolist():
                actions[row] = self._filler(None if masks is None else masks[row])
            going_on = self._step(actions.copy())
            kept = [index for index, row in enumerate(deciding) if going_on[row]]
            deciding = [deciding[index] for index in kept]
            if deciding:
                actor.advance(actions[deciding].tolist(), kept)
        return episodes

    def play_prompts(self, actor: Actor, prompts: Sequence[Prompt]) -> list[Episode]:
        """One episode for each of `prompts`, in order."""
        rows, episodes = self.envs.num_envs, []
        for start in range(0, len(prompts), rows):
            batch = list(prompts[start : start + rows])
            episodes += self.play(actor, prompt=batch + batch[-1:] * (rows - len(batch)))[: len(batch)]
        return episodes

    def recorded_log_probs(self, wanted: Sequence[Transcript]) -> list[np.ndarray]:
        """The log-probs that were noted while decoding, for the KL wrapper."""
        recorded = {episode.tokens: episode.log_probs for episode in self.episodes}
        # Any other text is filler, whose reward is never read.
        return [recorded.get(tokens, np.zeros(len(tokens.completion))) for tokens in wanted]

    def _filler(self, allowed: np.ndarray | None) -> int:
        """For a row that has restarted while others go on. It does not stop, so its text is never scored."""
        tokens = range(len(self.rules.tokenizer)) if allowed is None else np.flatnonzero(allowed).tolist()
        return next((token for token in tokens if token not in self.rules.stop_ids), tokens[0])

    def _step(self, actions: np.ndarray) -> np.ndarray:
        """Records one step, and returns which rows now need another token."""
        observations, rewards, terminated, truncated, info = self.envs.step(actions)
        done = terminated | truncated
        real = info.get("active", True) | done
        for row, episode in enumerate(self.episodes):
            if episode.ended or not real[row]:
                continue
            require(
                math.isfinite(rewards[row]), f"The env gave a reward of {rewards[row]}. Check its wrappers."
            )
            episode.rewards.append(float(rewards[row]))
            if done[row]:
                self._end(episode, *last_transition(observations, info, row), cut_short=not terminated[row])
        waiting = not all(episode.ended for episode in self.episodes)
        if waiting and done.any() and self.envs.metadata.get("autoreset_mode") == AutoresetMode.DISABLED:
            self.envs.reset(options={"reset_mask": done.copy()})
        return real & ~done & [not episode.ended for episode in self.episodes]

    def _end(self, episode: Episode, seen: Mapping[str, Any], info: dict[str, Any], cut_short: bool) -> None:
        episode.ended, episode.cut_short, episode.info = True, cut_short, info
        require(
            read_observation(seen, self.rules.max_new_tokens) == [episode.tokens],
            "The env's last observation is not the prompt and the tokens that were sampled. "
            "Remove the wrapper that changes actions or observations.",
        )
        if "kl_terms" in info:
            require(
                math.isclose(episode.rewards[-1], info["reward_with_kl"], rel_tol=1e-5, abs_tol=1e-6),
                "KLPenalty must be the outermost wrapper that changes the reward.",
            )
            # Rounded, so that equal scores come out equal whatever was added and taken away again.
            episode.rewards[-1] = round(float(info["reward_with_kl"] - info["kl_terms"].sum()), 12)
