"""From rows to answers: demonstrations to imitate, preference pairs, and plain text."""

import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from textenv.data import columns, messages, records
from textenv.data.columns import Table, cell, resolve, take
from textenv.data.layouts import Layout
from textenv.data.messages import Content, Messages, as_chat, continued, read_content, text_of, unless_plain
from textenv.data.records import Demonstration, Loaded, Pair, Prompt
from textenv.data.rows import PROMPT_COLUMNS, Source, is_blank
from textenv.data.splits import training_rows
from textenv.errors import InputError, require

SIDES = ("chosen", "rejected")
SPEAKER = re.compile(r"\r?\n\r?\n(Human|Assistant):")
# Each answer has its own list of the turns before it, so memory grows with the square of the turns.
MAX_TURNS = 1000


def load_demonstrations(
    source: Source, prompt_column: str | None = None, answer_column: str | None = None
) -> Loaded[Demonstration]:
    """Reads prompts with answers, dialogues, or pairs, from any source that `load_prompts` takes.

    A dialogue gives one demonstration for each assistant turn, a list of answers one for each answer, and
    a pair its chosen answer. Empty ones are left out and counted. A malformed row raises `InputError`.
    """
    given = [str(column) for column in (prompt_column, answer_column) if column is not None]
    table = Table(source, given or [*PROMPT_COLUMNS, *columns.ANSWER_COLUMNS, *SIDES], "demonstrations")
    prompt = table.named(prompt_column, "`prompt_column`")
    answer = table.named(answer_column, "`answer_column`")
    if table.sides and answer in ("", table.sides[0]):
        return records.collect(map(_chosen, read_pairs(table, prompt)), table.name)
    if table.records:
        prompt, answer = _find_columns(table, prompt, answer)
    layout = Layout(table, prompt, [answer], is_named=prompt_column is not None)
    # In unpaired preference data, half of the answers are the ones to avoid.
    is_unpaired = answer in table.present("completion") or not prompt
    verdicts = table.present("kto_tag", "label") if is_unpaired else []
    results: list[Demonstration | str] = []
    for origin, row in table.rows:
        if isinstance(row, Pair | Demonstration):
            results.append(_chosen(row) if isinstance(row, Pair) else row)
        elif any(str(cell(row, column)).lower() == "false" for column in verdicts):
            results.append(records.MARKED_BAD)
        else:
            results += _read_demonstrations(row, layout, answer, origin)
    return records.collect(results, table.name)


def load_texts(source: Source) -> list[str]:
    """Reads plain text: the lines of a file, or the column `text`, or the only column of text.

    With a `split` column, only the train rows are read.
    """
    table = Table(source, PROMPT_COLUMNS, "text")
    found = table.present("text") or list({*table.with_text(), *table.present("prompt.text")})
    column = table.only(found, "text", "Call that column 'text'.") if table.records else ""
    texts = []
    labelled = [Prompt("", None, {"split": cell(row, "split")}, origin) for origin, row in table.rows]
    for origin, row in (table.rows[index] for index in training_rows(labelled)):
        text = take(row, column, origin)[0] if isinstance(row, Mapping) else row
        if not is_blank(text):
            if not isinstance(text, str):
                raise InputError(f"{origin}: expected plain text, but this is {text!r:.100}.")
            texts.append(str(messages.checked(text, origin, "text")))
    require(texts, f"{table.name} has no text.")
    return texts


def load_pairs(source: Source, prompt_column: str | None = None) -> Loaded[Pair]:
    """Reads rows with `chosen`, `rejected` and maybe `prompt`, from any source that `load_prompts` takes.

    Pairs that teach nothing are left out and counted. A malformed row raises `InputError`.
    """
    table = Table(source, SIDES, "pairs")
    if table.records and not table.sides:
        raise table.error("no pairs", "Put the better answer in 'chosen', and the worse in 'rejected'.")
    loaded = records.collect(read_pairs(table, table.named(prompt_column, "`prompt_column`")), table.name)
    others = {*table.with_text(), *table.filled("history")} - {*table.sides}
    if others and loaded.items[0].prompt is None:
        warnings.warn(
            f"{table.name}: the pairs are read with no prompt. If it is in "
            f"{' or '.join(map(repr, sorted(others))):.200}, name that column with `prompt_column`.",
            stacklevel=2,
        )
    return loaded


