"""POSTs JSON to one URL, with a rate limit, a timeout and retries. It knows nothing of scores or prompts."""

import asyncio
import functools
import json
import logging
import math
import os
import re
import ssl
import time
from collections.abc import Callable, Mapping, Sequence
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, urlsplit

import httpx2

from textenv.core.event_loop import wait_for
from textenv.errors import ScorerError, require
from textenv.sampling import retrying
from textenv.sampling.keys import check_url, read_key, without_key

Value = TypeVar("Value")

MAX_REPLY_BYTES = 2**26
# Not the loop of async scorers, so that one of those can call a judge or an `HTTPScorer`.
_THREAD = "textenv-http"
# These say that the URL or the key is wrong, so every request would get the same.
_WRONG_SETTINGS = {*range(300, 400), 401, 403, 404, 405, 407}
_LOOPBACK = re.compile(r"localhost|::1|127(\.\d+){3}")

# httpx2 logs each URL and each reply's headers, and so a key in either. Other code's requests are still logged.
for _name in ("httpx2", *(f"httpcore2.{part}" for part in ("connection", "http11", "proxy", "socks"))):
    logging.getLogger(_name).addFilter(lambda record: record.threadName != _THREAD)


class RemoteError(ScorerError):
    """A request that failed for good.

    :param fatal: any other request would fail in the same way
    :param status: of the last reply, if that was an HTTP error
    """

    def __init__(self, message: str, fatal: bool = False, status: int | None = None) -> None:
        super().__init__(message)
        self.fatal = fatal
        self.status = status


class Clock:
    now = staticmethod(time.monotonic)
    sleep = staticmethod(asyncio.sleep)


class _Reply(NamedTuple):
    status: int | None  # None if no whole reply came; `text` then says why.
    text: str
    headers: Mapping[str, str] = {}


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
        check_url(url)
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
        read_key(api_key_env)

    @property
    def where(self) -> str:
        """The URL without its query, for messages."""
        return self.url.partition("?")[0]

    def post_all(
        self, bodies: Sequence[str], path: str | None, convert: Callable[[Any], Value], tolerant: bool = False
    ) -> list[Value | RemoteError]:
        """For each JSON body, `convert` of the value at the dotted `path` of its reply, or with None, of its text.

        The first failure is raised and ends the batch. If `tolerant`, it takes the place of its value instead,
        unless it is fatal. `convert` refuses a value with a ValueError.
        """
        slots = asyncio.Semaphore(self.concurrency)

        async def attempt(body: str) -> Value | RemoteError:
            await slots.acquire()
            result = await self._post(body.encode(errors="replace"))
            value = result if isinstance(result, RemoteError) else self._read(result, path, convert)
            if isinstance(value, RemoteError) and (value.fatal or not tolerant):
                raise value  # It keeps its slot, so that no further request starts.
            slots.release()
            return value

        return wait_for(map(attempt, bodies), _THREAD)

    async def _post(self, data: bytes) -> str | RemoteError:
        for tries in range(1, self.retries + 2):
            while (wait := self._next_turn - self.clock.now()) > 0:
                await self.clock.sleep(wait)
            self._next_turn = self.clock.now() + self._interval
            reply = await self._send(data)
            if reply.status is not None and reply.status < 300:
                return reply.text
            if not retrying.should_retry(reply.status, reply.headers):
                break
            if tries == 1:
                lapsed = self.clock.now() + retrying.PATIENT_SECONDS
            asked = retrying.retry_after(reply.headers)
            if asked is not None and asked > retrying.MAX_RETRY_AFTER:
                limit = f"It asks for a wait of {asked:.0f} s; the limit is {retrying.MAX_RETRY_AFTER:.0f} s."
                return RemoteError(f"{self._describe(reply, tries)} {limit}", fatal=True)
            if asked is not None:  # It holds for the other requests too.
                self._next_turn = max(self._next_turn, self.clock.now() + asked)
            elif tries <= self.retries:
                await self.clock.sleep(retrying.backoff(tries))
            is_last_wait = tries == self.retries >= retrying.PATIENT_RETRIES
            if is_last_wait and reply.status is not None and self.clock.now() < lapsed:
                await self.clock.sleep(lapsed - self.clock.now())
        return RemoteError(self._describe(reply, tries), reply.status in _WRONG_SETTINGS, reply.status)

    async def _send(self, data: bytes) -> _Reply:
        """Lets no exception of the request out, not even as a cause: it may hold the URL or a header."""
        url, key = self.url, read_key(self.api_key_env)
        headers = {"Content-Type": "application/json", "Accept": "application/json", "User-Agent": "textenv"}
        if key and self.api_key_query:
            url += f"{'&' if '?' in url else '?'}{self.api_key_query}={quote(key, safe='')}"
        elif key:
            name = self.api_key_header or "Authorization"
            headers[name] = f"Bearer {key}" if name.lower() == "authorization" else key
        pool = _pool(os.getpid(), use_proxies=not _LOOPBACK.fullmatch(urlsplit(self.url).hostname or ""))
        request = pool.stream("POST", url, content=data, headers=headers)
        body = bytearray()
        try:
            # httpx2's own timeout starts again with every byte, so it would never end a reply that trickles.
            async with asyncio.timeout(self.timeout), request as response:
                async for piece in response.aiter_bytes():
                    body += piece
                    if len(body) > MAX_REPLY_BYTES:
                        return _Reply(None, f"over {MAX_REPLY_BYTES} bytes", {"x-should-retry": "false"})
        except TimeoutError:
            return _Reply(None, f"timeout of {self.timeout:g} s")
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError) as error:
            return _Reply(None, f"{type(error).__name__}: {error}")
        return _Reply(response.status_code, body.decode("utf-8-sig", errors="replace"), response.headers)

    def _read(self, text: str, path: str | None, convert: Callable[[Any], Value]) -> Value | RemoteError:
        if path is None:
            return convert(text)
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
        return f"{without_key(text[:2000], read_key(self.api_key_env))[:300]!r}"


@functools.cache
def _pool(process: int, use_proxies: bool) -> httpx2.AsyncClient:
    """One for each process, so that a `Client` holds no socket and can be pickled or forked."""
    return httpx2.AsyncClient(
        follow_redirects=False,
        timeout=None,
        trust_env=use_proxies,
        verify=ssl.create_default_context(),
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=None),
        cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
    )
