"""POSTs JSON to one URL, with a rate limit, a timeout and retries. It knows nothing of scores or prompts.

The key is read from the environment for each request and is never stored. `urllib` is used because it logs
nothing: httpx and urllib3 log every URL, and with it a key in the query.
"""

import email.utils
import functools
import http.client
import json
import math
import os
import re
import ssl
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC
from typing import Any, NamedTuple, TypeVar
from urllib.parse import parse_qsl, quote, urlsplit

from textenv.errors import InputError, ScorerError, require

Value = TypeVar("Value")

FIRST_BACKOFF = 1.0
MAX_BACKOFF = 60.0
# A server that asks for a longer wait is out of quota, and a run should say so, not hang.
MAX_RETRY_AFTER = 600.0
# These say that the URL or the key is wrong, so every request would get the same.
_WRONG_SETTINGS = {*range(300, 400), 401, 403, 404, 405, 407}
_KEY_NAME = re.compile(r"(.*[-_])?((api)?key|(access)?token|secret|password|auth)", re.IGNORECASE)
_LOOPBACK = re.compile(r"localhost|::1|127(\.\d+){3}")
# Servers echo parts of a key as well as the whole.
_KEY_PIECE = 6
# Shared, so that a client holds no lock and can be pickled for a subprocess env.
_TURNS = threading.Lock()


class RemoteError(ScorerError):
    """A request that failed for good. `fatal` if any other request would fail in the same way."""

    def __init__(self, message: str, fatal: bool = False) -> None:
        super().__init__(message)
        self.fatal = fatal


class Clock:
    def now(self) -> float:
        return time.monotonic()

    def wait(self, seconds: float, cancelled: threading.Event) -> None:
        cancelled.wait(seconds)


class _Reply(NamedTuple):
    status: int | None  # None if no reply came; `text` then says why.
    text: str
    retry_after: float | None = None


