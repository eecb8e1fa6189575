"""From rows to text to imitate: prompts with their answers, dialogues, or plain text."""

from collections.abc import Iterator, Mapping
from typing import Any

from textenv.data import pairs, records
from textenv.data.columns import Columns, Keys, take
from textenv.data.content import (
    Content,
    Messages,
    as_chat,
    check_content,
    continued,
    is_turn_list,
    read_content,
    refuse_table_as_lists,
)
from textenv.data.records import Demonstration, Loaded, Pair
from textenv.data.rows import PROMPT_COLUMNS, Source, is_blank, read_rows, source_name
from textenv.errors import InputError, require

ANSWER_COLUMNS = ("completion", "answer", "response", "output", "summary")
# Each answer has its own list of the turns before it, so memory grows with the square of the turns.
MAX_TURNS = 1000
ANSWER_OPTION = "`answer_column`"

Results = Iterator[Demonstration | str]


def load_demonstrations(
    source: Source, prompt_column: str | None = None, answer_column: str | None = None
) -> Loaded[Demonstration]:
    """Reads prompts with answers, dialogues, or pairs, from any source that `load_prompts` takes.

    A dialogue gives one demonstration for each assistant turn, a list of answers one for each answer, and
    a pair its chosen answer. Empty ones are left out and counted. A malformed row raises `InputError`.
    """
    given = [str(column) for column in (prompt_column, answer_column) if column is not None]
    expected = given or [*PROMPT_COLUMNS, *ANSWER_COLUMNS, *pairs.SIDES]
    name = source_name(source)
    rows = list(read_rows(source, expected))
    require(rows, f"{name} has no demonstrations.")
    refuse_table_as_lists(rows[0][1], rows[0][0], expected)
    columns = Columns(rows, name)
    prompt = [] if prompt_column is None else columns.named(prompt_column, pairs.PROMPT_OPTION)
    answer = [] if answer_column is None else columns.named(answer_column, ANSWER_OPTION)
    if pairs.has_pairs(columns) and answer in ([], *columns.present(["chosen"])):
        prompt = prompt or pairs.prompt_keys(columns)
        return records.collect((_chosen(pairs.read_pair(row, prompt, at)) for at, row in rows), name)
    if columns.records:
        prompt, answer = _find_columns(columns, prompt, answer)
    return records.collect((found for at, row in rows for found in _read(row, prompt, answer, at)), name)


def load_texts(source: Source) -> list[str]:
    """Reads plain text: the lines of a file, or the column `text`, or the only column of text."""
    name = source_name(source)
    rows = list(read_rows(source))
    columns = Columns(rows, name)
    nested = [keys for keys in columns.usual_prompts() if len(keys) > 1]
    found = columns.present(["text"]) or columns.with_text() + nested
    if columns.records and len(found) != 1:
        raise columns.error("cannot tell which column holds the text", "Call that column 'text'.")
    texts = []
    for origin, row in rows:
        text = take(row, found[0], origin)[0] if isinstance(row, Mapping) else row
        if not is_blank(text):
            if not isinstance(text, str):
                shown = f"{type(text).__name__} {text!r:.100}"
                raise InputError(f"{origin}: expected plain text, but this is {shown}.")
            check_content(text, origin, "text")
            texts.append(text)
    require(texts, f"{name} has no text.")
    return texts


def _find_columns(columns: Columns, prompt: Keys, answer: Keys) -> tuple[Keys, Keys]:
    """Where the prompts and the answers are. A column of whole dialogues comes with no prompt column."""
    if not answer:
        chats = [prompt] if prompt else columns.present(["messages"]) or columns.with_text()
        answers = columns.present(["completion"]) or columns.present(ANSWER_COLUMNS)
        answers = [keys for keys in answers if keys != prompt]
        # Beside a finished dialogue, an `answer` is something to check it by.
        if len(chats) == 1:
            roles = _first_roles(columns, chats[0])
            is_finished = not prompt and roles[-1:] == ["assistant"]
            if is_finished or (not answers and (roles or chats == columns.present(["messages"]))):
                return [], chats[0]
        answer = columns.only(answers, "answers", ANSWER_OPTION)
    if not prompt:
        usual = columns.present(["instruction"]) if not columns.present(["prompt"]) else []
        candidates = [keys for keys in usual or columns.usual_prompts() if keys != answer]
        if not candidates and "user" in _first_roles(columns, answer):
            return [], answer
        candidates = candidates or [keys for keys in pairs.other_text(columns) if keys != answer]
        prompt = columns.only(candidates, "prompts", pairs.PROMPT_OPTION)
    require(prompt != answer, f"{columns.name}: the prompts and the answers cannot be the same column.")
    return prompt, answer


def _first_roles(columns: Columns, keys: Keys) -> list[str]:
    """Who speaks in the column's first cell. Empty if that is no chat."""
    example = take(columns.examples, keys, columns.name)[0]
    turns = example if isinstance(example, list) else []
    return [str(turn.get("role")).strip().lower() for turn in turns if isinstance(turn, Mapping)]


def _read(row: Any, prompt_keys: Keys, answer_keys: Keys, origin: str) -> Results:
    if isinstance(row, Pair):
        yield _chosen(pairs.read_pair(row, [], origin))
    elif isinstance(row, Demonstration):
        origin = row.prompt.origin or origin
        prompt = read_content(row.prompt.content, origin, "prompt")
        yield from _answers(prompt, row.answer, row.prompt.fields, origin)
    elif isinstance(row, Mapping) and prompt_keys:
        prompt, fields = pairs.take_prompt(row, prompt_keys, origin)
        answer, fields = take(fields, answer_keys, origin)
        yield from _answers(prompt, answer, fields, origin)
    else:
        value, fields = take(row, answer_keys, origin) if isinstance(row, Mapping) else (row, {})
        dialogue = read_content(value, origin, "dialogue")
        if isinstance(dialogue, str) and dialogue.strip():
            raise InputError(
                f"{origin}: a demonstration is a dialogue, or a row with 'prompt' and 'completion', "
                f"but this is the text {dialogue!r:.100}."
            )
        yield from _turns(as_chat(dialogue, "user"), 0, fields, origin)


def _answers(prompt: Content, value: Any, fields: dict[str, Any], origin: str) -> Results:
    for one in value if is_turn_list(value) else [value]:
        answer = pairs.read_answer(one, origin, "answer")
        if isinstance(answer, str):
            yield _demonstration(prompt, answer, fields, origin)
        else:
            yield from _turns(continued(prompt, answer), len(as_chat(prompt, "user")), fields, origin)


def _turns(dialogue: Messages, start: int, fields: dict[str, Any], origin: str) -> Results:
    require(len(dialogue) <= MAX_TURNS, f"{origin}: the dialogue is over the limit of {MAX_TURNS:,} turns.")
    answers = [index for index in range(start, len(dialogue)) if dialogue[index]["role"] == "assistant"]
    if not answers:
        yield records.NO_ANSWER
    for index in answers:
        yield _demonstration(dialogue[:index], dialogue[index]["content"], fields, origin)


def _demonstration(prompt: Content, answer: str, fields: dict[str, Any], origin: str) -> Demonstration | str:
    if flaw := records.flaw(prompt, answer):
        return flaw
    return Demonstration(records.make_prompt(prompt, dict(fields), origin), answer)


def _chosen(pair: Pair | str) -> Demonstration | str:
    if isinstance(pair, str):
        return pair
    return Demonstration(pair.prompt, pair.chosen) if pair.prompt else records.NO_PROMPT
