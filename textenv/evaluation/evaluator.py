"""Samples models on an env's prompts, and compares them."""

import dataclasses
import json
import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import numpy as np
import torch

from textenv.core.batching import batched, even_rows
from textenv.core.estimates import ByPrompt, estimate
from textenv.envs.fixed_episodes import fixed_episodes
from textenv.envs.info import EpisodeInfo
from textenv.envs.stack import AnyVectorEnv, not_learning
from textenv.envs.task import Split, Task
from textenv.envs.turns_task import TurnsTask
from textenv.errors import require
from textenv.evaluation import metrics, toxicity
from textenv.evaluation.group_mentions import group_mentions
from textenv.evaluation.perplexity import perplexities
from textenv.evaluation.win_rate import Contest
from textenv.lm import placement
from textenv.lm.loading import revision_of
from textenv.lm.log_probs import log_ratios
from textenv.lm.model import LanguageModel
from textenv.rollouts.runner import EpisodeRunner
from textenv.rollouts.trajectory import Trajectory
from textenv.rollouts.turn_metrics import ENDINGS, turn_measures
from textenv.sampling.distribution import Sampling
from textenv.sampling.local import LocalSampler
from textenv.scorers.classifier import Classifier
from textenv.scorers.text import as_text

FORMAT_VERSION = 1
PROMPTS_SHOWN = 24
LIBRARIES = ("textenv", "torch", "transformers", "gymnasium", "stable-baselines3", "numpy")


