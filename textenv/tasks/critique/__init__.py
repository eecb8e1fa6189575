"""`TextGen-Critique-v0`: write the critique that makes a frozen model revise a draft well (RL4F)."""

import inspect
import itertools
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import torch

from textenv.config.importing import imported
from textenv.config.options import as_group, option
from textenv.core.stop_rules import Sample
from textenv.data import Prompt, PromptSource, files, load_prompts
from textenv.data.splits import training_rows
from textenv.envs.task import Task
from textenv.errors import InputError, ScorerError, require, require_choice, require_count
from textenv.lm.loading import ModelSource, TokenizerSource
from textenv.scorers.overlap import References, Rouge, as_references
from textenv.scorers.weighted import Scorer, Scorers, ScorerWeights, WeightedScorers, parameters_of
from textenv.scorers.writers import Cached, Declined, Endpoint, LocalModel, TextGenerator, ask, write
from textenv.tasks import DATA, packaged, with_default_weights
from textenv.tasks.critique.word_lists import exact_match, improvement, similarity, word_lists

__all__ = ["CritiqueTask", "Round", "editor_examples", "warm_start"]

DomainName = Literal["topics", "interscript", "alphabetize", "plain"]
WriterSource = TextGenerator | Mapping[str, Any] | ModelSource
DEFAULT_MODEL = "google/flan-t5-small"
LISTS = {"train": 8000, "test": 600}
SEPARATOR = "\n\n---\n\n"
FUNCTION_NAME = re.compile(r"(.+\.py|[\w.]+):(\w+)")

INSERT = re.compile(r"insert\s+['\"‘“](.+)['\"’”]\s+(before|after)\s+(\d+)", re.IGNORECASE)  # noqa: RUF001
REMOVE = re.compile(r"remove\s+(\d+)", re.IGNORECASE)
REORDER = re.compile(r"reorder\s+(\d+)\s*,\s*(\d+)", re.IGNORECASE)

PREFIX = "critique: "
GIVEN_PREFIX = re.compile(rf"\A{PREFIX}", re.IGNORECASE)


@dataclass(frozen=True)
class Domain:
    """Reads rows into cases: prompts for the critic, with the fields `input`, `draft` and maybe `reference`.

    :param marker: stands between the input and the draft
    :param stops: a task model that writes one of these has begun another example
    """

    name: str
    layout: str
    marker: str
    stops: tuple[str, ...]

    def read(self, source: PromptSource, column: str | None = None) -> list[Prompt]:
        return list(map(self.as_case, load_prompts(source, column)))

    def as_case(self, prompt: Prompt) -> Prompt:
        if prompt.text is None:
            raise InputError(f"{prompt.origin}: a critique task takes text, not chat messages.")
        text, fields = GIVEN_PREFIX.sub("", prompt.text), dict(prompt.fields)
        hint = f"The domain {self.name!r} reads `{self.layout}`. The domains are {', '.join(DOMAINS)}."
        if (draft := fields.get("draft")) is None:
            source, marker, draft = map(str.strip, text.rpartition(self.marker.strip()))
            problem = f"there is no `{self.marker.strip()}` before a draft, and no column 'draft'"
            require(marker, f"{prompt.origin}: {problem}. {hint}")
        else:
            require(isinstance(draft, str), f"{prompt.origin}: the draft must be text, not {draft!r:.80}.")
            is_case = isinstance(fields.get("input"), str) and text == self._join(fields["input"], draft)
            source, draft = fields["input"] if is_case else text.strip(), draft.strip()
        if self.name == "topics":
            require("Question:" in source, f"{prompt.origin}: there is no `Question:`. {hint}")
        require(source, f"{prompt.origin}: there is a draft, but no input.")
        if "summary" in fields:
            fields.setdefault("reference", fields["summary"])
        return self.with_draft(replace(prompt, fields=fields | {"input": source}), draft)

    def with_draft(self, case: Prompt, draft: str) -> Prompt:
        text = PREFIX + self._join(case.fields["input"], draft)
        return replace(case, text=text, fields=case.fields | {"draft": draft})

    def request(self, case: Prompt, critique: str) -> str:
        """Returns what the task model reads after its examples. On one line, a critique cannot pose as a field."""
        text, critique = self._join(case.fields["input"], case.fields["draft"]), " ".join(critique.split())
        if self.name != "topics":
            return f"{text}\nFeedback: {critique}\nEdit:"
        question = case.fields["input"].rpartition("Question:")[2].strip()
        return f"{text}\n\nQuestion: {question} {critique}\n\nAnswer:"

    def terms(self) -> dict[str, Scorer]:
        """Returns the default scorers. The first is the reward, and the others have weight 0."""
        if self.name == "alphabetize":
            return {"improvement": improvement, "exact_match": exact_match, "similarity": similarity}
        rouge, rouge_1 = Rouge(), Rouge("rouge1")

        def draft_rouge(draft: Sequence[str], reference: Sequence[References]) -> list[float]:
            return list(map(rouge.score, draft, reference))

        def grounding(feedback: Sequence[str], input: Sequence[str]) -> list[float]:
            passages = [source.rpartition("Question:")[0].strip() for source in input]
            pairs = zip(feedback, passages, strict=True)
            return [rouge_1.score(critique, passage) if passage else 0.0 for critique, passage in pairs]

        terms: dict[str, Scorer] = {"rouge": rouge}
        if self.name != "interscript":
            terms["draft_rouge"] = draft_rouge
        return terms | {"grounding": grounding} if self.name == "topics" else terms

    def _join(self, source: str, draft: str) -> str:
        if self.name == "alphabetize":
            source, draft = " ".join(source.split()), " ".join(draft.split())
        return source + self.marker + draft


