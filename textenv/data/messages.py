"""What a cell may hold: text, or a dialogue as chat messages, ShareGPT's turns or a list of turns."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from textenv.data.images import image_parts, is_image_part
from textenv.errors import InputError

Message = dict[str, Any]
Messages = list[Message]

# Answers are found by their role, so `Assistant` or `gpt` must not pass for another speaker.
ROLES = {
    "system": "system",
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"), "assistant"),
    "function": "tool",
    "function_call": "function_call",
}
SHAREGPT_ROLES = ROLES | dict.fromkeys(("tool", "observation", "function_response"), "tool")
BESIDE_CONTENT = ("tool_calls", "reasoning_content", "reasoning", "thinking", "tool_responses", "tools")
MEDIA = re.compile(r"(?:input_)?(image|audio|video|file)(?:s|_url)?")
USABLE_PARTS = "A message's content may have text parts and, outside the model's own turns, image parts."
Content = str | Messages

# The columns that go to a chat template beside the messages.
TEMPLATE_COLUMNS = {"tools": list, "documents": list, "chat_template_kwargs": dict}
HALF_CHARACTER = re.compile("[\ud800-\udfff]")
OPENS_OBJECT = re.compile(r"""\s*(\[\s*)?\{\s*["']""")
OPENS_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")


def is_message(value: object) -> bool:
    if not isinstance(value, Mapping):
        return False
    return ("role" in value and "content" in value) or ("from" in value and "value" in value)


def role_of(message: Any) -> str | None:
    """The usual name of a raw message's speaker, if it has one."""
    speaker = message.get("role", message.get("from")) if isinstance(message, Mapping) else None
    return SHAREGPT_ROLES.get(str(speaker).strip().lower())


def read_message(given: object, where: str) -> Message:
    """A checked copy. `where` names the message in errors."""
    if not isinstance(given, Mapping) or not isinstance(given.get("role", given.get("from")), str):
        raise _malformed(given, "a string 'role'", where)
    # Tables give every message every key, and templates ask `'tool_calls' in message`.
    message = {key: value for key, value in given.items() if value is not None or key == "content"}
    if "role" not in message:
        speaker = message.pop("from")
        if role_of(given) is None:
            raise InputError(f"{where} is from {speaker!r:.40}. Use one of: {', '.join(SHAREGPT_ROLES)}.")
        message |= {"role": role_of(given), "content": message.pop("value", message.get("content"))}
    if not (role := message["role"].strip().lower()):
        raise _malformed(given, "a string 'role'", where)
    message["role"] = ROLES.get(role, message["role"])
    if message["role"] == "function_call":  # Its content is one call, or a list of them.
        parsed = parse_cell(message.get("content")) or message.get("content")
        calls = [{"type": "function", "function": call} for call in _as_list(parsed)]
        message |= {"role": "assistant", "content": "", "tool_calls": calls}
    elif isinstance(message.get("function_call"), Mapping):  # OpenAI's older form, which no template reads.
        message.setdefault("tool_calls", [{"type": "function", "function": message.pop("function_call")}])
    if len(message) > 2 or not isinstance(message.get("content"), str):
        _check_content(message, where)
    if "tool_calls" in message:
        message["tool_calls"] = [_read_call(call, where) for call in _as_list(message["tool_calls"])]
    return message


def message_text(message: Mapping[str, Any]) -> str:
    """A message's content as one text, without its reasoning and tool calls."""
    return content_text(message.get("content"))


def content_text(content: Any) -> str:
    """The text in a message's `content`. A tool's result may be any JSON value, even one with a `type`."""
    if content is None or isinstance(content, str):
        return content or ""
    if _is_parts(content) and (not content or any(map(_is_written, content))):
        return "".join(part.get("text") or "" for part in content)
    return json.dumps(content, ensure_ascii=False, default=str)


def says_something(message: Message) -> bool:
    has_content = message_text(message).strip() or image_parts([message])
    return bool(has_content) or any(message.get(key) for key in BESIDE_CONTENT)


def unless_plain(answer: Messages) -> Messages | None:
    """None if the answer's text is all that there is to it."""
    is_plain = len(answer) == 1 and len(answer[0]) == 2 and isinstance(answer[0].get("content"), str)
    return None if is_plain else answer


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _is_parts(content: object) -> bool:
    return isinstance(content, list | tuple) and all(map(_is_part, content))


def _is_part(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text") or part.get("type"), str)


def _is_written(part: Mapping[str, Any]) -> bool:
    return str(part.get("type", "text")).endswith(("text", "thinking")) or is_image_part(part)


def _check_content(message: Message, where: str) -> None:
    content = message.get("content")
    # A tool's result is any JSON, in which `file` or `image` may be a key like any other.
    is_result = message["role"] not in ("system", "user", "assistant")
    parts = [part for part in _as_list(content) if isinstance(part, Mapping) and part is not content]
    others = [part for part in parts if not is_image_part(part) or message["role"] == "assistant"]
    kinds = [part.get("type") for part in others]
    kinds += [key for holder in (message, *([] if is_result else others)) for key in holder if holder[key]]
    for kind in kinds:
        if (media := MEDIA.fullmatch(str(kind))) and not (is_result and media[1] == "file"):
            raise InputError(f"{where} holds {media[1]} content ({kind!r}). {USABLE_PARTS}")
    if content is None:
        is_valid = any(message.get(key) for key in BESIDE_CONTENT)
    elif _is_parts(content) and not is_result:
        is_valid = all(isinstance(part.get("text"), str) for part in parts if part.get("type") == "text")
        message["content"] = [{key: part[key] for key in part if part[key] is not None} for part in parts]
    else:
        is_valid = is_result or isinstance(content, str)
    if not is_valid:
        raise _malformed(message, "a string 'content' or a list of text parts", where)


def _read_call(call: Any, where: str) -> dict[str, Any]:
    """Parses arguments that are JSON text, as in OpenAI's logs. Most templates would put the text in quotes."""
    if isinstance(call, Mapping) and call.get("function"):
        return {**call, "function": _read_call(call["function"], where)}
    if isinstance(call, Mapping):
        if not isinstance(text := call.get("arguments"), str):
            return dict(call)
        if isinstance(arguments := parse_cell(text.strip() or "{}"), dict):
            return {**call, "arguments": arguments}
    raise InputError(f"{where}: a call needs to be a JSON object, as do its 'arguments', not {call!r:.100}.")


def _malformed(message: object, needs: str, where: str) -> InputError:
    return InputError(f"{where} needs {needs}, but is {message!r:.100}.")


def read_content(value: Any, origin: str, what: str) -> Content:
    """A cell as text or as messages of our own. None is empty text."""
    value = unpacked(value, origin)
    return checked(from_turns(value) if is_turn_list(value) else value, origin, what)


def checked(value: Any, origin: str, what: str) -> Content:
    """Text as it is, or a copy of chat messages. Either may be empty."""
    content: Content
    if value is None or isinstance(value, str):
        content = text = value or ""
    elif isinstance(value, list | tuple):
        content = [read_message(each, f"{origin}: chat message {n}") for n, each in enumerate(value, 1)]
        text = text_of(content)
    else:
        found = f"{type(value).__name__} {value!r:.100}"
        raise InputError(f"{origin}: the {what} must be text or a list of chat messages, but is {found}.")
    if not text.isascii() and HALF_CHARACTER.search(text):  # Tokenizers fail on these, far from the row.
        raise InputError(f"{origin}: the {what} contains half of a Unicode surrogate pair.")
    return content


def unpacked(value: Any, origin: str) -> Any:
    """A chat as a list, where the cell holds it as JSON text, an array or one message. Else the cell."""
    if not isinstance(value, str):
        value = value.tolist() if hasattr(value, "tolist") else value
        return [value] if is_message(value) else value
    if not OPENS_OBJECT.match(value):
        return value
    parsed = parse_cell(value)
    if parsed is None and OPENS_CHAT.match(value):
        with suppress(ValueError, RecursionError):
            json.JSONDecoder().raw_decode(value.strip())
            return value  # It begins by quoting a chat.
        raise InputError(
            f"{origin}: the messages are stored as one string, which is not valid JSON. Save them as JSON Lines."
        )
    # An answer may well be JSON that has a `role`, so the speaker must be one that chats have.
    if is_message(parsed) and role_of(parsed) == "assistant":
        return [parsed]
    is_chat = isinstance(parsed, list) and any(is_message(each) and role_of(each) for each in parsed)
    return parsed if is_chat else value


def parse_cell(value: Any) -> Any:
    """Returns what a text spells in JSON or, as pandas writes it, in Python, or else None. Other values stay."""
    if not isinstance(value, str):
        return value
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(value.strip())
    return None


def is_chat(value: object) -> bool:
    """Whether an unpacked cell is meant as chat messages, sound or not."""
    if not (isinstance(value, list | tuple) and value and isinstance(value[0], Mapping)):
        return False
    return "role" in value[0] or is_message(value[0])


def text_of(content: Content) -> str:
    return content if isinstance(content, str) else "".join(map(message_text, content))


def is_turn_list(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(turn, str) for turn in value)


def from_turns(turns: list[str]) -> Messages:
    """The human speaks first. Counting back from the end would swap the roles where an answer comes last."""
    return [{"role": "assistant" if n % 2 else "user", "content": turn} for n, turn in enumerate(turns)]


def as_chat(content: Content, role: str) -> Messages:
    if isinstance(content, str):
        return [{"role": role, "content": content}] if content.strip() else []
    return content


def continued(prompt: Content, reply: Messages) -> Messages:
    """The whole dialogue. Some data sets repeat the prompt at the start of the reply, and some do not."""
    start = as_chat(prompt, "user")
    asked = [message_text(message) for message in reply if message["role"] == "user"]
    if not asked:
        return start + reply
    if isinstance(prompt, str):
        repeats = reply[0]["role"] != "assistant" or prompt in asked
        return reply if repeats else start + reply
    known, turns = _turns(start), _turns(reply)
    if any(turns[n : n + len(known)] == known for n in range(len(turns))):
        return reply
    overlap = max(n for n in range(len(known) + 1) if known[len(known) - n :] == turns[:n])
    return start + reply[overlap:]


def split_answer(dialogue: Messages) -> tuple[Messages, Messages]:
    """The turns before the closing answer, and that answer, which is empty if there is none."""
    end = len(dialogue)
    while end and dialogue[end - 1]["role"] == "assistant":
        end -= 1
    return dialogue[:end], dialogue[end:]


def _turns(chat: Messages) -> list[tuple[str, str]]:
    return [(each["role"], message_text(each) + repr(image_parts([each]))) for each in chat]
