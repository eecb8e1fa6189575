"""What a run shows while it goes: the `rollout/` metrics, sample text and the progress bar."""

import textwrap
from collections.abc import Sequence

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from tqdm.auto import tqdm

from textenv.rollouts.trajectory import Trajectory
from textenv.rollouts.turn_metrics import record_turns
from textenv.scorers.text import as_text

SAMPLES_SHOWN = 4


def record_episodes(logger: Logger, episodes: Sequence[Trajectory]) -> None:
    record_turns(logger, [episode.info for episode in episodes])
    if skipped := sum(episode.skipped for episode in episodes):
        logger.record("rollout/skipped", skipped)
    if not (episodes := [episode for episode in episodes if not episode.skipped]):
        return
    infos = [episode.info for episode in episodes]
    series: dict[str, list[float]] = {
        "ep_rew_mean": [sum(episode.rewards + episode.kl_rewards) for episode in episodes],
        "ep_len_mean": [len(episode) for episode in episodes],
        "score": [info["score"] for info in infos if "score" in info],
        "kl": [info["kl"] for info in infos if "kl" in info],
        "capped_fraction": [info.get("finish_reason") == "length" for info in infos],
    }
    for info in infos:
        for name, term in info.get("scores", {}).items():
            series.setdefault(f"scores/{name}", []).append(term)
    for name, values in series.items():
        if values:
            logger.record(f"rollout/{name}", float(np.mean(values)))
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


class ProgressBar(BaseCallback):
    """SB3's own bar counts calls, and here one call is a whole rollout."""

    def __init__(self, total_timesteps: int) -> None:
        super().__init__()
        self._total = total_timesteps

    def _on_training_start(self) -> None:
        self.bar = tqdm(initial=self.num_timesteps, total=self._total, unit="token", smoothing=0.1)

    def _on_rollout_end(self) -> None:
        latest = self.logger.name_to_value
        names = [name for name in ("score", "kl") if f"rollout/{name}" in latest]
        shown = {name: f"{latest[f'rollout/{name}']:.3g}" for name in names}
        self.bar.set_postfix(shown, refresh=False)

    def _on_step(self) -> bool:
        self._total = self.bar.total = self.model._total_timesteps  # An estimate, unless it is the budget.
        self.bar.update(min(self.num_timesteps, self._total) - self.bar.n)
        return True

    def _on_training_end(self) -> None:
        self.bar.close()
