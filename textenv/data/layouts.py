"""Puts a prompt together from a row's columns: system prompt, history, context, instruction and input."""

import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from textenv.data import columns, images, messages
from textenv.data.columns import Table, cell, is_missing, take
from textenv.data.messages import TEMPLATE_COLUMNS, Content, Messages, as_chat, checked, is_turn_list, text_of
from textenv.errors import InputError

HISTORY_COLUMNS = ("history", "chat_history")
CONTEXT_COLUMNS = ("context", "passage")
IMAGE_COLUMNS = ("image", "images")
MEDIA_COLUMNS = ("audio", "audios", "video", "videos")
PLACEHOLDER = re.compile(r"<(audio|video)>")


class Layout:
    """Where a prompt's parts are. `prompt` is "" if the answers' columns hold whole dialogues.

    A column that the user has named is the whole prompt, except that beside `answers`, an `instruction` is
    still followed by its `input`.
    """

    def __init__(
        self, table: Table, prompt: str, answers: Sequence[str] = (), is_named: bool = False
    ) -> None:
        def others(*names: str) -> list[str]:
            return [column for column in table.filled(*names) if column not in (prompt, *answers)]

        def passages(*names: str) -> list[str]:
            return [column for column in others(*names) if _is_passage(table.example(column))]

        self.prompt = prompt
        self.holds_conversations = prompt in table.present(*columns.CONVERSATION_COLUMNS)
        self.is_prompt_column = prompt in table.present("prompt")
        is_text = not messages.is_chat(table.example(prompt))
        is_instruction = is_text and prompt in table.present("instruction")
        is_question = is_text and prompt in table.present("question", "user", *columns.RARER_PROMPT_COLUMNS)
        # The texts that make the last user turn, in order.
        self.parts = [prompt]
        self.system: list[str] = []
        self.history: list[str] = []
        if is_named:
            self.parts += passages("input") if is_instruction and answers else []
        else:
            self.system = table.holding(str, *others(*columns.SYSTEM_COLUMNS))
            self.history = [each for each in others(*HISTORY_COLUMNS) if _is_history(table.example(each))]
            self.history += [each for each in others("context") if each in table.with_chats()]
            if is_instruction:
                self.parts += passages(*CONTEXT_COLUMNS, "input", "question")
            elif is_question:
                self.parts = [*passages(*CONTEXT_COLUMNS), prompt, *passages("input")]
        self.media = others(*MEDIA_COLUMNS)
        self.images = others(*IMAGE_COLUMNS)
        self.has_images = any(images.looks_like_images(cell(table.examples, each)) for each in self.images)
        # Paths of images start beside the file that names them.
        source = Path(table.name).expanduser()
        self.folder = source if source.is_dir() else source.parent
        self.for_template = [name for name in TEMPLATE_COLUMNS if table.present(name)]
        tools = _template_value("tools", cell(table.examples, "tools"))
        has_tools = isinstance(tools, list) and any(map(_is_tool_schema, tools))
        # All rows alike, or those with no system prompt would reach the model without its template.
        self.makes_chats = bool(
            self.system or self.history or self.has_images or (has_tools and not is_named)
        )
        self.is_sharegpt = any("role" not in table.example(column)[0] for column in table.with_chats())

        watched = others(*columns.SYSTEM_COLUMNS, *HISTORY_COLUMNS, *CONTEXT_COLUMNS)
        watched += others("input", "instruction", "choices", "options")
        watched += [column for column in self.media if column not in passages(column)]
        if (is_instruction or is_question) and not is_named and not table.contains("text", prompt):
            watched += others("text")
        unused = [column for column in watched if column not in (*self.parts, *self.system, *self.history)]
        holder = prompt or next(iter(answers), "")
        if unseen := [repr(column) for column in unused if holder and not table.contains(holder, column)]:
            warnings.warn(
                f"{table.name}: the prompts are read from {holder!r}, and the model will not see "
                f"{' or '.join(unseen)}. Put what it needs in the prompt; the usual columns are joined only "
                "without `prompt_column`. To keep a column for scorers alone, give it another name.",
                stacklevel=3,
            )

    def take(
        self, row: Mapping[str, Any], origin: str, answers: Sequence[Content] = ()
    ) -> tuple[Content, dict[str, Any]]:
        """Returns the prompt, without its system prompt, history and `answers`, and the columns for scorers."""
        value, fields = take(row, self.prompt, origin)
        if len(self.parts) > 1:
            texts = [_passage(row, column, origin) for column in self.parts]
            # A context with no question asks nothing.
            is_asked = self.parts[0] == self.prompt or not is_missing(value)
            value, fields = "\n\n".join(dict.fromkeys(filter(None, texts))) if is_asked else "", dict(row)
        elif is_turn_list(value) and (self.holds_conversations or answers):
            value = messages.from_turns(value)
        prompt = checked(messages.unpacked(value, origin), origin, "prompt")
        if answers and isinstance(prompt, list):
            before, last = messages.split_answer(prompt)
            endings = [text_of(as_chat(answer, "assistant")[-1:]).strip() for answer in answers]
            if self.holds_conversations or text_of(last).strip() in filter(None, endings):
                return before, fields
        return prompt, fields

    def finish(self, content: Content, fields: dict[str, Any], origin: str) -> Content:
        """Adds the system prompt, the history and the images, and parses the template's columns in `fields`."""
        if self.makes_chats and (chat := as_chat(content, "user")):
            content = self._with_system_and_history(chat, fields, origin)
        content = self.with_images(content, fields, origin)
        for column in self.media:
            is_used = isinstance(content, list) or PLACEHOLDER.search(content)
            if is_used and not is_missing(cell(fields, column)):
                raise InputError(
                    f"{origin}: the prompt comes with the column {column!r}, and only text and images can be used. "
                    "If the prompt does not need it, remove or rename the column."
                )
        for name in self.for_template:
            value = _template_value(name, cell(fields, name))
            is_text = isinstance(value, str) or (name == "tools" and is_turn_list(value))
            if is_text and isinstance(content, list):
                raise InputError(
                    f"{origin}: {name!r} goes to the chat template, and must be JSON objects, but is "
                    f"{value!r:.100}. If it means something else, rename the column."
                )
            if name == "tools" and self.is_sharegpt and isinstance(value, list):
                value = list(map(_as_function, value))
            if columns.resolve(fields, name) and (value is not None or isinstance(content, list)):
                fields[name] = value
        return content

    def with_images(self, content: Content, fields: dict[str, Any], origin: str) -> Content:
        """Reads the images of a chat and of its row. Those in `fields` are replaced by what was read."""
        if isinstance(content, str) or not content:
            return content
        given = []
        for column in self.images:
            if not is_missing(value := cell(fields, column)):
                value = messages.parse_cell(value) if isinstance(value, str) and value[0] == "[" else value
                is_list = isinstance(value, list | tuple)
                where = f"{origin}, column {column!r}"
                read = [
                    images.read_image(each, where, self.folder) for each in (value if is_list else [value])
                ]
                fields[column] = read if is_list else read[0]
                given += read
        return images.with_images(content, given, origin, self.folder)

    def _with_system_and_history(self, chat: Messages, row: Mapping[str, Any], origin: str) -> Messages:
        for column in self.history:
            earlier = _history(cell(row, column), origin)
            start = int(chat[0]["role"] == "system" and earlier[:1] != chat[:1])
            if chat[start : start + len(earlier)] != earlier:
                chat = chat[:start] + earlier + chat[start:]
        for column in self.system:
            text = _passage(row, column, origin)
            has_own = chat[0]["role"] == "system"
            own = chat[0] if has_own else {"role": "system"}
            if text.strip() not in text_of([own]):
                # One turn for both, since many templates refuse a second or drop it.
                joined = checked("\n\n".join(filter(None, [text, text_of([own])])), origin, "system prompt")
                chat = [own | {"content": joined}, *chat[has_own:]]
        return chat


