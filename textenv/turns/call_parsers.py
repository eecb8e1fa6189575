"""Reads a sampled turn as a chat message, in the form in which the chat template writes tool calls."""

import copy
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from textenv.core import plain_tools
from textenv.core.chat_template import CALL, QUESTION, ChatTemplate, Message
from textenv.core.stop_rules import StopRules, cut_at_stop
from textenv.core.transcript import Ids
from textenv.errors import InputError

# Takes a turn's ids, the ids before it and the tools' schemas. It raises if a call is malformed.
Parser: TypeAlias = Callable[[Ids, Ids, Sequence[Message]], dict[str, Any]]

# Enough to hold the generation prompt, which may have opened the reasoning.
PREFIX_TOKENS = 64


def parser_for(template: ChatTemplate, rules: StopRules, has_tools: bool) -> Parser:
    tokenizer = template.tokenizer
    if has_tools and not template.writes_calls:
        return partial(_read_json_calls, rules)
    if schema := getattr(tokenizer, "response_template", None):
        return partial(_read_by_schema, rules, schema)
    if not has_tools:
        return partial(_read_text, rules)
    if _writes_json_calls(template):
        return partial(_read_json_calls, rules)
    if schema := _schema_from_trl(template):
        return partial(_read_by_schema, rules, schema)
    raise InputError(
        "The chat template writes tool calls in a form of its own, and the tokenizer does not say how to read "
        "them. Set tokenizer.response_template, as transformers describes under 'Response parsing', or install "
        "trl, which knows the forms of many models."
    )


def _read_text(rules: StopRules, ids: Ids, before: Ids, tools: Sequence[Message]) -> dict[str, Any]:
    return {"content": rules.text(ids)}


def _read_json_calls(rules: StopRules, ids: Ids, before: Ids, tools: Sequence[Message]) -> dict[str, Any]:
    # With special tokens, since a call's tags may be among them.
    written = ids[:-1] if ids[-1] in rules.stop_ids else ids
    text = str(rules.tokenizer.decode(list(written), clean_up_tokenization_spaces=False))
    content, calls = plain_tools.read_calls(cut_at_stop(text, rules.stop_strings))
    if not calls:
        return {"content": rules.text(ids)}
    return {"content": _without_special_tokens(rules, content, written), "tool_calls": calls}


def _read_by_schema(
    rules: StopRules, schema: dict[str, Any], ids: Ids, before: Ids, tools: Sequence[Message]
) -> dict[str, Any]:
    tokenizer: Any = rules.tokenizer
    prefix = list(before[-PREFIX_TOKENS:])
    message = tokenizer.parse_response(list(ids), schema, prefix=prefix, tools=list(tools) or None)
    stop = tokenizer.decode([ids[-1]]) if ids[-1] in rules.stop_ids else ""
    content = cut_at_stop((message.get("content") or "").removesuffix(stop), rules.stop_strings)
    return message | {"content": _without_special_tokens(rules, content, ids)}


def _without_special_tokens(rules: StopRules, content: str, ids: Ids) -> str:
    """Unless they are to be kept. A parser has to see them, and leaves those that mean nothing to it."""
    for token in sorted(rules.hidden_tokens.keys() & set(ids)):
        content = content.replace(rules.hidden_tokens[token], "")
    return content


def _writes_json_calls(template: ChatTemplate) -> bool:
    written = template.probe([QUESTION, CALL]).removeprefix(template.probe([QUESTION]))
    try:
        _, calls = plain_tools.read_calls(written)
    except ValueError:
        return False
    return calls == [CALL["tool_calls"][0]["function"]]


def _schema_from_trl(template: ChatTemplate) -> Any:
    if importlib.util.find_spec("trl") is None:
        return None
    from trl.chat_template_utils import add_response_schema

    try:
        return getattr(add_response_schema(copy.copy(template.tokenizer)), "response_template", None)
    except ValueError:  # It does not know this template.
        return None


def checked_call(call: object) -> dict[str, Any]:
    """In transformers' form."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError("a call needs the tool's name")
    arguments = function.get("arguments") or {}
    if not isinstance(arguments, Mapping):
        raise ValueError("a call's arguments must be an object")
    return {"type": "function", "function": {"name": function["name"], "arguments": dict(arguments)}}
