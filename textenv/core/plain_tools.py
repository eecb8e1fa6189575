"""Tools as plain text, for a chat template that has none. Calls are written as Hermes and Qwen write them."""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from textenv.data.messages import content_text

Message = Mapping[str, Any]

OPEN, CLOSE = "<tool_call>", "</tool_call>"
HOW_TO_CALL = f'To call a tool, write {OPEN}{{"name": NAME, "arguments": {{...}}}}{CLOSE}'


def describe(tools: Sequence[Message]) -> str:
    return "\n".join(["You have these tools:", *(_json(tool.get("function", tool)) for tool in tools)])


def with_instruction(messages: Sequence[Message], text: str, has_system_role: bool) -> list[Message]:
    """`text` goes after the system prompt or, for a template that has none, before the first message's text."""
    first, *rest = messages
    own = content_text(first.get("content"))
    if first["role"] in ("system", "developer"):
        return [{**first, "content": f"{own}\n\n{text}"}, *rest]
    if has_system_role:
        return [{"role": "system", "content": text}, *messages]
    return [{**first, "content": f"{text}\n\n{own}"}, *rest]


def with_results_as_user(messages: Sequence[Message]) -> list[Message]:
    plain: list[Message] = []
    for is_result, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>{content_text(each.get('content'))}</tool_response>" for each in run)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += run
    return plain


def read_calls(text: str) -> tuple[str, list[Any]]:
    """The text outside the calls, and the JSON within each. A call that the reasoning only considers is none."""
    reasoning, end, said = text.rpartition("</think>")
    if "<think>" in said:
        return text, []
    outside, *blocks = said.split(OPEN)
    calls = []
    for block in blocks:
        call, length = json.JSONDecoder().raw_decode(block.lstrip())
        calls += call if isinstance(call, list) and call else [call]
        outside += block.lstrip()[length:].strip().removeprefix(CLOSE)
    return reasoning + end + outside, calls


def with_written_calls(message: Message) -> Message:
    if not message.get("tool_calls"):
        return message
    text = content_text(message.get("content"))
    for call in message["tool_calls"]:
        function = call.get("function", call)
        text += OPEN + _json({"name": function["name"], "arguments": function.get("arguments", {})}) + CLOSE
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": text}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
