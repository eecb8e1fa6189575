"""Applies an Interscript edit command to numbered steps, so that they can be critiqued again."""

import re

INSERT = re.compile(r"insert\s+['\"‘“](.+)['\"’”]\s+(before|after)\s+(\d{1,9})", re.IGNORECASE)  # noqa: RUF001
REMOVE = re.compile(r"remove\s+(\d{1,9})", re.IGNORECASE)
REORDER = re.compile(r"reorder\s+(\d{1,9})\s*,\s*(\d{1,9})", re.IGNORECASE)


def apply_edit(script: str, command: str) -> str:
    """A command that cannot be read, or that names no step of the script, changes nothing."""
    steps = _steps(script)
    places = range(len(steps))
    command = command.strip().removesuffix(".")
    if (said := INSERT.fullmatch(command)) and int(said[3]) - 1 in places:
        steps.insert(int(said[3]) - (said[2].lower() == "before"), said[1])
    elif (said := REMOVE.fullmatch(command)) and int(said[1]) - 1 in places:
        del steps[int(said[1]) - 1]
    elif (said := REORDER.fullmatch(command)) and all(int(number) - 1 in places for number in said.groups()):
        first, second = (int(number) - 1 for number in said.groups())
        steps[first], steps[second] = steps[second], steps[first]
    else:
        return script
    return " ".join(f"{number}. {step}" for number, step in enumerate(steps, 1))


def _steps(script: str) -> list[str]:
    """Only the next number in the count begins a step, so a step may hold other numbers."""
    if not script.startswith("1."):
        return []
    steps: list[str] = []
    rest = script.removeprefix("1.")
    while mark := re.search(rf"\s{len(steps) + 2}\.\s", rest):
        steps.append(rest[: mark.start()].strip())
        rest = rest[mark.end() :]
    return [*steps, rest.strip()]