def read_pairs(table: Table, named: str = "") -> Iterator[Pair | str]:
    """Yields each row's pair, or the reason to leave it out. `named` is the user's choice of prompt column."""
    usual = table.usual_prompts(table.sides)
    # Beside another prompt, a pair's `text` is more likely what is asked about, or the pair written out.
    if usual and usual[0] in table.present("text"):
        usual = table.filled("question", *columns.RARER_PROMPT_COLUMNS) + usual
    usual += filter(table.is_content, table.filled("context", "history"))
    layout = Layout(table, named or next(iter(usual), ""), table.sides, is_named=bool(named))
    for origin, row in table.rows:
        if isinstance(row, Mapping):
            yield _read_pair(dict(row), layout, table.sides, origin)
        elif isinstance(row, Pair):
            yield row
        else:
            raise InputError(f"{origin}: a pair has 'chosen' and 'rejected', but this is {row!r:.100}.")


def _read_answer(value: Any, origin: str, what: str) -> Content:
    """Reads a cell as an answer. A number becomes text, as it would be in a table."""
    if type(value) in (int, float):
        return str(value) if value == value else ""  # NaN is how pandas writes an empty cell.
    return read_content(value, origin, what)


def is_transcript(content: Any) -> bool:
    opens = isinstance(content, str) and content.lstrip().startswith("Human:")
    return opens and "Assistant" in SPEAKER.findall(content)


def _read_pair(fields: dict[str, Any], layout: Layout, sides: list[str], origin: str) -> Pair | str:
    answers = []
    for side, column in zip(SIDES, sides, strict=True):
        value, fields = take(fields, column, origin)
        answers.append(_read_answer(value, origin, f"{side} answer"))
    prompt: Content = ""
    # A file may mix rows that have a prompt with rows whose answers hold their own.
    if layout.prompt and resolve(fields, layout.prompt):
        prompt, fields = layout.take(fields, origin, answers)
    if any(map(records.is_empty, answers)):
        return records.EMPTY_ANSWER
    # After a prompt, an answer that merely looks like a transcript stays text.
    if any(is_transcript(side) and text_of(prompt).strip() in side for side in answers):
        answers = [_from_transcript(text_of(side)) if is_transcript(side) else side for side in answers]
    chosen, rejected = (as_chat(side, "assistant") for side in answers)
    if not all(isinstance(side, str) for side in answers):
        prompt, chosen, rejected = _split(continued(prompt, chosen), continued(prompt, rejected))
        if not (_is_one_turn(chosen) and _is_one_turn(rejected)):
            return records.DIFFERENT_CONTEXTS
        if not all(side[0]["role"] == side[-1]["role"] == "assistant" for side in (chosen, rejected)):
            return records.NO_ANSWER
    prompt = layout.finish(prompt, fields, origin)
    has_prompt = layout.prompt or prompt != ""
    require(has_prompt or not layout.has_images, f"{origin}: a pair with an image needs a prompt.")
    if has_prompt and (reason := records.flaw(prompt, chosen, rejected)):
        return reason
    better, worse = (text_of([m for m in side if m["role"] == "assistant"]) for side in (chosen, rejected))
    whole = unless_plain(chosen), unless_plain(rejected)
    if better.strip() == worse.strip() and whole[0] == whole[1]:
        return records.SAME_ANSWER
    made = records.make_prompt(prompt, dict(fields), origin) if has_prompt else None
    return Pair(made, better, worse, fields, origin, *whole)


def _split(chosen: Messages, rejected: Messages) -> tuple[Messages, Messages, Messages]:
    """Returns the turns that two dialogues share, and the rest of each."""
    last = min(len(chosen), len(rejected)) - 1
    shared = next((n for n in range(last) if chosen[n] != rejected[n]), last)
    return chosen[:shared], chosen[shared:], rejected[shared:]


def _is_one_turn(answer: Messages) -> bool:
    """An answer is one message, unless it calls tools and goes on from their results."""
    roles = {message["role"] for message in answer}
    uses_tools = "tool" in roles or any(message.get("tool_calls") for message in answer)
    return len(answer) == 1 or (uses_tools and roles.isdisjoint(["system", "user"]))