TOPICS_STOPS = ("---", "Question:", "Answer:", "Feedback:")
EDIT_STOPS = ("---", "Feedback:", "Edit:")
DOMAINS = {
    domain.name: domain
    for domain in (
        Domain("topics", "PASSAGE Question: QUESTION Answer: DRAFT", "\n\nAnswer: ", TOPICS_STOPS),
        Domain("interscript", "Goal: GOAL Steps: 1. STEP 2. STEP", "\nSteps: ", (*EDIT_STOPS, "Goal:")),
        Domain("alphabetize", "WORDS ||| DRAFT", " ||| ", EDIT_STOPS),
        Domain("plain", "INPUT Draft: DRAFT", "\nDraft: ", (*EDIT_STOPS, "Draft:")),
    )
}


@dataclass(frozen=True)
class Round:
    """One critique and what came of it. `draft` is what the next round would read."""

    critique: str
    revision: str
    draft: str


class CritiqueTask(Task):
    """Write the critique that makes a frozen model revise a draft well.

    :param prompts: rows of `text` and `summary`, or of `prompt`, `draft` and `reference`
    :param scorer: is given each revision as its completion; by default the domain's reward
    :param domain: "topics", "interscript", "alphabetize", or "plain" for any input and draft
    :param task_model: revises. A hub name or folder, a function from prompts to texts or its name as
        file.py:function, or a dict of the options of an Endpoint (with `url`) or a LocalModel.
    :param few_shot: a text file that opens the task model's prompt; by default the domain's own examples,
        and with "" none
    :param cache: a file that keeps the task model's answers from run to run
    :param max_revision_tokens: the task model's token budget
    """

    extra_scorer_arguments = ("feedback",)
    tokenizer: TokenizerSource = option(DEFAULT_MODEL)
    max_new_tokens: int = option(50)
    task_model: WriterSource = option(DEFAULT_MODEL)
    max_revision_tokens: int = option(150, ge=1)

    def __init__(
        self,
        *,
        domain: DomainName = "topics",
        few_shot: str | os.PathLike[str] | None = None,
        cache: str | None = None,
        **options: Any,
    ) -> None:
        self.domain = _domain_named(domain)
        self._cache = cache
        scorers = WeightedScorers(options.get("scorer")).scorers.values()
        # If no scorer reads a revision, no draft is needed and no task model is loaded.
        reads_text = any(parameters_of(each).keys() != {"completion_ids"} for each in scorers)
        self._revises = reads_text or options.get("scorer") is None
        super().__init__(**options)
        name = os.fspath(few_shot or "")
        own = packaged("few_shot")[domain] if few_shot is None else ""
        examples = (files.read_text(files.locate(name), name) if name else own).strip()
        self._opening = examples and examples + SEPARATOR
        if self._revises:
            _ = self._writer  # Loaded now, so that a wrong name shows before any training.

    def revise(self, cases: Sequence[Prompt], critiques: Sequence[str]) -> list[str]:
        """Asks the task model to revise each draft by its critique."""
        prompts = [self._opening + self.domain.request(*pair) for pair in zip(cases, critiques, strict=True)]
        try:
            texts = write(self._writer, prompts, self.max_revision_tokens, self.domain.stops)
        except Exception as error:
            raise ScorerError(f"The task model failed: {type(error).__name__}: {error}") from error
        return [text if isinstance(text, Declined) else " ".join(text.split()) for text in texts]

    def refine(
        self, critic: WriterSource, rounds: int = 1, prompts: PromptSource | None = None
    ) -> list[list[Round]]:
        """Critiques and revises each draft `rounds` times, each round on the result of the one before.

        :param critic: a function from prompts to critiques, such as `agent.generate`, or a model's name or folder
        :param prompts: by default the task's own. They need no reference.
        :return: each prompt's rounds
        """
        require_count(rounds=rounds)
        cases = self.domain.read(self.prompts if prompts is None else prompts)
        critic = as_writer(critic)
        histories: list[list[Round]] = [[] for _ in cases]
        for _ in range(rounds):
            critiques = ask(critic, [str(case.text) for case in cases], max_new_tokens=self.max_new_tokens)
            for row, revision in enumerate(self.revise(cases, critiques)):
                draft = cases[row].fields["draft"]
                if not isinstance(revision, Declined):
                    draft = apply_edit(draft, revision) if self.domain.name == "interscript" else revision
                histories[row].append(Round(critiques[row], revision, draft))
                cases[row] = self.domain.with_draft(cases[row], draft)
        return histories

    @cached_property
    def _writer(self) -> TextGenerator:
        writer = as_writer(self.task_model)
        return writer if self._cache is None else Cached(writer, self._cache)

    def _load_prompts(self, source: PromptSource | None, column: str | None) -> list[Prompt]:
        source = _default_cases(self.domain) if source is None else source
        cases = (self.domain.read if self._revises else load_prompts)(source, column)
        for case in cases if self.scorer is None else ():
            as_references(case.fields.get("reference"), f"{case.origin}: the 'summary' or 'reference'")
        return cases

    def _build_scorers(self, weights: ScorerWeights | None) -> WeightedScorers:
        if not self._revises:
            return WeightedScorers(self.scorer, weights)
        if self.scorer is not None:
            return RevisionScorers(self.scorer, weights, self)
        terms = self.domain.terms()
        return RevisionScorers(terms, with_default_weights(weights, dict.fromkeys([*terms][1:], 0.0)), self)


