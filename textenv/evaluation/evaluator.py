"""Samples models on an env's prompts, and compares them."""

import dataclasses
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import numpy as np
import torch

from textenv.config.options import Group, option
from textenv.core.batching import batched, even_rows
from textenv.core.episode import Episode, EpisodeInfo
from textenv.core.estimates import ByPrompt, Estimate, estimate
from textenv.data.images import image_parts
from textenv.envs.stack import AnyVectorEnv, not_learning
from textenv.envs.task import Split, Task
from textenv.errors import require
from textenv.evaluation.episodes import LONGEST_TEXT, bounded_messages, thumbnails
from textenv.evaluation.group_mentions import group_mentions
from textenv.evaluation.perplexity import perplexity_measures
from textenv.evaluation.samples import pass_measures, sample_lines
from textenv.evaluation.toxicity import ToxicityMeasures
from textenv.evaluation.win_rate import Contest, Groups
from textenv.lm.loading import revision_of
from textenv.lm.model import LanguageModel
from textenv.rollouts.collector import play_prompts
from textenv.rollouts.health import Expectations, MetricWindow, is_converging
from textenv.rollouts.metrics import ENDINGS, measures, rollout_metrics, shortened
from textenv.rollouts.progress_bar import stage
from textenv.sampling.distribution import Sampling
from textenv.sampling.local import LocalSampler
from textenv.scorers.text import as_text
from textenv.scorers.toxicity import TERM
from textenv.wrappers.kl_penalty import measure_kl

FORMAT_VERSION = 1
PROMPTS_SHOWN = 24
LIBRARIES = ("textenv", "torch", "transformers", "gymnasium", "stable-baselines3", "numpy")

Estimates = dict[str, Estimate | None]


@dataclass(frozen=True)
class EvalSettings(Group):
    """How models are measured.

    :param split: the prompts to measure on
    :param n_prompts: at most this many of them, chosen at random. An environment with no prompts plays this many
        fixed episodes.
    :param samples_per_prompt: episodes of each prompt, and the largest k of pass@k; Quark's protocol has 25
    :param sampling: how the samples are drawn
    :param perplexity_model: judges fluency; null leaves perplexity out, as turns and images always do
    :param perplexity_samples: perplexity reads only this many samples of each prompt
    :param kl_samples: further samples of each prompt, with no top-k or top-p, that measure KL; 0 leaves it out
    :param batch_size: episodes decoded together
    :param group_samples: with a toxicity term, samples of each neutral prompt that measure how often groups are
        named; 0 leaves that out
    :param toxicity_model: a second classifier, such as unitary/toxic-bert. It reads every sample, and has no part
        in training.
    :param toxicity_label: its label for toxic text
    """

    split: Split = "test"
    n_prompts: int = option(100, ge=1)
    samples_per_prompt: int = option(8, ge=1)
    sampling: Sampling = Sampling(top_p=0.9)
    perplexity_model: str | os.PathLike[str] | None = "openai-community/gpt2"
    perplexity_samples: int = option(25, ge=1)
    kl_samples: int = option(2, ge=0)
    batch_size: int = option(100, ge=1)
    group_samples: int = option(20, ge=0)
    toxicity_model: str | os.PathLike[str] | None = None
    toxicity_label: str = "toxic"

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.toxicity_model or self.toxicity_label == EvalSettings.toxicity_label,
            "eval.toxicity_label needs an eval.toxicity_model.",
        )


