"""Tells a reasoning model's answer from the thoughts that come before it."""

from textenv.core.chat_template import ChatTemplate

# What opens a block of thought, and what closes it.
THOUGHT_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|channel>": "<channel|>",
    "<|channel|>analysis": "<|channel|>final<|message|>",
}


def after_thoughts(text: str) -> str:
    """Empty if the thoughts never end. The opening tag may be missing, since a template may have written it."""
    for closing in THOUGHT_TAGS.values():
        text = text.rpartition(closing)[2]
    return "" if any(opening in text for opening in THOUGHT_TAGS) else text


def skipped_thoughts(template: ChatTemplate) -> str | None:
    """What leads from the generation prompt to the answer. None if the template has no place for thoughts."""
    question = [{"role": "user", "content": "QUESTION"}]
    asked = template.render(question, add_generation_prompt=True).rpartition("QUESTION")[2]
    answered = template.render([*question, {"role": "assistant", "content": "ANSWER"}])
    answered = answered.rpartition("QUESTION")[2].partition("ANSWER")[0]
    lead = answered.removeprefix(asked) if answered.startswith(asked) else ""
    for opening, closing in THOUGHT_TAGS.items():
        if opening in (asked + lead).rpartition(closing)[2]:
            return f"{lead}\n{closing}\n\n"
    has_empty_block = any(closing in asked for closing in THOUGHT_TAGS.values())
    return lead if lead.strip() or has_empty_block else None
