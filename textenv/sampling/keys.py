"""Keeps an API key out of settings and messages. It is read from the environment, and never stored."""

import os
import re
from urllib.parse import parse_qsl, quote, urlsplit

from textenv.errors import InputError, require

_KEY_NAME = re.compile(r"(.*[-_])?((api)?key|(access)?token|secret|password|auth)", re.IGNORECASE)
# Servers echo parts of a key as well as the whole.
_KEY_PIECE = 6


def read_key(variable: str | None) -> str:
    if variable is None:
        return ""
    key = os.environ.get(variable, "").strip()
    # What does not look like a variable's name may be the key itself, given by mistake.
    name = variable if re.fullmatch(r"[A-Z]+(_[A-Z0-9]+)+", variable) else "that it names"
    require(key, f"api_key_env takes a name, and the environment variable {name} is not set or is empty.")
    require(
        key.isascii() and key.isprintable(),
        f"api_key_env: the environment variable {name} holds a line break or a character that is not ASCII.",
    )
    return key


def check_url(url: str) -> None:
    """No message repeats the URL, which may hold a key."""
    try:
        parts = urlsplit(url) if isinstance(url, str) and re.fullmatch(r"[!-~]+", url) else None
        valid = parts and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not (parts and valid) or "#" in url:
        raise InputError("url must be like https://host/path: ASCII, with no spaces and no '#'.")
    require(
        "@" not in parts.netloc and not any(_KEY_NAME.fullmatch(name) for name, _ in parse_qsl(parts.query)),
        "The url holds a key or a password, which would be saved with the settings. "
        "Put it in an environment variable, and name that in api_key_env.",
    )


def without_key(text: str, key: str) -> str:
    """Hides every stretch of the key. Escaping, however often it was done, leaves its letters and digits be."""
    runs = [run for run in re.findall("[A-Za-z0-9]+", key) if len(run) >= 3]
    hidden = [False] * len(text)
    for form in filter(None, [key, quote(key, safe=""), *runs]):
        size = min(_KEY_PIECE, len(form))
        for start in range(len(text) - size + 1):
            if text[start : start + size] in form:
                hidden[start : start + size] = [True] * size
    return re.sub(
        "\0+", "[key]", "".join("\0" if hide else char for char, hide in zip(text, hidden, strict=True))
    )
