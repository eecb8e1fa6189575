"""Reads OpenAI's Chat Completions and Responses requests as chats, and writes their replies."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from textenv.core.answers import REASONING_KEYS
from textenv.core.chat_template import with_arguments
from textenv.data.images import read_parts
from textenv.data.messages import Messages

Json = dict[str, Any]

# Sampling is the trainer's, the model has to learn choices and formats, and the rest change no reply.
IGNORED_FIELDS = {
    *("temperature", "top_p", "seed"),
    *("tool_choice", "parallel_tool_calls", "response_format", "text", "verbosity"),
    *("user", "metadata", "store", "include", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention"),
}
# Any other field is refused, unless it is empty or has this value.
NEUTRAL_VALUES = {"n": 1, "modalities": ["text"], "truncation": "disabled"}


_USAGE_DETAILS = {
    "input_tokens_details": {"cached_tokens": 0},
    "output_tokens_details": {"reasoning_tokens": 0},
}


class ApiError(Exception):
    """A refusal, as OpenAI would send it."""

    def __init__(
        self, message: str, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.details = {"message": message, "type": "invalid_request_error", "param": param, "code": code}


@dataclass(frozen=True)
class Answer:
    """A sampled turn, as a chat message whose calls have ids. `number` counts the episode's turns."""

    message: Json
    is_cut: bool
    number: int
    prompt_tokens: int
    completion_tokens: int

    @property
    def reasoning(self) -> str:
        return next(filter(None, map(self.message.get, REASONING_KEYS)), "")

    @property
    def calls(self) -> list[Json]:
        """The calls, with their arguments as JSON text."""
        return [dict(with_arguments(call, as_text=True)) for call in self.message.get("tool_calls", ())]


class _Text(BaseModel):
    type: Literal["text", "input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class _Image(BaseModel):
    type: Literal["image_url", "input_image"]
    image_url: str | dict[str, str | None]


class _Function(BaseModel):
    name: str
    arguments: str | Json


class _Call(BaseModel):
    id: str
    type: Literal["function"] = "function"
    function: _Function


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Text | _Image] | None = None
    name: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None

    def as_chat(self) -> Json:
        message = {key: value for key, value in self.model_dump().items() if value}
        if isinstance(self.content, list):
            parts = [
                part | {"type": "text"} if "text" in part else part for part in message.get("content", ())
            ]
            message["content"] = read_parts(parts, "A message")
        if self.tool_calls:
            message["tool_calls"] = [with_arguments(call, as_text=False) for call in message["tool_calls"]]
        if "reasoning" in message:
            message["reasoning_content"] = message.pop("reasoning")
        return {"role": self.role, "content": ""} | message


class ChatRequest(BaseModel, extra="allow"):
    """`POST /v1/chat/completions`."""

    messages: list[_Message] = Field(min_length=1)
    model: str = ""
    tools: list[Json] | None = None
    stop: str | list[str] | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    reasoning_effort: str | None = None
    chat_template_kwargs: Json | None = None
    stream: bool | None = None
    stream_options: Json | None = None

    @classmethod
    def read(cls, body: bytes) -> "ChatRequest":
        """Parses a request's body, or raises the `ApiError` that names its fault."""
        try:
            request = cls.model_validate_json(body)
        except ValidationError as error:
            fault = max(error.errors(), key=lambda each: len(each["loc"]))
            param = ".".join(map(str, fault["loc"]))
            raise ApiError(f"Invalid {param or 'body'}: {fault['msg']}.", param=param or None) from None
        for name, value in (request.model_extra or {}).items():
            if value and name not in IGNORED_FIELDS and value != NEUTRAL_VALUES.get(name):
                raise ApiError(f"Unsupported parameter: {name!r}.", param=name, code="unsupported_parameter")
        for tool in request.schemas:
            function = tool.get("function") if tool.get("type") == "function" else None
            if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
                raise ApiError("Each of 'tools' must be a function with a name.", param="tools")
        return request

    @property
    def chat(self) -> Messages:
        return [message.as_chat() for message in self.messages]

    @property
    def schemas(self) -> list[Json]:
        return self.tools or []

    @property
    def stops(self) -> tuple[str, ...]:
        return tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ()))

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def template_variables(self) -> Json:
        return {"reasoning_effort": self.reasoning_effort} | (self.chat_template_kwargs or {})

    def reply(self, answer: Answer) -> Json:
        calls = answer.calls
        message = {"role": "assistant", "content": answer.message["content"] or (None if calls else "")}
        if answer.reasoning:
            message["reasoning_content"] = answer.reasoning
        if calls:
            message["tool_calls"] = calls
        reason = "tool_calls" if calls else "length" if answer.is_cut else "stop"
        return {
            "id": f"chatcmpl-{answer.number}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": self.model,
            "choices": [{"index": 0, "message": message, "finish_reason": reason}],
            "usage": _usage(answer, "prompt_tokens", "completion_tokens"),
        }

    def events(self, answer: Answer) -> Iterator[str]:
        """Streams the finished reply, so that no parser of partial text can lose a token."""
        reply = self.reply(answer)
        [choice] = reply["choices"]
        for index, call in enumerate(choice["message"].get("tool_calls", ())):
            call["index"] = index
        chunk: Json = reply | {"object": "chat.completion.chunk", "choices": [], "usage": None}
        deltas: list[tuple[Json, str | None]] = [(choice["message"], None), ({}, choice["finish_reason"])]
        for delta, reason in deltas:
            yield _event(chunk | {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]})
        if (self.stream_options or {}).get("include_usage"):
            yield _event(chunk | {"usage": reply["usage"]})
        yield "data: [DONE]\n\n"


