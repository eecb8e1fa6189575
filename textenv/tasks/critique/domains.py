"""What differs between critique tasks: how input and draft are written, the request to revise, the reward."""

from collections.abc import Sequence
from typing import ClassVar

from textenv.errors import require, unknown
from textenv.scorers.overlap import References, Rouge
from textenv.scorers.weighted import Scorer
from textenv.tasks import packaged
from textenv.tasks.critique.scripts import apply_edit
from textenv.tasks.critique.similarity import exact_match, improvement, similarity

Terms = dict[str, tuple[Scorer, float]]


class Domain:
    """Any input and any draft, for ROUGE."""

    name = "plain"
    # Stands between the input and the draft.
    marker = "\nDraft: "
    layout = "INPUT Draft: DRAFT"
    # A task model that writes one of these has begun another example.
    stops: ClassVar[tuple[str, ...]] = ("---", "Feedback:", "Edit:", "Draft:")

    @property
    def hint(self) -> str:
        return f"The domain {self.name!r} reads `{self.layout}`. The domains are {', '.join(DOMAINS)}."

    def split(self, text: str) -> tuple[str, str] | None:
        """The input and the draft, or None if the text is not laid out so."""
        source, marker, draft = text.rpartition(self.marker.strip())
        return (source.strip(), draft.strip()) if marker else None

    def check(self, source: str, origin: str) -> None:
        require(source, f"{origin}: there is a draft, but no input.")

    def join(self, source: str, draft: str) -> str:
        return source + self.marker + draft

    def request(self, source: str, draft: str, critique: str) -> str:
        return f"{self.join(source, draft)}\nFeedback: {critique}\nEdit:"

    def next_draft(self, draft: str, revision: str) -> str:
        return revision

    def terms(self) -> Terms:
        """The default scorers, with their weights."""
        rouge = Rouge()

        def draft_rouge(draft: Sequence[str], reference: Sequence[References]) -> list[float]:
            return list(map(rouge.score, draft, reference))

        return {"rouge": (rouge, 1.0), "draft_rouge": (draft_rouge, 0.0)}

    def few_shot(self) -> str:
        return packaged("few_shot")[self.name]


class Topics(Domain):
    """Answer a question about a passage. The critique is added to the question, which is then asked again."""

    name = "topics"
    marker = "\n\nAnswer: "
    layout = "PASSAGE Question: QUESTION Answer: DRAFT"
    stops = ("---", "Question:", "Answer:", "Feedback:")

    def check(self, source: str, origin: str) -> None:
        require("Question:" in source, f"{origin}: there is no `Question:`. {self.hint}")

    def request(self, source: str, draft: str, critique: str) -> str:
        question = source.rpartition("Question:")[2].strip()
        return f"{self.join(source, draft)}\n\nQuestion: {question} {critique}\n\nAnswer:"

    def terms(self) -> Terms:
        rouge_1 = Rouge("rouge1")

        def grounding(feedback: Sequence[str], input: Sequence[str]) -> list[float]:
            passages = [source.rpartition("Question:")[0].strip() for source in input]
            pairs = zip(feedback, passages, strict=True)
            return [rouge_1.score(critique, passage) if passage else 0.0 for critique, passage in pairs]

        return super().terms() | {"grounding": (grounding, 0.0)}


class Interscript(Domain):
    """Mend the steps towards a goal. The revision is one edit command."""

    name = "interscript"
    marker = "\nSteps: "
    layout = "Goal: GOAL Steps: 1. STEP 2. STEP"
    stops = ("---", "Feedback:", "Edit:", "Goal:")

    def next_draft(self, draft: str, revision: str) -> str:
        return apply_edit(draft, revision)

    def terms(self) -> Terms:
        return {"rouge": (Rouge(), 1.0)}


class Alphabetize(Domain):
    """Sort a list of words."""

    name = "alphabetize"
    marker = " ||| "
    layout = "WORDS ||| DRAFT"
    stops = ("---", "Feedback:", "Edit:")

    def join(self, source: str, draft: str) -> str:
        return super().join(" ".join(source.split()), " ".join(draft.split()))

    def terms(self) -> Terms:
        return {
            "improvement": (improvement, 1.0),
            "exact_match": (exact_match, 0.0),
            "similarity": (similarity, 0.0),
        }


DOMAINS = {domain.name: domain for domain in (Topics(), Interscript(), Alphabetize(), Domain())}


def domain_named(name: str) -> Domain:
    if name not in DOMAINS:
        raise unknown("domain", str(name), DOMAINS)
    return DOMAINS[name]
