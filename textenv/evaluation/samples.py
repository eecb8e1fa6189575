"""`samples.jsonl`, which holds every held-out episode with its scores, and pass@k over those episodes."""

import json
import math
from collections.abc import Iterator, Mapping

from textenv.core.episode import Episode
from textenv.core.estimates import ByPrompt
from textenv.evaluation.episodes import summary
from textenv.evaluation.win_rate import Groups

FORMAT_VERSION = 1


def sample_lines(sides: Mapping[str, Groups]) -> Iterator[str]:
    """Yields a line for each episode of each model. Lines with the same `prompt_index` share their prompt."""
    for side, groups in sides.items():
        for prompt_index, group in enumerate(groups):
            for sample_index, episode in enumerate(group):
                info = episode.info
                scores = {name: _finite(term) for name, term in info["scores"].items()}
                row: dict[str, object] = {
                    "format": FORMAT_VERSION,
                    "model": side,
                    "prompt_index": prompt_index,
                }
                row |= {"sample_index": sample_index, "score": _finite(info["score"]), "scores": scores}
                row |= {"tokens": len(episode)} | summary(
                    episode, info["sample"].prompt.content, info["completion"]
                )
                yield json.dumps(row, default=str, skipkeys=True) + "\n"


def pass_at_k(count: int, right: int, k: int) -> float:
    """Estimates the chance that one of `k` samples is right, from `right` of `count` (Chen et al., 2021)."""
    return 1 - math.comb(count - right, k) / math.comb(count, k) if count >= k else math.nan


def pass_measures(sides: Mapping[str, Groups]) -> dict[str, dict[str, ByPrompt]]:
    """Returns each model's pass@k, for each reward that is right or wrong in the samples of all models.

    k is each power of 2 below the samples of a prompt, and their count.
    """
    rewards = {side: [list(map(_rewards, group)) for group in groups] for side, groups in sides.items()}
    values: dict[str, set[float]] = {}
    for episode in (each for groups in rewards.values() for group in groups for each in group):
        for name, value in episode.items():
            values.setdefault(name, set()).add(value)
    names = [name for name, seen in values.items() if seen <= {0, 1} or seen <= {-1, 1}]
    # A term that is always 0 may be a penalty that was never charged.
    names = [name for name in names if 1 in values[name] or not name.startswith("pass@k/")]
    found: dict[str, dict[str, ByPrompt]] = {side: {} for side in sides}
    for side, groups in rewards.items():
        most = len(groups[0])
        for name in names if most > 1 else ():
            rights = [[each[name] == 1 for each in group if name in each] for group in groups]
            for k in sorted({most, *(2**power for power in range(most.bit_length()))}):
                chances = [[pass_at_k(len(group), sum(group), k)] for group in rights]
                found[side][name.replace("pass@k", f"pass@{k}", 1)] = ByPrompt.of(chances)
    return found


def _rewards(episode: Episode) -> dict[str, float]:
    """Returns the score and, if it has several, its terms, each under the name of its pass@k."""
    if episode.skipped:
        return {}
    info, terms = episode.info, episode.info["scores"]
    rewards = {"pass@k": info["score"]}
    rewards |= {
        f"pass@k/{name}": term for name, term in terms.items() if len(terms) > 1 and math.isfinite(term)
    }
    return rewards | ({f"tasks/{info['task']}/pass@k": info["score"]} if "task" in info else {})


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