def _as_messages(items: object) -> object:
    """Converts the items of a Responses request. One turn's reasoning, text and calls become one message."""
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        return [{"role": "user", "content": items}] if isinstance(items, str) else items
    messages: list[Json] = []
    for item in items:
        kind = item.get("type") or "message"
        last = messages[-1] if messages and messages[-1].get("role") == "assistant" else None
        if kind == "function_call_output":
            messages.append(
                {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}
            )
        elif kind == "function_call":
            if last is None:
                messages.append(last := {"role": "assistant"})
            last.setdefault("tool_calls", []).append({"id": item.get("call_id"), "function": item})
        elif kind == "reasoning":
            parts = [
                _Text.model_validate(part).text for part in item.get("content") or item.get("summary") or ()
            ]
            messages.append({"role": "assistant", "reasoning_content": "".join(parts)})
        elif kind != "message":
            raise ValueError(f"items of the type {kind!r} are not supported")
        elif item.get("role") == "assistant" and last is not None and "content" not in last:
            last["content"] = item.get("content")
        else:
            messages.append({"role": item.get("role"), "content": item.get("content")})
    return messages


class ResponsesRequest(ChatRequest):
    """`POST /v1/responses`. Nothing is stored, so a request holds its whole conversation."""

    messages: Annotated[list[_Message], BeforeValidator(_as_messages)] = Field(alias="input", min_length=1)
    max_tokens: int | None = Field(None, alias="max_output_tokens", ge=1)
    instructions: str | None = None
    reasoning: Json | None = None

    @property
    def chat(self) -> Messages:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return system + super().chat

    @property
    def schemas(self) -> list[Json]:
        keys = ("name", "description", "parameters", "strict")
        schemas = []
        for tool in self.tools or ():
            function = {key: tool[key] for key in keys if tool.get(key) is not None}
            schemas.append({"type": tool.get("type"), "function": function})
        return schemas

    @property
    def template_variables(self) -> Json:
        return super().template_variables | {"reasoning_effort": (self.reasoning or {}).get("effort")}

    def reply(self, answer: Answer) -> Json:
        status = "incomplete" if answer.is_cut and not answer.calls else "completed"
        items: list[Json] = []
        if answer.reasoning:
            thought = {"type": "reasoning_text", "text": answer.reasoning}
            items.append({"type": "reasoning", "summary": [], "content": [thought]})
        if answer.message["content"] or not answer.calls:
            text = {"type": "output_text", "text": answer.message["content"], "annotations": []}
            items.append({"type": "message", "role": "assistant", "content": [text]})
        for call in answer.calls:
            items.append({"type": "function_call", "call_id": call["id"], **call["function"]})
        return {
            "id": f"resp_{answer.number}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [
                item | {"id": f"item_{answer.number}_{at}", "status": status} for at, item in enumerate(items)
            ],
            "tools": self.tools or [],
            "tool_choice": "auto",
            "parallel_tool_calls": True,
            "usage": _usage(answer, "input_tokens", "output_tokens") | _USAGE_DETAILS,
        }

    def events(self, answer: Answer) -> Iterator[str]:
        for number, (kind, fields) in enumerate(_response_events(self.reply(answer))):
            name = f"response.{kind}"
            yield f"event: {name}\n" + _event({"type": name, "sequence_number": number, **fields})


def _response_events(reply: Json) -> Iterator[tuple[str, Json]]:
    yield "created", {"response": reply | {"status": "in_progress", "output": [], "usage": None}}
    for index, item in enumerate(reply["output"]):
        where = {"output_index": index, "item_id": item["id"]}
        empty: Json = {"arguments": ""} if "arguments" in item else {"content": []}
        yield "output_item.added", where | {"item": item | empty | {"status": "in_progress"}}
        if "arguments" in item:
            yield "function_call_arguments.delta", where | {"delta": item["arguments"]}
            yield "function_call_arguments.done", where | {key: item[key] for key in ("name", "arguments")}
        for part in item.get("content", ()):
            where |= {"content_index": 0, "logprobs": []}
            yield "content_part.added", where | {"part": part | {"text": ""}}
            yield f"{part['type']}.delta", where | {"delta": part["text"]}
            yield f"{part['type']}.done", where | {"text": part["text"]}
            yield "content_part.done", where | {"part": part}
        yield "output_item.done", {"output_index": index, "item": item}
    yield reply["status"], {"response": reply}


def _usage(answer: Answer, read: str, written: str) -> Json:
    total = answer.prompt_tokens + answer.completion_tokens
    return {read: answer.prompt_tokens, written: answer.completion_tokens, "total_tokens": total}


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"
