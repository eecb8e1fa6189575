"""What a run shows while it goes: the `rollout/` metrics, sample text, and where the time goes."""

import itertools
import textwrap
from collections.abc import Sequence

import numpy as np
from stable_baselines3.common.logger import Logger

from textenv.core.stopwatch import take_seconds
from textenv.core.transcript import Transcript
from textenv.envs.info import is_capped
from textenv.rollouts.trajectory import Trajectory
from textenv.rollouts.turn_metrics import record_turns
from textenv.scorers.text import as_text

SAMPLES_SHOWN = 4
# Any long text repeats pairs from further back.
REPEAT_WINDOW = 16


def record_episodes(logger: Logger, episodes: Sequence[Trajectory]) -> None:
    record_turns(logger, [episode.info for episode in episodes])
    if skipped := sum(episode.skipped for episode in episodes):
        logger.record("rollout/skipped", skipped)
    episodes = [episode for episode in episodes if not episode.skipped]
    logger.record("rollout/episodes", len(episodes), exclude="tensorboard")
    if not episodes:
        return
    infos = [episode.info for episode in episodes]
    series: dict[str, list[float]] = {
        "ep_rew_mean": [sum(episode.rewards + episode.kl_rewards) for episode in episodes],
        "ep_len_mean": [len(episode) for episode in episodes],
        "score": [info["score"] for info in infos if "score" in info],
        "kl": [info["kl"] for info in infos if "kl" in info],
        "capped_fraction": [is_capped(info) for info in infos],
        "characters": [len("".join(info.get("completion", "").split())) for info in infos],
    }
    for info in infos:
        for name, term in info.get("scores", {}).items():
            series.setdefault(f"scores/{name}", []).append(term)
    for name, values in series.items():
        if values:
            logger.record(f"rollout/{name}", float(np.mean(values)))
    rewards = [sum(episode.rewards) for episode in episodes]
    logger.record("rollout/reward_min", min(rewards))
    logger.record("rollout/reward_max", max(rewards))
    logger.record("rollout/distinct_scores", len(set(series["score"] or rewards)) / len(episodes))
    transcripts = [episode.transcript for episode in episodes]
    logger.record("rollout/distinct_pairs", distinct_pairs(transcripts))
    logger.record("rollout/repeated_pairs", repeated_pairs(transcripts))
    # With KL and length, these are PPO-max's signs of collapse: a falling perplexity, and a long tail of scores.
    log_probs = np.concatenate([episode.log_probs for episode in episodes])
    logger.record("rollout/perplexity", float(np.exp(-log_probs.mean())))
    if len(scores := np.array(series["score"])) > 1:
        logger.record("rollout/score_std", float(scores.std()))
        logger.record("rollout/score_max", float(scores.max()))
        if scores.std() > 1e-9:
            standardized = (scores - scores.mean()) / scores.std()
            logger.record("rollout/score_skew", float((standardized**3).mean()))

    shown = [
        f"[{info['score']:.3f}] {as_text(info['sample'].prompt.content)!r} -> {info['completion']!r}"
        for info in infos[:: max(1, len(infos) // SAMPLES_SHOWN)][:SAMPLES_SHOWN]
        if "sample" in info
    ]
    # TensorBoard renders Markdown; in a code block, text stays text.
    block = textwrap.indent("\n".join(shown), "    ")
    logger.record("rollout/samples", block, exclude=("stdout", "log", "csv"))


def distinct_pairs(transcripts: Sequence[Transcript]) -> float:
    """The share of all the pairs of sampled tokens that are distinct."""
    pairs = [pair for each in transcripts for pair in itertools.pairwise((None, *each.completion))]
    return len(set(pairs)) / len(pairs)


def repeated_pairs(transcripts: Sequence[Transcript]) -> float:
    """The share of the pairs of sampled tokens that their own turn has just used."""
    pairs = repeats = 0
    for transcript in transcripts:
        last_seen: dict[tuple[int, ...], int] = {}
        for first, second in itertools.pairwise(transcript.actions):
            if second > first + 1:  # The env has spoken.
                last_seen.clear()
                continue
            pair = transcript.ids[first : second + 1]
            pairs += 1
            repeats += pair in last_seen and first - last_seen[pair] <= REPEAT_WINDOW
            last_seen[pair] = first
    return repeats / max(pairs, 1)


def record_seconds(logger: Logger) -> None:
    """Where the time went since the last call. It adds up until the next dump."""
    for part, seconds in take_seconds().items():
        name = f"time/{part}_seconds"
        logger.record(name, logger.name_to_value.get(name, 0.0) + seconds, exclude="tensorboard")
