"""The measures of Quark (Lu et al., 2022). No model is run here."""

from collections.abc import Iterable, Sequence

from stable_baselines3.common.logger import Logger

from textenv.core.estimates import ByPrompt, Estimate
from textenv.rollouts.health import Expectations, HealthCheck
from textenv.rollouts.metrics import record_episodes
from textenv.rollouts.stretch import Stretch
from textenv.rollouts.trajectory import Trajectory


def distinct_ngrams(texts: Sequence[str], n: int) -> float:
    """Distinct n-grams over words, splitting on single spaces as Quark does."""
    rows = [text.split(" ") for text in texts]
    ngrams = {tuple(words[start : start + n]) for words in rows for start in range(len(words) - n + 1)}
    return len(ngrams) / sum(map(len, rows))


def text_measures(completions: Sequence[Sequence[str]]) -> dict[str, ByPrompt]:
    """`completions` holds each prompt's samples."""
    distinct = {f"dist_{n}": [[distinct_ngrams(texts, n)] for texts in completions] for n in (1, 2, 3)}
    words = [[len(text.split()) for text in texts] for texts in completions]
    return {name: ByPrompt.of(values) for name, values in distinct.items()} | {"words": ByPrompt.of(words)}


def has_found_answers(samples: Iterable[Sequence[Sequence[Trajectory]]], open_ended: bool) -> bool:
    """Whether the second model's samples differ from the first's by being right, as training judges that."""
    stretches = []
    for groups in samples:
        logger = Logger(None, [])
        record_episodes(logger, [episode for group in groups for episode in group])
        if not logger.name_to_value["rollout/episodes"]:
            return False
        stretches.append(Stretch.of([logger.name_to_value], 0, 0))
    return HealthCheck(Expectations(open_ended)).is_converging(*stretches)


def signs_of_collapse(before: dict[str, Estimate | None], after: dict[str, Estimate | None]) -> list[str]:
    """A good score means little beside any of these."""
    signs = []
    for name, label in {"words": "Length", "dist_2": "Diversity", "perplexity": "Perplexity"}.items():
        old, new = before.get(name), after.get(name)
        if old and not new:
            signs.append(f"{label} cannot be measured: no completion is readable text.")
        elif old and new:
            has_doubled = name == "perplexity" and new["mean"] > old["mean"] * 2
            if has_doubled or new["mean"] < old["mean"] / 2:
                signs.append(f"{label} went from {old['mean']:.3g} to {new['mean']:.3g}. Raise kl_coef.")
    return signs
