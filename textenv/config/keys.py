"""API keys in URLs, headers and commands.

A `${NAME}` is filled from the environment when it is used, so that a key is never stored. A literal key is hidden
in whatever is stored, printed or shown.
"""

import logging
import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from urllib.parse import quote, unquote

from textenv.errors import require

HIDDEN = "[key]"
# A shorter value would match ordinary words and numbers.
MIN_KEY_LENGTH = 6

_NAME = (
    r"(?:[\w.-]{0,64}[-_.]|[a-z]{1,32}(?-i:(?<=[a-z])(?=[A-Z]))|api|access|auth)?"
    r"(?:key|token|secret|password|passwd|auth|authorization|credentials?|cookie)"
)
_SCHEME = r"(?:(?:bearer|basic|token) +)?"
_VALUE = rf"""(?:["']{_SCHEME}([^"']+)|{_SCHEME}([^\s&"']+))"""
_IN_URL = [
    r"://[^/\s:@]*:([^/\s]+)@",
    r"(?:http|ws)s?://([^/\s:@]+)@",
    rf"""[?&]{_NAME}=([^\s&"']+)""",
]
_IN_COMMAND = [
    # Not the `key=len` of a tool's traceback, which a model needs to read.
    rf"(?<![\w.-])(?!(?-i:key)=(?![\w+/=-]{{8,}}(?!\S)))-*{_NAME}={_VALUE}",
    rf"(?<!\S)--?(?!-|no-){_NAME} +(?!-){_VALUE}",
    rf"""["']{_NAME}["']: *(?=["']){_VALUE}""",
    # A header. A bare "key: value" is more often a part of a sentence.
    rf"(?<![\w.-])(?=authorization|\w+-){_NAME}: *{_VALUE}",
]
_URL = re.compile("|".join(_IN_URL), re.IGNORECASE)
_COMMAND = re.compile("|".join(_IN_URL + _IN_COMMAND), re.IGNORECASE)
_ENVIRONMENT_VARIABLE = re.compile(r"\$\{(\w+)\}")
# The settings that say how to reach a server. In others, `key` and `eos_token` are ordinary names.
_SERVER_SETTING = re.compile(r"(.*_)?(url|server|command|program|headers)", re.IGNORECASE)
_ALWAYS_A_KEY = re.compile(
    r"(.*[-_])?(api[-_]?key|(api|access|auth)[-_]?token|secret|password|authorization)", re.IGNORECASE
)

# These libraries log URLs and headers. Other code's requests are still logged.
_IS_LOGGED = ContextVar("is_logged", default=True)
_HTTPCORE = [f"httpcore2.{part}" for part in ("connection", "http11", "proxy", "socks")]
for _logger in ("httpx2", *_HTTPCORE, "mcp.client.streamable_http", "websockets.client"):
    logging.getLogger(_logger).addFilter(lambda record: _IS_LOGGED.get())


@contextmanager
def unlogged() -> Iterator[None]:
    """Keeps the requests of this block, and of the tasks that it starts, out of the logs."""
    token = _IS_LOGGED.set(False)
    try:
        yield
    finally:
        _IS_LOGGED.reset(token)


def is_key_name(name: object) -> bool:
    """Returns whether a header, query parameter, flag or environment variable of this name holds a key."""
    return bool(re.fullmatch(_NAME, str(name), re.IGNORECASE))