def _template_value(name: str, value: Any) -> Any:
    """Parses a cell of one of the template's columns if it is JSON text. A blank one is None."""
    if isinstance(value, str | float) and (is_missing(value) or value == "null"):
        return None
    found = messages.parse_cell(value)
    return found if isinstance(found, TEMPLATE_COLUMNS[name]) else value


def _is_tool_schema(tool: object) -> bool:
    return isinstance(tool, Mapping) and ("function" in tool or "parameters" in tool)


def _as_function(tool: Any) -> Any:
    """Puts one of ShareGPT's bare schemas under `function`, where templates look for it."""
    return {"type": "function", "function": tool} if isinstance(tool, Mapping) and "name" in tool else tool


def _is_passage(value: object) -> bool:
    return type(value) in (str, int, float) or is_turn_list(value)


def _passage(row: Mapping[str, Any], column: str, origin: str) -> str:
    if is_missing(value := cell(row, column)):
        return ""
    if not _is_passage(value):
        raise InputError(f"{origin}: {column!r} must be text, but is {type(value).__name__} {value!r:.100}.")
    return "\n\n".join(value) if isinstance(value, list) else str(value)


def _is_history(value: object) -> bool:
    """Numbers, and text that spells no list, are some other kind of history, such as a price's or a patient's."""
    turns = messages.parse_cell(value)
    return isinstance(turns, list | tuple) and not any(isinstance(turn, int | float) for turn in turns)


def _history(value: Any, origin: str) -> Messages:
    """Reads earlier turns, as chat messages, as a list of turns, or as Alpaca's `[question, answer]` pairs."""
    turns = [] if is_missing(value) else messages.parse_cell(value)
    if isinstance(turns, list | tuple):
        if all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in turns):
            turns = [turn for pair in turns for turn in pair]
        if not turns or messages.is_chat(turns) or (is_turn_list(turns) and len(turns) % 2 == 0):
            return as_chat(messages.read_content(turns, origin, "history"), "user")
    raise InputError(
        f"{origin}: the history must be chat messages or [question, answer] pairs, but is {value!r:.100}."
    )
