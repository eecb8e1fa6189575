"""What a cell may hold: text, or a dialogue as chat messages, a list of turns or a transcript."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from textenv.errors import InputError, require

Messages = list[dict[str, Any]]
Content = str | Messages

HALF_CHARACTER = re.compile("[\ud800-\udfff]")
CHAT_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content)["']""")
SPEAKER = re.compile(r"\r?\n\r?\n(Human|Assistant):")
ROLES = {"Human": "user", "Assistant": "assistant"}


def check_content(value: object, origin: str, what: str) -> None:
    """Passes text, chat messages and None, empty or not."""
    if isinstance(value, list | tuple):
        for number, message in enumerate(value, 1):
            for key in ("role", "content"):
                if not (isinstance(message, Mapping) and isinstance(message.get(key), str)):
                    raise InputError(
                        f"{origin}: chat message {number} needs a string {key!r}, as in "
                        f'{{"role": "user", "content": "Hello"}}, but is {message!r:.100}.'
                    )
            require(message["role"].strip(), f"{origin}: chat message {number} has an empty role.")
    elif not (value is None or isinstance(value, str)):
        found = f"{type(value).__name__} {value!r:.100}"
        raise InputError(f"{origin}: the {what} must be text or a list of chat messages, but is {found}.")
    if HALF_CHARACTER.search(text_of(value)):  # Tokenizers fail on these, far from the row.
        raise InputError(f"{origin}: the {what} contains half of a Unicode surrogate pair.")


def refuse_chat_as_text(value: object, origin: str) -> None:
    if isinstance(value, str) and CHAT_AS_TEXT.match(value):
        raise InputError(f"{origin}: the messages are stored as one string. Save them as JSON Lines.")


def read_content(value: Any, origin: str, what: str) -> Content:
    """A cell as text or as messages of our own. None is empty text."""
    if is_turn_list(value):
        value = from_turns(value)
    refuse_chat_as_text(value, origin)
    check_content(value, origin, what)
    if isinstance(value, list | tuple):
        return [{**message, "role": _usual_role(message["role"])} for message in value]
    return value or ""


def _usual_role(role: str) -> str:
    """Answers are found by their role, so `Assistant` must not pass for another speaker."""
    plain = role.strip().lower()
    return plain if plain in ("system", "user", "assistant") else role


def message_text(message: Mapping[str, Any]) -> str:
    """A message's content as one text, without its reasoning and tool calls."""
    content = message.get("content")
    if isinstance(content, list | tuple):
        return "".join(part.get("text") or "" for part in content)
    return content or ""


def text_of(content: Any) -> str:
    if isinstance(content, list | tuple):
        return "".join(map(message_text, content))
    return content or ""


def is_turn_list(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(turn, str) for turn in value)


def refuse_table_as_lists(first: object, origin: str, columns: Collection[str]) -> None:
    """A header and rows saved as lists look just like dialogues."""
    if isinstance(first, list) and is_turn_list(first) and any(cell.lower() in columns for cell in first):
        raise InputError(
            f"{origin}: {first!r:.100} looks like a header. Save each row as an object, or use CSV."
        )


def from_turns(turns: list[str]) -> Messages:
    """The human speaks first. Counting back from the end would swap the roles where an answer comes last."""
    return [{"role": "assistant" if n % 2 else "user", "content": turn} for n, turn in enumerate(turns)]


def is_transcript(content: Content) -> bool:
    opens = isinstance(content, str) and content.lstrip().startswith("Human:")
    return opens and "Assistant" in SPEAKER.findall(text_of(content))


def from_transcript(text: str) -> Messages:
    """Splits `Human: ... Assistant: ...`. The last turn begins at the last label."""
    _, *parts = SPEAKER.split("\n\n" + text.lstrip())
    *earlier, last = zip(parts[::2], parts[1::2], strict=True)
    turns: list[tuple[str, list[str]]] = []
    for speaker, words in earlier:
        # A repeated label is something that the speaker wrote, and many templates refuse a role twice running.
        if turns and turns[-1][0] == speaker:
            turns[-1][1].append(f"\n\n{speaker}:{words}")
        else:
            turns.append((speaker, [words]))
    turns.append((last[0], [last[1]]))
    return [{"role": ROLES[speaker], "content": "".join(words).strip()} for speaker, words in turns]


def as_chat(content: Content, role: str) -> Messages:
    if isinstance(content, str):
        return [{"role": role, "content": content}] if content.strip() else []
    return content


def continued(prompt: Content, reply: Messages) -> Messages:
    """The whole dialogue. Some data sets repeat the prompt at the start of the reply, and some do not."""
    start = as_chat(prompt, "user")
    if isinstance(prompt, str):
        repeats = any(message["role"] == "user" for message in reply)
    else:
        repeats = reply[: len(start)] == start
    return reply if repeats else start + reply