def expand_environment(value: Any, name: str = "", is_for_server: bool = False) -> Any:
    """Returns a copy of the settings with each `${NAME}` of a URL, header, command or key filled in.

    A `class_path` and its arguments are left alone, since they are expanded when it is built.
    """

    def look_up(found: re.Match[str]) -> str:
        require(
            os.environ.get(found[1]), f"{name} needs the environment variable {found[1]}, which is not set."
        )
        return os.environ[found[1]]

    is_for_server = is_for_server or bool(_SERVER_SETTING.fullmatch(name))
    if isinstance(value, dict) and "class_path" not in value:
        return {key: expand_environment(item, str(key), is_for_server) for key, item in value.items()}
    if isinstance(value, list) and is_for_server:
        return [_ENVIRONMENT_VARIABLE.sub(look_up, word) if isinstance(word, str) else word for word in value]
    if not (isinstance(value, str) and _ENVIRONMENT_VARIABLE.search(value)):
        return value
    if name in ("server", "program") and " " in value.strip():
        # Split first, so that a value with a space or a quote stays one word.
        return expand_environment(shlex.split(value), name)
    is_expanded = is_for_server or is_key_name(name) or re.fullmatch(r"\w+://\S+", value)
    return _ENVIRONMENT_VARIABLE.sub(look_up, value) if is_expanded else value


def find_keys(value: object) -> list[str]:
    """Returns the literal keys in a URL, a command (text or a list of words), or a nested dict of settings.

    A `${NAME}` is no literal key.
    """
    found: list[str] = []

    def note(key: str) -> str:
        found.append(key)
        return key

    _replace_keys(value, note)
    return found


def redact(value: Any) -> Any:
    """Returns a copy of a text, a command or a nested dict of settings, with `[key]` in place of each key."""
    if isinstance(value, str):
        value = hide(value, [key for name, key in os.environ.items() if is_key_name(name)])
    return _replace_keys(value, lambda key: HIDDEN)


def hide(text: str, keys: list[str]) -> str:
    """Replaces these keys in `text`, as they are or URL-encoded, and changes nothing else."""
    forms = {form for key in keys for form in (key, unquote(key), quote(key, safe=""))}
    for form in sorted(forms, key=len, reverse=True):
        if len(form) >= MIN_KEY_LENGTH:
            text = text.replace(form, HIDDEN)
    return text


def public_url(url: str) -> str:
    """Returns a URL for a message: with no user, no query, and no part of the path that may be a key."""
    url = re.sub(r"(?<=://)[^/]*@", "", url.partition("?")[0])
    return redact(re.sub(r"(?<=[^/]/)(?=[\w=-]*\d)[\w=-]{20,}(?=/|$)", HIDDEN, url))


def _replace_keys(value: Any, replace: Callable[[str], str]) -> Any:
    def literal(key: str) -> str:
        return key if "${" in key or key == HIDDEN else replace(key)

    def in_match(match: re.Match[str]) -> str:
        start, end = match.span(match.lastindex or 0)
        text = match.string
        return text[match.start() : start] + literal(text[start:end]) + text[end : match.end()]

    def whole(text: str) -> str:
        return re.sub(rf"{_SCHEME}(.+)", in_match, text, flags=re.IGNORECASE | re.DOTALL)

    def walk(item: Any, is_for_server: bool, is_key: bool = False) -> Any:
        if isinstance(item, str):
            return whole(item) if is_key else (_COMMAND if is_for_server else _URL).sub(in_match, item)
        if isinstance(item, Mapping):
            return {name: setting(str(name), each, is_for_server) for name, each in item.items()}
        if type(item) in (list, tuple):
            pairs = zip([None, *item], item, strict=False)
            return type(item)(
                walk(each, is_for_server, is_for_server and _is_key_flag(before, each))
                for before, each in pairs
            )
        return item

    def setting(name: str, item: Any, is_for_server: bool) -> Any:
        is_key = bool(_ALWAYS_A_KEY.fullmatch(name)) or (is_for_server and is_key_name(name))
        return walk(item, is_for_server or bool(_SERVER_SETTING.fullmatch(name)), is_key)

    return walk(value, not isinstance(value, Mapping))


def _is_key_flag(word: object, next_word: object) -> bool:
    is_flag = re.fullmatch(rf"--?(?!-|no-){_NAME}", word, re.IGNORECASE) if isinstance(word, str) else None
    return bool(is_flag) and not str(next_word).startswith("-")
