"""Plays one episode in each row of an env. Everything recorded comes from what `step` returned."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from textenv.core.batching import batched
from textenv.core.transcript import Ids, read_observation
from textenv.data import Prompt
from textenv.envs.info import EpisodeInfo, Observation, last_transition
from textenv.envs.stack import AnyVectorEnv, find_with_rows, mask_reader, rules_of
from textenv.errors import require
from textenv.rollouts.trajectory import Trajectory
from textenv.sampling.protocol import Sampler, Stream, decode
from textenv.wrappers.kl_penalty import KLPenaltyBase


class EpisodeRunner:
    """Steps `envs` in lockstep where they offer it."""

    def __init__(self, envs: AnyVectorEnv) -> None:
        self.envs = envs
        self._rules = rules_of(envs)
        self._mask_reader = mask_reader(envs)
        self._penalties = find_with_rows(envs, KLPenaltyBase)

    def play(self, sampler: Sampler, seed: int | None = None, **options: Any) -> list[Trajectory]:
        observations, _ = self.envs.reset(seed=seed, options={"lockstep": True, **options})
        starts = read_observation(observations, self._rules.max_new_tokens)
        self._trajectories = [Trajectory(start) for start in starts]
        self._ended = np.zeros(len(starts), dtype=bool)
        # A held row repeats its last token, so wrappers see that action beside the transition it caused.
        self._actions = np.zeros(len(starts), dtype=np.int64)
        stream = sampler.start(starts)
        try:
            decode(stream, len(starts), lambda live: self._act(stream, live))
        finally:
            for penalty, _ in self._penalties:
                penalty.sampled = None
        return self._trajectories

    def play_prompts(self, sampler: Sampler, prompts: Sequence[Prompt]) -> list[Trajectory]:
        """One episode for each of `prompts`, in order."""
        trajectories = []
        for batch in batched(prompts, self.envs.num_envs):
            padding = batch[-1:] * (self.envs.num_envs - len(batch))
            trajectories += self.play(sampler, prompt=batch + padding)[: len(batch)]
        return trajectories

    def _read_masks(self) -> np.ndarray | None:
        return self._mask_reader() if self._mask_reader else None

    def _act(self, stream: Stream, live: list[int]) -> dict[int, Ids]:
        masks = self._read_masks()
        tokens, log_probs, values, allowed = stream.choose(None if masks is None else masks[live])
        complete = np.shape(log_probs) == (len(live),) and np.isfinite(log_probs).all()
        require(complete, "The sampler must give a finite log-prob for every token that it chooses.")
        self._actions[live] = tokens
        for index, row in enumerate(live):
            trajectory = self._trajectories[row]
            trajectory.transcript = trajectory.transcript.with_action(int(tokens[index]))
            trajectory.log_probs.append(float(log_probs[index]))
            trajectory.allowed.append(None if allowed is None else allowed[index])
            if values is not None:
                trajectory.values.append(float(values[index]))
        new_ids = self._step(masks)
        # Held rows wait for one that a wrapper has cut short.
        while not (any(new_ids.values()) or self._ended.all()):
            new_ids = self._step(self._read_masks())
        return new_ids

    def _step(self, masks: np.ndarray | None) -> dict[int, Ids]:
        """Records one step, and returns the new ids of each row that needs another token: none while it waits."""
        for row in np.flatnonzero(self._ended).tolist():
            self._actions[row] = self._filler(None if masks is None else masks[row])
        self._pass_log_probs()
        observations, rewards, terminated, truncated, info = self.envs.step(self._actions.copy())
        done = terminated | truncated
        real = (info.get("active", True) | done) & ~self._ended
        waiting = np.flatnonzero(info.get("waiting", False) & ~real & ~self._ended)
        new_ids: dict[int, Ids] = dict.fromkeys(waiting.tolist(), ())
        for row in np.flatnonzero(real).tolist():
            trajectory = self._trajectories[row]
            reward = float(rewards[row])
            require(math.isfinite(reward), f"The env gave a reward of {reward}. Check its wrappers.")
            trajectory.rewards.append(reward)
            if done[row]:
                trajectory.cut_short = not terminated[row]
                self._end(trajectory, *last_transition(observations, info, row))
            else:
                _add_reply(trajectory, observations["input_ids"][row], observations["attention_mask"][row])
                new_ids[row] = trajectory.transcript.ids[trajectory.transcript.actions[-1] :]
        self._ended |= done
        needs_reset = self.envs.metadata.get("autoreset_mode") == AutoresetMode.DISABLED
        if needs_reset and done.any() and not self._ended.all():
            self.envs.reset(options={"reset_mask": done.copy()})
        return new_ids

    def _pass_log_probs(self) -> None:
        """To each KL wrapper that lies inside others, and so must charge its penalty within `step`."""
        for penalty, rows in self._penalties:
            pairs = zip(self._trajectories[rows], self._ended[rows], strict=True)
            penalty.sampled = [None if ended else trajectory.log_probs for trajectory, ended in pairs]

    def _filler(self, allowed: np.ndarray | None) -> int:
        """For a row that has restarted while others go on. It does not stop, so its text is never scored."""
        tokens = range(len(self._rules.tokenizer)) if allowed is None else np.flatnonzero(allowed).tolist()
        return next((token for token in tokens if token not in self._rules.stop_ids), tokens[0])

    def _end(self, trajectory: Trajectory, observation: Observation, info: EpisodeInfo) -> None:
        trajectory.info = info
        _add_reply(trajectory, observation["input_ids"], observation["attention_mask"])
        require(
            read_observation(observation, self._rules.max_new_tokens) == [trajectory.transcript],
            "The env's last observation is not the prompt and the tokens that were sampled. "
            "Remove the wrapper that changes actions or observations. An env that adds tokens of its own "
            "must mark the sampled ones in `is_action`.",
        )
        if "kl_terms" in info:
            require(
                math.isclose(trajectory.rewards[-1], info["reward_with_kl"], rel_tol=1e-5, abs_tol=1e-6),
                "KLPenalty must be the outermost wrapper that changes the reward.",
            )
            trajectory.rewards[-1] = float(info["reward_without_kl"])


def _add_reply(trajectory: Trajectory, ids: np.ndarray, mask: np.ndarray) -> None:
    """Whatever the observation holds beyond the transcript, the env wrote."""
    reply = ids[mask.astype(bool)][len(trajectory.transcript.ids) :]
    trajectory.transcript = trajectory.transcript.with_reply(reply.astype(np.int64).tolist())
