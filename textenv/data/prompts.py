"""From rows to prompts: finds the prompt column and checks what is in it."""

import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from textenv.data import columns, images, messages, records
from textenv.data.answers import is_transcript, read_pairs
from textenv.data.columns import Table, cell, resolve
from textenv.data.layouts import Layout
from textenv.data.messages import checked, is_turn_list, text_of
from textenv.data.records import Pair, Prompt
from textenv.data.rows import PROMPT_COLUMNS, Source
from textenv.errors import InputError, require

PromptSource: TypeAlias = Source
# Where the packaged tasks look for their prompts first. The documents' are XSum's, CNN/DM's and SAMSum's.
PRODUCT_COLUMNS = ("product",)
DOCUMENT_COLUMNS = ("document", "article", "dialogue")


def load_prompts(source: PromptSource, column: str | None = None) -> list[Prompt]:
    """Reads prompts from a list, a file, a folder, a `datasets.Dataset` or `hf://datasets/OWNER/NAME/FILE`.

    `column` names the column that holds them, or a dotted path into it; left out, it is found when plain.
    A conversation that ends with an answer gives the turns before it, and the answer as the field `reference`.
    In a column called `prompt`, that turn is instead the start of the answer, which the model goes on from.
    Anything that cannot be used raises `InputError`, naming the file, line and cause.
    """
    return read_prompts(prompt_table(source, column), column)


def load_rows(source: PromptSource, column: str | None = None) -> list[Prompt]:
    """Reads rows for an environment's `reset`, with all their columns in `fields`.

    The environment may write the prompt, so a row's own may be empty. Without one, it has no messages.
    """
    table = prompt_table(source, column)
    whole = {origin: dict(row) for origin, row in table.rows if isinstance(row, Mapping)}
    if len(whole) == len(table.rows) and column is None and not table.usual_prompts():
        return [Prompt(messages=[], fields=row, origin=origin) for origin, row in whole.items()]
    prompts = read_prompts(table, column, may_be_empty=True)
    return [replace(prompt, fields=whole.get(prompt.origin, {}) | prompt.fields) for prompt in prompts]


def check_yaml_prompts(prompts: object, column: str | None) -> None:
    """Refuses a config's inline prompt that YAML has split at its colon, as in `- Translate: good day`."""
    usual = (*PROMPT_COLUMNS, *columns.RARER_PROMPT_COLUMNS, *columns.CONVERSATION_COLUMNS)
    known = (*usual, *PRODUCT_COLUMNS, *DOCUMENT_COLUMNS)
    for number, row in enumerate(prompts if isinstance(prompts, list) else [], 1):
        if isinstance(row, dict) and len(row) == 1:
            [(key, value)] = row.items()
            line = f"{key}: {'' if value is None else value}".strip()
            require(
                key in known or (column is not None and resolve(row, column)),
                f"prompts, row {number}: {key!r:.100} is read as a column. If it is part of the prompt, quote "
                f"it in YAML: - {json.dumps(line[:200], ensure_ascii=False)}. Or else name it with `prompt_column`.",
            )


def prompt_table(source: PromptSource, column: str | None, expected: Sequence[str] = ()) -> Table:
    """Reads a source's rows. `expected` are a task's own columns, which also mark a header."""
    return Table(source, [*PROMPT_COLUMNS, *expected] if column is None else [str(column)], "prompts")


def read_prompts(table: Table, column: str | None, may_be_empty: bool = False) -> list[Prompt]:
    first = table.rows[0][1]
    if len(table.rows) == 1 and is_turn_list(first) and ".jsonl" in Path(table.name.lower()).suffixes:
        raise InputError(
            f"{table.name}: its one line could be a list of prompts or the turns of one dialogue. For prompts, "
            'rename the file to .json. For a dialogue, write each turn as {"role": ..., "content": ...}.'
        )
    found = ""
    if table.records or not isinstance(first, Prompt):
        found = table.named(column, "`prompt_column` (`column` in load_prompts)")
    if table.records and not found:
        is_paired = len(table.usual_prompts()) != 1 and _has_paired_dialogues(table)
        found = table.sides[0] if is_paired else table.find_prompts()
    if found in table.sides and column is None:
        results = [_prompt_of_pair(pair) for pair in read_pairs(table)]
    else:
        layout = Layout(table, found, is_named=column is not None)
        results = [_to_prompt(row, layout, origin, may_be_empty) for origin, row in table.rows]
    loaded = records.collect(results, table.name)
    if loaded.skipped:
        warnings.warn(f"{table.name}: {loaded.summary()}.", stacklevel=3)
    return loaded.items


def _has_paired_dialogues(table: Table) -> bool:
    cells = (cell(row, column) for column in table.sides[:1] for row in table.records)
    return bool(table.holding(list, *table.sides[:1])) or any(map(is_transcript, cells))


def _prompt_of_pair(pair: Pair | str) -> Prompt | str:
    if isinstance(pair, str):
        return pair
    if pair.prompt is None:
        return records.NO_PROMPT
    return replace(pair.prompt, fields={"chosen": pair.chosen, "rejected": pair.rejected, **pair.fields})


def _to_prompt(row: Any, layout: Layout, origin: str, may_be_empty: bool) -> Prompt | str:
    """Returns the row's prompt, or the reason to leave it out."""
    fields: dict[str, Any] = {}
    if isinstance(row, Prompt):
        origin = row.origin or origin
        content = checked(row.content, origin, "prompt")
        if not isinstance(content, str) and images.image_parts(content):
            row = replace(row, messages=images.with_images(content, [], origin, layout.folder))
    elif isinstance(row, dict | Mapping):
        content, fields = layout.take(row, origin)
        if layout.holds_conversations and content == [] and not may_be_empty:
            return records.NO_PROMPT
        content = layout.finish(content, fields, origin)
    else:
        content = checked(messages.from_turns(row) if is_turn_list(row) else row, origin, "prompt")
        content = layout.with_images(content, fields, origin)
    if records.is_empty(content) and not may_be_empty:
        raise InputError(f"{origin}: the prompt is empty.")
    if isinstance(row, Prompt):
        return row if row.origin else replace(row, origin=origin)
    if isinstance(content, str):
        return Prompt(content, None, fields, origin)
    before, answer = messages.split_answer(content)
    if not answer:
        return Prompt(None, content, fields, origin)
    options = fields.get("chat_template_kwargs") or {}
    has_calls = any(message.get("tool_calls") for message in answer)
    # As in TRL. A template can only go on from text.
    is_prefill = layout.is_prompt_column and bool(text_of(answer[-1:]).strip()) and not has_calls
    if isinstance(options, Mapping) and options.get("continue_final_message", is_prefill):
        fields["chat_template_kwargs"] = {**options, "continue_final_message": True}
        return Prompt(None, content, fields, origin)
    if all(message["role"] == "system" for message in before):
        return records.NO_PROMPT
    fields.setdefault("reference", text_of(answer))
    if has_calls:
        fields.setdefault("reference_messages", answer)
    return Prompt(None, before, fields, origin)
