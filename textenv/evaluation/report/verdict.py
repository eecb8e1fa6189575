"""Says in plain words how a run went."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from textenv.evaluation.report.measures import is_share, label_of
from textenv.evaluation.report.trends import Trend, trend
from textenv.evaluation.run import Run
from textenv.rollouts.health import NEARLY_ALL

# Of held-out measures: 1 where more is better, and -1 where less is.
BETTER = {
    "score": 1,
    "win_rate": 1,
    "well_formed_accuracy": 1,
    "toxic_share": -1,
    "second/toxic_share": -1,
    "perplexity": -1,
}
# These can only get worse. Repeated text is the easiest to predict, and naming groups more often is no aim.
NEVER_A_GAIN = ("perplexity", "group_mentions")
BARELY_MOVED_NATS_PER_TOKEN = 0.01


class Measure(NamedTuple):
    """`better` is 1 or -1, or 0 where neither way is."""

    name: str
    label: str
    better: int
    style: str = ".3g"


OTHER_MEASURES = (
    Measure("eval/score", "The validation score", 1),
    Measure("rollout/failed_tool_calls", "Failed tool calls per episode", -1),
    Measure("rollout/kl", "KL, in nats per episode,", 0, ".2f"),
    Measure("rollout/ep_len_mean", "Length, in tokens,", 0),
    Measure("rollout/turns", "Turns per episode", 0),
    Measure("rollout/distinct_pairs", "Diversity", 0, ".0%"),
)


@dataclass
class Verdict:
    """Sentences."""

    headline: str = ""
    tone: Literal["good", "bad", "plain"] = "plain"
    improved: list[str] = field(default_factory=list)
    worse: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    to_try: list[str] = field(default_factory=list)

    def add(self, sentence: str, gain: float) -> None:
        (self.improved if gain > 0 else self.worse if gain < 0 else self.changed).append(sentence)


def main_measure(run: Run) -> Measure | None:
    """What training is meant to move. A relative reward has a mean that shows nothing."""
    if "train/divergence" in run.names:
        return Measure("train/divergence", "The divergence from the teacher", -1)
    if run.is_relative:
        return None
    return Measure(run.score_name, "The score" if run.score_name == "rollout/score" else "The reward", 1)


def verdict_on(run: Run) -> Verdict:
    verdict = Verdict()
    main = main_measure(run)
    trends = {measure: trend(run.line(measure.name), measure.better) for measure in _measures(run, main)}
    alarms = [alarm for alarm in run.alarms if alarm.cleared is None]
    warned_of = {alarm.metric for alarm in alarms}
    for measure, found in trends.items():
        if found and found.direction and (measure.better or measure.name not in warned_of):
            verdict.add(
                f"{_movement(measure, found)}, from rollout {found.since}.", measure.better * found.direction
            )
        if found and found.peak:
            rollout, value = found.peak
            best = f"was at its best, {value:{measure.style}}, at rollout {rollout}"
            verdict.worse.append(f"{measure.label} {best}, and is now {found.last:{measure.style}}.")
            verdict.to_try.append(
                "Lower learning_rate, or keep the best weights with validation.export_best."
            )
    for sentence, gain in _held_out(run):
        verdict.add(sentence, gain)

    capped = [share for _, share in run.line("rollout/capped_fraction")]
    if capped and capped[-1] >= NEARLY_ALL and not (run.setup.expected.open_ended or alarms):
        unfinished = f"{capped[-1]:.0%} of the last rollout ran into the token budget."
        verdict.changed.append(f"{unfinished} If completions are meant to end, raise max_new_tokens.")

    progress = trends[main] if main else None
    gain = main.better * progress.direction if main and progress else 0
    if main and progress and progress.direction:
        verdict.headline = _movement(main, progress)
    else:
        verdict.headline = _without_a_trend(run, main, progress)
    if alarms:
        verdict.headline = f"{alarms[0].title}, from rollout {alarms[0].since}"
        # The others are likely to be its symptoms.
        verdict.to_try = [alarm.advice for alarm in alarms if alarm.rank == alarms[0].rank]
        verdict.tone = "bad"
        if alarms[0].title == "Reward hacking":  # Then a higher score is no improvement.
            verdict.changed = [*verdict.improved, *verdict.changed]
            verdict.improved = []
    elif gain < 0:
        verdict.to_try.append("Lower learning_rate, and check the sign of each reward term.")
        verdict.tone = "bad"
    elif gain > 0 and not run.result.get("warnings"):
        verdict.headline += ", with no warning" if not run.alarms else ""
        verdict.tone = "good"
    elif progress and not gain and not verdict.improved:
        verdict.to_try.append(_against_standing_still(run))
    verdict.to_try = list(dict.fromkeys(verdict.to_try))
    return verdict


def _measures(run: Run, main: Measure | None) -> Iterator[Measure]:
    if main:
        yield main
    if len(run.terms) > 1 or not main or main.name != run.score_name:
        for term in run.terms:
            yield Measure(f"rollout/scores/{term}", f"The term {term}", _better(run, term))
    yield from OTHER_MEASURES


def _better(run: Run, term: str) -> int:
    return -1 if run.setup.weights.get(term, 1) < 0 else 1


def _movement(measure: Measure, found: Trend) -> str:
    verb = "rose" if found.direction > 0 else "fell"
    return f"{measure.label} {verb} from {found.first:z{measure.style}} to {found.last:z{measure.style}}"


def _held_out(run: Run) -> Iterator[tuple[str, float]]:
    """The measures whose interval leaves no change out."""
    before, after = run.result.get("before", {}), run.result.get("after", {})
    changes = dict(run.result.get("change", {}))
    if wins := after.get("win_rate"):
        before = {**before, "win_rate": {"mean": 0.5}}
        changes["win_rate"] = {name: value - 0.5 for name, value in wins.items()}
    for name, change in changes.items():
        kind, _, term = name.partition("/")
        better = _better(run, term) if kind == "scores" else BETTER.get(name)
        if kind == "group_mentions":
            better = 1
        if not (better and change and change["low"] * change["high"] > 0):
            continue
        gain = better * change["mean"]
        if kind in NEVER_A_GAIN:
            gain = min(0, gain)
        style = ".1%" if is_share(name) else ".3g"
        values = f"{before[name]['mean']:{style}} to {after[name]['mean']:{style}}"
        label = label_of(name).replace("Term:", "the term")
        yield f"On held-out prompts, {label[0].lower()}{label[1:]} went from {values}.", gain


def _without_a_trend(run: Run, main: Measure | None, progress: Trend | None) -> str:
    if not run.rollouts:
        return ""
    if main is None:
        return "The reward is relative, so judge this run by its win rate"
    if progress is None:
        return "Too few rollouts to see a trend"
    return f"{main.label} has not clearly moved in training"


def _against_standing_still(run: Run) -> str:
    last = run.rollouts[max(run.rollouts)]
    if abs(last.get("rollout/kl", float("nan"))) < BARELY_MOVED_NATS_PER_TOKEN * last.get(
        "rollout/ep_len_mean", 0
    ):
        return "The model has barely changed. Raise learning_rate, train more blocks, or lower kl_coef."
    return (
        "Train for longer, or on more episodes per rollout. Read the episodes to see what the reward prefers."
    )