class Client:
    """The options are documented with `HTTPScorer`."""

    def __init__(
        self,
        url: str,
        *,
        api_key_env: str | None,
        api_key_header: str | None,
        api_key_query: str | None = None,
        requests_per_second: float | None,
        concurrency: int,
        timeout: float,
        retries: int,
    ) -> None:
        _check_url(url)
        require(
            requests_per_second is None or requests_per_second > 0,
            f"requests_per_second must be above 0, or None for no limit, not {requests_per_second}.",
        )
        require(concurrency >= 1, f"concurrency must be at least 1, not {concurrency}.")
        require(0 < timeout < math.inf, f"timeout must be above 0 seconds, not {timeout}.")
        require(retries >= 0, f"retries must be at least 0, not {retries}.")
        require(not (api_key_header and api_key_query), "Set api_key_header or api_key_query, not both.")
        place = api_key_header or api_key_query
        require(api_key_env or not place, "Set api_key_env too: the environment variable that holds the key.")
        require(
            not place or re.fullmatch(r"[\w.-]+", place, re.ASCII),
            "api_key_header and api_key_query take a bare name, such as 'x-api-key' or 'key'.",
        )
        self.url, self.concurrency, self.timeout, self.retries = url, concurrency, timeout, retries
        self.api_key_env, self.api_key_header, self.api_key_query = api_key_env, api_key_header, api_key_query
        self.clock = Clock()
        self._interval = 0.0 if requests_per_second is None else 1 / requests_per_second
        self._next_turn = -math.inf
        self._key()

    @property
    def where(self) -> str:
        """The URL without its query, for messages."""
        return self.url.partition("?")[0]

    def post_all(
        self, bodies: Sequence[str], path: str, convert: Callable[[Any], Value], tolerant: bool = False
    ) -> list[Value | RemoteError]:
        """For each JSON body, `convert` of the value at the dotted `path` of its reply.

        The first failure is raised and ends the batch. If `tolerant`, it takes the place of its value instead,
        unless it is fatal. `convert` refuses a value with a ValueError.
        """
        cancelled = threading.Event()
        fatal: list[RemoteError] = []

        def attempt(body: str) -> Value | RemoteError:
            result = self._post(body.encode(errors="replace"), cancelled)
            value = result if isinstance(result, RemoteError) else self._read(result, path, convert)
            if isinstance(value, RemoteError) and (value.fatal or not tolerant):
                fatal.append(value)
                cancelled.set()
            return value

        with ThreadPoolExecutor(self.concurrency) as pool:
            try:
                values = list(pool.map(attempt, bodies))
            finally:  # After Ctrl-C, no thread waits for its turn.
                cancelled.set()
        if fatal:
            raise fatal[0]
        return values

    def _post(self, data: bytes, cancelled: threading.Event) -> str | RemoteError:
        for tries in range(1, self.retries + 2):
            if not self._take_turn(cancelled):
                return RemoteError("Cancelled.")
            reply = self._send(data)
            status = reply.status
            if status is not None and status < 300:
                return reply.text
            if status is not None and status < 500 and status != 429:
                break
            if (reply.retry_after or 0) > MAX_RETRY_AFTER:
                asked = (
                    f"It asks for a wait of {reply.retry_after:.0f} s; the limit is {MAX_RETRY_AFTER:.0f} s."
                )
                return RemoteError(f"{self._describe(reply, tries)} {asked}", fatal=True)
            backoff = min(MAX_BACKOFF, FIRST_BACKOFF * 2 ** min(tries - 1, 20))
            if reply.retry_after is not None:
                self._hold_everyone(reply.retry_after)
            elif tries <= self.retries:
                self.clock.wait(backoff, cancelled)
        return RemoteError(self._describe(reply, tries), fatal=status in _WRONG_SETTINGS)

    def _take_turn(self, cancelled: threading.Event) -> bool:
        while not cancelled.is_set():
            with _TURNS:
                now = self.clock.now()
                wait = self._next_turn - now
                if wait <= 0:
                    self._next_turn = now + self._interval
                    return True
            self.clock.wait(wait, cancelled)
        return False

    def _hold_everyone(self, seconds: float) -> None:
        with _TURNS:
            self._next_turn = max(self._next_turn, self.clock.now() + seconds)

    def _send(self, data: bytes) -> _Reply:
        """Lets no exception of the request out, not even as a cause: it may hold the URL or a header."""
        request = self._request(data)
        opener = _opener(direct=bool(_LOOPBACK.fullmatch(urlsplit(self.url).hostname or "")))
        deadline = time.monotonic() + self.timeout
        try:
            with opener.open(request, timeout=self.timeout) as response:
                text = _read_body(response, deadline).decode("utf-8-sig", errors="replace")
                return _Reply(response.status, text, _retry_after(response.headers))
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            late = isinstance(cause, TimeoutError)
            return _Reply(
                None, f"timeout of {self.timeout:g} s" if late else f"{type(cause).__name__}: {cause}"
            )

    def _request(self, data: bytes) -> urllib.request.Request:
        url, key = self.url, self._key()
        headers = {"Content-Type": "application/json", "Accept": "application/json", "User-Agent": "textenv"}
        if key and self.api_key_query:
            url += f"{'&' if '?' in url else '?'}{self.api_key_query}={quote(key, safe='')}"
        elif key:
            name = self.api_key_header or "Authorization"
            headers[name] = f"Bearer {key}" if name.lower() == "authorization" else key
        return urllib.request.Request(url, data, headers, method="POST")

    def _key(self) -> str:
        if self.api_key_env is None:
            return ""
        key = os.environ.get(self.api_key_env, "").strip()
        # What does not look like a variable's name may be the key itself, given by mistake.
        name = self.api_key_env if re.fullmatch(r"[A-Z]+(_[A-Z0-9]+)+", self.api_key_env) else "that it names"
        require(key, f"api_key_env takes a name, and the environment variable {name} is not set or is empty.")
        require(
            key.isascii() and key.isprintable(),
            f"api_key_env: the environment variable {name} holds a line break or a character that is not ASCII.",
        )
        return key

    def _read(self, text: str, path: str, convert: Callable[[Any], Value]) -> Value | RemoteError:
        try:
            value = json.loads(text)
        except ValueError:
            return RemoteError(f"The reply from {self.where} is not JSON: {self._excerpt(text)}")
        try:
            for step in path.split(".") if path else []:
                value = value[int(step) if isinstance(value, list) else step]
            return convert(value)
        except (LookupError, TypeError, ValueError, OverflowError):
            return RemoteError(f"The reply from {self.where} has no usable {path!r}: {self._excerpt(text)}")

    def _describe(self, reply: _Reply, tries: int) -> str:
        after = f" after {tries} tries" if tries > 1 else ""
        if reply.status is None:
            return f"No reply from {self.where}{after}: {self._excerpt(reply.text)}."
        start = f"{self.where} answered HTTP {reply.status}{after}"
        if reply.status < 400:
            return f"{start}, a redirect. None is followed, lest the key go elsewhere: set the final URL."
        if reply.status in (401, 403):  # The body is left out: it often quotes the ends of the key.
            advice = (
                "Check the key and its rights." if self.api_key_env else "If it needs a key, set api_key_env."
            )
            return f"{start}. {advice}"
        return f"{start}: {self._excerpt(reply.text)}"

    def _excerpt(self, text: str) -> str:
        return f"{_without_key(text[:2000], self._key())[:300]!r}"


def _check_url(url: str) -> None:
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


@functools.cache
def _opener(direct: bool) -> urllib.request.OpenerDirector:
    """With no handler for redirects or errors, so every status comes back as a reply."""
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.ProxyHandler({} if direct else None))
    opener.add_handler(urllib.request.HTTPHandler(debuglevel=0))
    opener.add_handler(urllib.request.HTTPSHandler(debuglevel=0, context=ssl.create_default_context()))
    return opener


def _read_body(response: http.client.HTTPResponse, deadline: float) -> bytes:
    """The socket's timeout starts again with every byte, so it would never end a reply that trickles."""
    body = bytearray()
    while piece := response.read1(2**16):
        body += piece
        if time.monotonic() > deadline:
            raise TimeoutError
    if response.length:
        raise ConnectionError("the reply was cut short")
    return bytes(body)


def _retry_after(headers: Any) -> float | None:
    """Seconds. A date is taken against the server's own, since the two clocks may differ."""
    value = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", value):
        return float(value)
    until = _timestamp(value)
    return None if until is None else max(0.0, until - (_timestamp(headers.get("Date", "")) or time.time()))


def _timestamp(date: str) -> float | None:
    try:
        parsed = email.utils.parsedate_to_datetime(date)
    except (ValueError, OverflowError):
        return None
    return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()


def _without_key(text: str, key: str) -> str:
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