def _from_transcript(text: str) -> Messages:
    """Splits `Human: ... Assistant: ...`. The last turn begins at the last label."""
    _, *parts = SPEAKER.split("\n\n" + text.lstrip())
    turns: Messages = []
    for at in range(0, len(parts), 2):
        role = "user" if parts[at] == "Human" else "assistant"
        # A repeated label is something that the speaker wrote, and many templates refuse a role twice running.
        if turns and turns[-1]["role"] == role and at + 2 < len(parts):
            turns[-1]["content"] += f"\n\n{parts[at]}:{parts[at + 1]}"
        else:
            turns.append({"role": role, "content": parts[at + 1]})
    return [turn | {"content": turn["content"].strip()} for turn in turns]


def _find_columns(table: Table, prompt: str, answer: str) -> tuple[str, str]:
    """Returns the columns of the prompts and the answers. One of whole dialogues comes with no prompts."""
    if not answer:
        usual = table.present("completion") or table.present(*columns.ANSWER_COLUMNS)
        usual = usual or table.present(*columns.RARER_ANSWER_COLUMNS)
        answers = [column for column in usual if column != prompt]
        named = table.conversations or table.present("messages")
        others = [column for column in table.with_chats() if column not in answers + table.present("history")]
        chats = [prompt] if prompt else named or (table.with_text() if answers else others)
        if len(chats) == 1:
            roles = _first_roles(table, chats[0])
            # Beside a finished dialogue, an `answer` is something to check it by.
            is_finished = not prompt and roles[-1:] == ["assistant"]
            if is_finished or (not answers and (roles or chats == named)):
                return "", chats[0]
        answer = table.only(answers, "answers", "Name it with `answer_column`.")
    if not (prompt or table.usual_prompts([answer])) and "user" in _first_roles(table, answer):
        return "", answer
    require(prompt != answer, f"{table.name}: the prompts and the answers cannot be the same column.")
    return prompt or table.find_prompts([answer]), answer


def _first_roles(table: Table, column: str) -> list[str | None]:
    """Lists who speaks in the column's first cell. Empty if that is no chat."""
    turns = table.example(column)
    return [messages.role_of(turn) for turn in turns] if messages.is_chat(turns) else []


def _read_demonstrations(row: Any, layout: Layout, column: str, origin: str) -> Iterator[Demonstration | str]:
    """Yields one demonstration for each text, and one for each assistant turn among messages."""
    value, fields = take(row, column, origin) if isinstance(row, Mapping) else (row, {})
    prompt: Content = ""
    if isinstance(row, Mapping) and layout.prompt:
        cells = value if messages.is_turn_list(value) else [value]
        answers = [_read_answer(each, origin, "answer") for each in cells]
        prompt, fields = layout.take(fields, origin, answers)
    else:
        answers = [read_content(value, origin, "dialogue")]
        if isinstance(answers[0], str) and answers[0].strip():
            raise InputError(
                f"{origin}: a demonstration is a dialogue, or a row with 'prompt' and 'completion', "
                f"but this is the text {value!r:.100}."
            )
    for answer in answers:
        if isinstance(answer, str):
            context = layout.finish(prompt, fields, origin)
            yield _demonstration(context, as_chat(answer, "assistant"), fields, origin)
            continue
        dialogue = continued(prompt, answer)
        require(len(dialogue) <= MAX_TURNS, f"{origin}: the chat is over the limit of {MAX_TURNS:,} turns.")
        new_turns = len(dialogue) - len(as_chat(prompt, "user"))
        dialogue = as_chat(layout.finish(dialogue, fields, origin), "user")
        turns = range(len(dialogue) - new_turns, len(dialogue))
        spoken = [at for at in turns if dialogue[at]["role"] == "assistant"]
        made = [_demonstration(dialogue[:at], dialogue[at : at + 1], fields, origin) for at in spoken]
        yield from made or [records.NO_ANSWER]


def _demonstration(
    prompt: Content, answer: Messages, fields: dict[str, Any], origin: str
) -> Demonstration | str:
    if flaw := records.flaw(prompt, answer):
        return flaw
    if answer[0].get("weight") == 0:  # How OpenAI's and ShareGPT's files mark a turn that is only context.
        return records.MARKED_BAD
    made = records.make_prompt(prompt, dict(fields), origin)
    return Demonstration(made, text_of(answer), unless_plain(answer))


def _chosen(pair: Pair | str) -> Demonstration | str:
    if isinstance(pair, str):
        return pair
    return Demonstration(pair.prompt, pair.chosen, pair.chosen_messages) if pair.prompt else records.NO_PROMPT
