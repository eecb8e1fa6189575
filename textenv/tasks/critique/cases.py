"""Reads the paper's `text`/`summary` files, and tables that have the draft in a column of its own."""

import re
from dataclasses import replace

from textenv.data import Prompt, PromptSource, load_prompts
from textenv.errors import InputError, require
from textenv.tasks.critique.domains import Domain

PREFIX = "critique: "
GIVEN_PREFIX = re.compile(rf"\A{PREFIX}", re.IGNORECASE)
REFERENCE_COLUMNS = ("reference", "summary")


def read_cases(source: PromptSource, domain: Domain, column: str | None = None) -> list[Prompt]:
    return [as_case(prompt, domain) for prompt in load_prompts(source, column)]


def as_case(prompt: Prompt, domain: Domain) -> Prompt:
    """What the critic reads, with the fields `input`, `draft` and, if the row has one, `reference`."""
    if prompt.text is None:
        raise InputError(f"{prompt.origin}: a critique task takes text, not chat messages.")
    text, fields = GIVEN_PREFIX.sub("", prompt.text), dict(prompt.fields)
    if (draft := fields.get("draft")) is None:
        if not (parts := domain.split(text)):
            raise InputError(
                f"{prompt.origin}: there is no `{domain.marker.strip()}` before a draft, "
                f"and no column 'draft'. {domain.hint}"
            )
        source, draft = parts
    else:
        require(isinstance(draft, str), f"{prompt.origin}: the draft must be text, not {draft!r:.80}.")
        is_case = isinstance(fields.get("input"), str) and text == domain.join(fields["input"], draft)
        source, draft = fields["input"] if is_case else text.strip(), draft.strip()
    domain.check(source, prompt.origin)
    if name := next((name for name in REFERENCE_COLUMNS if name in fields), None):
        fields["reference"] = fields[name]
    return with_draft(replace(prompt, fields=fields | {"input": source}), draft, domain)


def with_draft(case: Prompt, draft: str, domain: Domain) -> Prompt:
    text = PREFIX + domain.join(case.fields["input"], draft)
    return replace(case, text=text, fields=case.fields | {"draft": draft})