class RevisionScorers(WeightedScorers):
    """Gives scorers each revision as the completion, and the critique as the column `feedback`."""

    def __init__(self, scorers: Scorers, weights: ScorerWeights | None, task: CritiqueTask) -> None:
        super().__init__(scorers, weights)
        self.task = task

    def __call__(
        self, samples: Sequence[Sample], has_other_terms: Sequence[bool] = ()
    ) -> list[dict[str, float]]:
        # A prompt that was set through `reset` has not been read yet.
        cases = [self.task.domain.as_case(sample.prompt) for sample in samples]
        revisions = self.task.revise(cases, [sample.completion for sample in samples])
        revised = []
        for sample, case, revision in zip(samples, cases, revisions, strict=True):
            prompt = replace(case, fields=case.fields | {"feedback": sample.completion})
            revised.append(replace(sample, prompt=prompt, completion=revision))
        # A server that declines to revise says nothing about the critique, so NaN leaves the episode out.
        skipped = dict.fromkeys(self.scorers, math.nan)
        pairs = zip(revisions, super().__call__(revised, has_other_terms), strict=True)
        return [dict(skipped) if isinstance(revision, Declined) else terms for revision, terms in pairs]


def as_writer(source: WriterSource) -> TextGenerator:
    """Takes a function or its name, a model or its name, or a dict of `Endpoint`'s or `LocalModel`'s options."""
    if isinstance(source, Mapping):
        return as_group(Endpoint if "url" in source else LocalModel, dict(source))
    if isinstance(source, str):
        require("://" not in source, "An endpoint needs its model's name too. Write {url: URL, model: NAME}.")
        if FUNCTION_NAME.fullmatch(source):
            return as_writer(imported(source))
    if isinstance(source, str | os.PathLike | torch.nn.Module):
        return LocalModel(source)
    is_function = callable(source) and not inspect.isclass(source)
    require(is_function, f"Expected a function, a model, a name or a dict of settings, not {source!r:.80}.")
    return source