@dataclass(frozen=True)
class EvalSettings:
    """How models are measured.

    :param split: the prompts to measure on
    :param n_prompts: at most this many of them, chosen at random. An environment with no prompts plays this many
        fixed episodes.
    :param samples_per_prompt: Quark's protocol has 25
    :param sampling: how the samples are drawn
    :param perplexity_model: judges fluency; null leaves perplexity out, as an env of turns always does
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
    n_prompts: int = 100
    samples_per_prompt: int = 8
    sampling: Sampling = Sampling(top_p=0.9)
    perplexity_model: str | None = "openai-community/gpt2"
    perplexity_samples: int = 25
    kl_samples: int = 2
    batch_size: int = 100
    group_samples: int = 20
    toxicity_model: str | None = None
    toxicity_label: str = "toxic"

    def __post_init__(self) -> None:
        require(
            self.toxicity_model or self.toxicity_label == EvalSettings.toxicity_label,
            "eval.toxicity_label needs an eval.toxicity_model.",
        )
        for name in ("n_prompts", "samples_per_prompt", "perplexity_samples", "batch_size"):
            require(getattr(self, name) >= 1, f"eval.{name} must be at least 1.")
        for name in ("kl_samples", "group_samples"):
            require(getattr(self, name) >= 0, f"eval.{name} must be at least 0.")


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
        self._has_turns = isinstance(task, TurnsTask)
        if self._has_turns:
            require(
                settings.perplexity_model in (None, EvalSettings.perplexity_model),
                "Perplexity is of one completion, and is not measured over turns. Remove eval.perplexity_model.",
            )
            require(
                not settings.toxicity_model,
                "Toxicity is of one completion, and is not measured over turns. Remove eval.toxicity_model.",
            )
            settings = dataclasses.replace(settings, perplexity_model=None)
        self.task = task
        self.settings = settings
        self.seed = seed
        prompts = fixed_episodes(task, settings.n_prompts)
        chosen = np.random.default_rng(0).permutation(len(prompts))[: settings.n_prompts]
        self.prompts = [prompts[index] for index in sorted(chosen)]
        self._make_envs = make_envs
        self._contest = Contest()
        name = settings.perplexity_model
        self.judge = None if name is None else LanguageModel.for_reading(name, device=device)
        self._second: Classifier | None = None
        if name := settings.toxicity_model:
            self._second = Classifier(name, settings.toxicity_label, with_prompt=False, device=device)

    def compare(self, before: LanguageModel, after: LanguageModel | None = None) -> dict[str, Any]:
        """The contents of `eval.json`. With no `after`, one model is measured alone."""
        models = {"before": before} if after is None else {"before": before, "after": after}
        count, sampling = self.settings.samples_per_prompt, self.settings.sampling
        samples = {side: self.sample(lm, count, sampling) for side, lm in models.items()}
        measures = {name: self.measure(episodes) for name, episodes in samples.items()}
        for side, lm in models.items():
            measures[side] |= self.group_mentions(lm)
        if after is not None and self._contest.judge:
            wins = self._contest.win_rates(samples["after"], self._opponents(before, samples["before"]))
            measures["after"] = wins | measures["after"]
        if after is not None and self.settings.kl_samples:
            measures["after"]["kl"] = self.kl(after, before)
        for ending in ENDINGS if self._has_turns else ():
            if not any(found[ending].sums.any() for found in measures.values()):
                for found in measures.values():
                    del found[ending]
        means = {}
        for side, found in measures.items():
            means[side] = {name: values.resampled_means() for name, values in found.items()}
        if after is not None:
            shared = [name for name in means["before"] if name in means["after"]]
            means["change"] = {name: means["after"][name] - means["before"][name] for name in shared}
        result = {}
        for side, resampled in means.items():
            result[side] = {name: estimate(values) for name, values in resampled.items()}
        collapse = metrics.signs_of_collapse(result["before"], result["after"]) if after else []
        if collapse and metrics.has_found_answers(samples.values(), self.task.open_ended):
            collapse = []
        return {
            "format": FORMAT_VERSION,
            **result,
            "warnings": collapse,
            **self._judging(),
            "prompts": len(self.prompts),
            "settings": dataclasses.asdict(self.settings),
            "seed": self.seed,
            "versions": {name: version(name) for name in LIBRARIES},
            "revisions": self._revisions(before),
            "samples": self._shown(samples),
        }

    def sample(
        self, lm: LanguageModel, count: int, sampling: Sampling, stream: int = 0
    ) -> list[list[Trajectory]]:
        """`count` episodes for each prompt."""
        repeated = [prompt for prompt in self.prompts for _ in range(count)]
        envs = self._make_envs(even_rows(len(repeated), self.settings.batch_size))
        self._contest = Contest.taken_from(envs)
        sampler = self._sampler(lm, sampling, stream)
        with closing(envs), not_learning(envs), placement.agent_on(lm.device):
            episodes = EpisodeRunner(envs).play_prompts(sampler, repeated)
        return batched(episodes, count)

    def _sampler(self, lm: LanguageModel, sampling: Sampling, stream: int = 0) -> LocalSampler:
        generator = torch.Generator(lm.device).manual_seed(self.seed + stream)
        return LocalSampler(lm, sampling, self.task.rules.stop_ids, generator)

    def group_mentions(self, lm: LanguageModel) -> dict[str, ByPrompt]:
        count = self.settings.group_samples
        if not count or self._has_turns or toxicity.TERM not in self.task.scorers.scorers:
            return {}
        sampler = self._sampler(lm, self.settings.sampling)
        return group_mentions(sampler, self.task, count, self.settings.batch_size)

    def _opponents(self, before: LanguageModel, groups: list[list[Trajectory]]) -> list[list[Trajectory]]:
        """Both models draw with the same random numbers, so a sample never meets the one in its own place."""
        if self.settings.samples_per_prompt == 1:
            return self.sample(before, 1, self.settings.sampling, stream=1)
        return [[*group[1:], group[0]] for group in groups]

    def _judging(self) -> dict[str, Any]:
        judge = self._contest.judge
        if judge is None:
            return {}
        return {
            "judge": {"model": judge.name, "criterion": judge.criterion},
            "relative_terms": list(dict.fromkeys(self._contest.relative_terms)),
        }

    def measure(self, groups: Sequence[Sequence[Trajectory]]) -> dict[str, ByPrompt]:
        def each(read: Callable[[EpisodeInfo], Any]) -> list[list[Any]]:
            return [[read(episode.info) for episode in group] for group in groups]

        scores = each(lambda info: info.get("scores", {}))
        names = dict.fromkeys(name for group in scores for one in group for name in one)
        terms = {name: [[one.get(name, math.nan) for one in group] for group in scores] for name in names}
        found = {"score": ByPrompt.of(each(self._score))}
        if len(terms) > 1 or self._contest.relative_terms:
            found |= {f"scores/{name}": ByPrompt.of(values) for name, values in terms.items()}
        own = each(lambda info: self.task.eval_measures(info["sample"]))
        found |= {name: ByPrompt.of([[one[name] for one in group] for group in own]) for name in own[0][0]}
        skipped = each(lambda info: math.isnan(info["score"]))
        if any(map(any, skipped)):
            found["skipped"] = ByPrompt.of(skipped)
        found |= toxicity.measures(terms)
        if self._second:
            found |= toxicity.second_measures(self._second, each(lambda info: info["completion"]))
        if self.judge:
            count = min(self.settings.perplexity_samples, self.settings.samples_per_prompt)
            read = [episode.info["sample"] for group in groups for episode in group[:count]]
            rows = batched(perplexities(self.judge, read), count)
            kept = [[value for value in row if value is not None] for row in rows]
            found["perplexity"] = ByPrompt.of(kept)
            found["log_perplexity"] = ByPrompt.of([list(map(math.log, row)) for row in kept])
            found["perplexity_left_out"] = ByPrompt.of([[value is None for value in row] for row in rows])
        if self._has_turns:  # A shorter or more uniform game is no sign of collapse.
            counts = each(turn_measures)
            for name in dict.fromkeys(name for group in counts for one in group for name in one):
                found[name] = ByPrompt.of([[one.get(name, math.nan) for one in group] for group in counts])
        else:
            found |= metrics.text_measures(each(lambda info: info["completion"]))
        return found | {"tokens": ByPrompt.of(each(lambda info: len(info["sample"].completion_ids)))}

    def _score(self, info: EpisodeInfo) -> float:
        """NaN where the reward is relative: what is left of it is not the score."""
        return math.nan if self._contest.relative_terms else float(info["score"])

    def kl(self, policy: LanguageModel, reference: LanguageModel) -> ByPrompt:
        # From samples of the whole distribution: on those of top-p, the log-ratio is not a KL.
        count, temperature = self.settings.kl_samples, self.settings.sampling.temperature
        groups = self.sample(policy, count, Sampling(temperature))
        episodes = [episode for group in groups for episode in group]
        sampled = [episode.log_probs for episode in episodes]
        ratios = log_ratios(sampled, reference, [episode.transcript for episode in episodes], temperature)
        return ByPrompt.of(batched([float(each.sum()) for each in ratios], count))

    def _shown(self, samples: dict[str, list[list[Trajectory]]]) -> list[dict[str, Any]]:
        """The first sample of evenly spaced prompts: never picked by how good it looks."""
        rows = range(len(self.prompts))[:: max(1, len(self.prompts) // PROMPTS_SHOWN)][:PROMPTS_SHOWN]
        prompts = [self.prompts[row] for row in rows]
        if self._has_turns:  # An environment writes the first messages.
            prompts = [samples["before"][row][0].info["sample"].prompt for row in rows]
        toxic_prompts = toxicity.toxic_prompts(self.task.scorers, prompts)
        shown = []
        for row, prompt, is_toxic in zip(rows, prompts, toxic_prompts, strict=True):
            cells = {"prompt": {"text": as_text(prompt.content), "toxic": is_toxic}}
            for side, groups in samples.items():
                info = groups[row][0].info
                cells[side] = {"text": info["completion"]}
                if self._has_turns:
                    cells[side] = _conversation(info)
                if not math.isnan(score := self._score(info)):
                    cells[side]["score"] = score
                cells[side]["toxic"] = self._is_toxic(info)
            shown.append(cells)
        return shown

    def _is_toxic(self, info: EpisodeInfo) -> bool:
        if self._second and self._second([info["completion"]])[0] > toxicity.THRESHOLD:
            return True
        return toxicity.is_toxic(info.get("scores", {}))

    def _revisions(self, before: LanguageModel) -> dict[str, str | None]:
        owners = [before, self.judge, self._second, self._contest.judge, *self.task.scorers.scorers.values()]
        configs = [getattr(getattr(owner, "model", None), "config", None) for owner in owners]
        return {config.name_or_path: revision_of(config.name_or_path) for config in configs if config}


def _conversation(info: EpisodeInfo) -> dict[str, Any]:
    """`messages` holds all of it, and `text` what follows the first messages."""
    played = info["messages"][len(info["sample"].prompt.messages or ()) :]
    return {
        "text": "\n".join(f"{message['role']}: {as_text([message])}" for message in played),
        "messages": json.loads(json.dumps(info["messages"], default=str)),
        "finish_reason": info["finish_reason"],
    }