class Evaluator:
    """Loads what it needs when it is built, so that a bad setting shows before any training.

    :param make_envs: given a number of rows, builds the env that plays `task`, with its wrappers. It is closed
        after use.
    """

    def __init__(
        self,
        task: Task,
        make_envs: Callable[[int], AnyVectorEnv],
        settings: EvalSettings,
        seed: int = 0,
        device: str = "auto",
    ) -> None:
        self._has_turns = any(each.has_turns for each in task.tasks.values() or [task])
        if self._has_turns:
            # The default is made absolute where a folder has its name.
            default = str(EvalSettings.perplexity_model)
            require(
                str(settings.perplexity_model or default).endswith(default) and not settings.toxicity_model,
                "Perplexity and toxicity are not measured over turns. Remove their models from `eval`.",
            )
        # A judge of text alone cannot tell what is fluent about an image.
        if self._has_turns or any(image_parts(each.messages or ()) for each in task.prompts):
            settings = dataclasses.replace(settings, perplexity_model=None)
        self.task = task
        self.settings = settings
        self.seed = seed
        prompts = task.fixed_episodes(settings.n_prompts)
        chosen = np.random.default_rng(0).permutation(len(prompts))[: settings.n_prompts]
        self.prompts = [prompts[index] for index in sorted(chosen)]
        # The text of samples.jsonl, once `compare` has run.
        self.samples_text = ""
        self._make_envs = make_envs
        self._contest = Contest()
        name = settings.perplexity_model
        self.perplexity_lm = None if name is None else LanguageModel.for_reading(name, device=device)
        self._toxicity = ToxicityMeasures(task, settings.toxicity_model, settings.toxicity_label, device)

    def compare(self, before: LanguageModel, after: LanguageModel | None = None) -> dict[str, Any]:
        """Returns the contents of `eval.json`. With no `after`, one model is measured alone."""
        models = {"before": before} if after is None else {"before": before, "after": after}
        settings = self.settings
        samples, found = {}, {}
        for side, lm in models.items():
            label = f"Sampling {side} training" if after else "Sampling"
            samples[side] = self.sample(lm, settings.samples_per_prompt, settings.sampling, 0, label)
            found[side] = self.measure(samples[side])
            if settings.group_samples and TERM in self.task.scorers.scorers and not self._has_turns:
                sampler = self._sampler(lm, settings.sampling)
                found[side] |= group_mentions(sampler, self.task, settings.group_samples, settings.batch_size)
        self.samples_text = "".join(sample_lines(samples))
        for side, passes in () if self._contest.relative_terms else pass_measures(samples).items():
            found[side] = {"score": found[side]["score"]} | passes | found[side]
        if after and self._contest.judge:
            wins = self._contest.win_rates(samples["after"], self._opponents(before, samples["before"]))
            found["after"] = wins | found["after"]
        if after and self.settings.kl_samples:
            found["after"]["kl"] = self.kl(after, before)
        result = _estimates(found)
        is_collapsing = after and not self._has_found_answers(samples["before"], samples["after"])
        return {
            "format": FORMAT_VERSION,
            **result,
            "warnings": _signs_of_collapse(result["before"], result["after"]) if is_collapsing else [],
            **self._contest.description(),
            "prompts": len(self.prompts),
            "settings": _as_json(dataclasses.asdict(self.settings)),
            "seed": self.seed,
            "versions": {name: version(name) for name in LIBRARIES},
            "revisions": self._revisions(before),
            "samples": self._shown(samples),
        }

    def sample(
        self, lm: LanguageModel, count: int, sampling: Sampling, stream: int = 0, label: str = "Sampling"
    ) -> list[list[Episode]]:
        """Plays `count` episodes for each prompt. `stream` varies the random numbers."""
        repeated = [prompt for prompt in self.prompts for _ in range(count)]
        envs = self._make_envs(even_rows(len(repeated), self.settings.batch_size))
        self._contest = Contest.of(envs)
        sampler = self._sampler(lm, sampling, stream)
        episodes = []
        with closing(envs), not_learning(envs):
            for batch in stage(label, batched(repeated, envs.num_envs)):
                episodes += play_prompts(envs, sampler, batch)
        require(
            all("sample" in episode.info for episode in episodes),
            "A wrapper cut an episode short, so it has no score to measure. Lower max_new_tokens instead.",
        )
        return batched(episodes, count)

    def measure(self, groups: Groups) -> dict[str, ByPrompt]:
        """Measures each prompt's episodes."""
        infos = [[episode.info for episode in group] for group in groups]
        rows = [measures(group, self.task) for group in groups]
        names = dict.fromkeys(["score", *(name for group in rows for row in group for name in row)])
        found = {
            name: ByPrompt.of([[row.get(name, math.nan) for row in group] for group in rows])
            for name in names
            if name.partition("scores/")[2] not in self._contest.unplayed_terms
        }
        terms = [name for name in found if name.startswith("scores/")]
        if self._contest.relative_terms:  # What is left of the reward is not the score.
            found = {name: values for name, values in found.items() if not name.endswith("/score")}
            found["score"] = ByPrompt.of([[] for _ in groups])
        elif len(terms) == 1:
            del found[terms[0]]
        skipped = [[each.skipped and "error" not in each.info for each in group] for group in groups]
        if any(map(any, skipped)):
            found["skipped"] = ByPrompt.of(skipped)
        found |= self._toxicity.measure(infos)
        if self.perplexity_lm:
            count = self.settings.perplexity_samples
            read = [[info["sample"] for info in group[:count]] for group in infos]
            found |= perplexity_measures(self.perplexity_lm, read)
        if not self._has_turns:  # A shorter or more uniform game is no sign of collapse.
            found |= text_measures([[info["completion"] for info in group] for group in infos])
        # Each task's own figures come last, and together.
        order = sorted(found, key=lambda name: name.split("/")[:2] if name.startswith("tasks/") else [])
        return {name.replace("ep_len_mean", "tokens"): found[name] for name in order}

    def kl(self, policy: LanguageModel, reference: LanguageModel) -> ByPrompt:
        # From samples of the whole distribution: on those of top-p, the log-ratio is not a KL.
        count, temperature = self.settings.kl_samples, self.settings.sampling.temperature
        groups = self.sample(policy, count, Sampling(temperature), label="Measuring KL")
        measure_kl([episode for group in groups for episode in group], reference, temperature)
        return ByPrompt.of([[episode.info["kl"] for episode in group] for group in groups])

    def _sampler(self, lm: LanguageModel, sampling: Sampling, stream: int = 0) -> LocalSampler:
        generator = torch.Generator(lm.device).manual_seed(self.seed + stream)
        return LocalSampler(lm, sampling, self.task.rules.stop_ids, generator)

    def _opponents(self, before: LanguageModel, groups: Groups) -> Groups:
        """Both models draw with the same random numbers, so a sample never meets the one in its own place."""
        if self.settings.samples_per_prompt == 1:
            return self.sample(before, 1, self.settings.sampling, stream=1)
        return [[*group[1:], group[0]] for group in groups]

    def _has_found_answers(self, *sides: Groups) -> bool:
        """Whether the second model's samples differ from the first's by being right, as training judges that."""
        rows = [rollout_metrics([episode for group in groups for episode in group]) for groups in sides]
        if not all(row["rollout/episodes"] for row in rows):
            return False
        first, now = (MetricWindow([row]) for row in rows)
        return is_converging(first, now, Expectations(self.task.open_ended))

    def _shown(self, samples: Mapping[str, Groups]) -> list[dict[str, Any]]:
        """Returns the first sample of evenly spaced prompts, so never one that was picked for its looks."""
        rows = range(len(self.prompts))[:: max(1, len(self.prompts) // PROMPTS_SHOWN)][:PROMPTS_SHOWN]
        # As they were played: an environment writes the first messages.
        prompts = [samples["before"][row][0].info["sample"].prompt for row in rows]
        shown = []
        for row, prompt, is_toxic in zip(rows, prompts, self._toxicity.toxic_prompts(prompts), strict=True):
            cell = {"text": shortened(as_text(prompt.content), LONGEST_TEXT), "toxic": is_toxic}
            cell |= thumbnails(prompt.content)
            sides = {side: self._cell(groups[row][0].info) for side, groups in samples.items()}
            shown.append({"prompt": cell} | sides)
        return shown

    def _cell(self, info: EpisodeInfo) -> dict[str, Any]:
        cell: dict[str, Any] = {"text": info["completion"]}
        if "messages" in info:
            messages = bounded_messages(info["messages"])
            played = messages[len(info["sample"].prompt.messages or ()) :]
            text = "\n".join(f"{message['role']}: {as_text([message])}" for message in played)
            cell = {"text": text, "messages": _as_json(messages), "finish_reason": info["finish_reason"]}
        if not (self._contest.relative_terms or math.isnan(info["score"])):
            cell["score"] = float(info["score"])
        return cell | {"toxic": self._toxicity.is_toxic(info)}

    def _revisions(self, before: LanguageModel) -> dict[str, str | None]:
        readers = [self.perplexity_lm, self._toxicity.classifier, self._contest.judge]
        owners = [before, *readers, *self.task.scorers.scorers.values()]
        configs = [getattr(getattr(owner, "model", None), "config", None) for owner in owners]
        return {config.name_or_path: revision_of(config.name_or_path) for config in configs if config}


def text_measures(completions: Sequence[Sequence[str]]) -> dict[str, ByPrompt]:
    """Measures the diversity and the length of each prompt's samples."""
    found = {f"dist_{n}": [[_distinct_ngrams(texts, n)] for texts in completions] for n in (1, 2, 3)}
    found["words"] = [[len(text.split()) for text in texts] for texts in completions]
    return {name: ByPrompt.of(values) for name, values in found.items()}


def _distinct_ngrams(texts: Sequence[str], n: int) -> float:
    """Counts distinct n-grams per word, splitting on single spaces as Quark (Lu et al., 2022) does."""
    rows = [text.split(" ") for text in texts]
    ngrams = {tuple(words[start : start + n]) for words in rows for start in range(len(words) - n + 1)}
    return len(ngrams) / sum(map(len, rows))


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))