def warm_start(
    prompts: PromptSource | None = None, domain: DomainName = "topics", count: int | None = None
) -> list[dict[str, str]]:
    """Rows for supervised training: what the critic reads in the env, and the gold critique.

    :param prompts: rows whose critique is in `critique` or else in `summary`; by default the domain's own.
        If they have a column `split`, only the train rows are taken.
    :param count: take only the first so many
    """
    cases = _train_cases(prompts, domain)
    require(count is None or 1 <= count <= len(cases), f"count must be from 1 to {len(cases)}, not {count}.")
    column = "critique" if any("critique" in case.fields for case in cases) else "summary"
    return [
        {"prompt": str(case.text), "completion": critique}
        for case in cases[:count]
        for critique in as_references(case.fields.get(column), f"{case.origin}: the critique in {column!r}")
    ]


def editor_examples(
    prompts: PromptSource | None = None, domain: DomainName = "topics"
) -> list[dict[str, str]]:
    """Rows for supervised training of a task model: what it reads in an env with `few_shot=""`, and the revision.

    :param prompts: rows with a `critique`, and in `summary` or `reference` the revision that it asks for; by
        default the domain's own. If they have a column `split`, only the train rows are taken.
    """
    rows = []
    for case in _train_cases(prompts, domain):
        critiques = as_references(case.fields.get("critique"), f"{case.origin}: the critique in 'critique'")
        revisions = as_references(case.fields.get("reference"), f"{case.origin}: the revision in 'summary'")
        for critique, revision in itertools.product(critiques, revisions):
            rows.append({"prompt": DOMAINS[domain].request(case, critique), "completion": revision})
    return rows


def _domain_named(name: str) -> Domain:
    require_choice("domain", name, DOMAINS)
    return DOMAINS[name]


def _train_cases(prompts: PromptSource | None, name: str) -> list[Prompt]:
    domain = _domain_named(name)
    cases = domain.read(_default_cases(domain) if prompts is None else prompts)
    return [cases[index] for index in training_rows(cases)]


def _default_cases(domain: Domain) -> Sequence[Any]:
    require(domain.name != "plain", "The domain 'plain' has no prompts of its own. Pass `prompts`.")
    if domain.name != "alphabetize":
        return load_prompts(DATA / f"{domain.name}.jsonl")
    return [
        row | {"split": split}
        for seed, (split, count) in enumerate(LISTS.items())
        for row in word_lists(count, seed=seed)
    ]


def apply_edit(script: str, command: str) -> str:
    """Applies an Interscript command to numbered steps. One that is unreadable or names no step does nothing."""
    steps = _steps(script)
    command = command.strip().removesuffix(".")
    places = {str(number): number - 1 for number in range(1, len(steps) + 1)}
    if (match := INSERT.fullmatch(command)) and match[3] in places:
        steps.insert(places[match[3]] + (match[2].lower() == "after"), match[1])
    elif (match := REMOVE.fullmatch(command)) and match[1] in places:
        del steps[places[match[1]]]
    elif (match := REORDER.fullmatch(command)) and match[1] in places and match[2] in places:
        first, second = places[match[1]], places[match[2]]
        steps[first], steps[second] = steps[second], steps[first]
    else:
        return script
    return " ".join(f"{number}. {step}" for number, step in enumerate(steps, 1))


def _steps(script: str) -> list[str]:
    """Splits a script. Only the next number in the count begins a step, so a step may hold other numbers."""
    if not script.startswith("1."):
        return []
    steps: list[str] = []
    rest = script.removeprefix("1.")
    while mark := re.search(rf"\s{len(steps) + 2}\.\s", rest):
        steps.append(rest[: mark.start()].strip())
        rest = rest[mark.end() :]
    return [*steps, rest.strip()]
