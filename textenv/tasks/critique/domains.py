"""What differs between critique tasks: how input and draft are written, the request to revise, the reward."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from textenv.data import Prompt, PromptSource, load_prompts
from textenv.errors import InputError, require
from textenv.scorers.overlap import References, Rouge
from textenv.scorers.weighted import Scorer
from textenv.tasks.critique.word_lists import exact_match, improvement, similarity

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