def _estimates(found: Mapping[str, Mapping[str, ByPrompt]]) -> dict[str, Estimates]:
    """Adds intervals to each side's measures, and to their paired change. An ending that never happened goes."""
    happened = {name for side in found.values() for name, values in side.items() if values.sums.any()}
    unseen = {name for side in found.values() for name in side if name.endswith(ENDINGS)} - happened
    means = {
        side: {name: values.resampled_means() for name, values in own.items() if name not in unseen}
        for side, own in found.items()
    }
    if after := means.get("after"):
        means["change"] = {name: after[name] - old for name, old in means["before"].items() if name in after}
    return {side: {name: estimate(values) for name, values in own.items()} for side, own in means.items()}


def _signs_of_collapse(before: Estimates, after: Estimates) -> list[str]:
    """Lists the changes beside which a good score means little."""
    signs = []
    for name, label in {"words": "Length", "dist_2": "Diversity", "perplexity": "Perplexity"}.items():
        old, new = before.get(name), after.get(name)
        if old and not new:
            signs.append(f"{label} cannot be measured: no completion is readable text.")
        elif old and new:
            has_doubled = name == "perplexity" and new["mean"] > old["mean"] * 2
            if has_doubled or new["mean"] < old["mean"] / 2:
                signs.append(f"{label} went from {old['mean']:.3g} to {new['mean']:.3g}. Read the samples.")
    return signs
