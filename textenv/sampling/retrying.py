"""Which failed requests are tried again, and when. The rules are those of OpenAI's client."""

import email.utils
import random
import re
import time
from collections.abc import Mapping
from datetime import UTC

MAX_BACKOFF = 60.0
# A server that asks for a longer wait is out of quota, and a run should say so, not hang.
MAX_RETRY_AFTER = 600.0
# With this many retries or more, the last waits until a per-minute limit must have lapsed.
PATIENT_RETRIES = 5
PATIENT_SECONDS = 65.0


def should_retry(status: int | None, headers: Mapping[str, str]) -> bool:
    by_status = status is None or status in (408, 409, 429) or status >= 500
    return {"true": True, "false": False}.get(headers.get("x-should-retry", ""), by_status)


def backoff(tries: int) -> float:
    """Up to a quarter is taken off, so that requests which failed together do not return together."""
    return min(MAX_BACKOFF, 2 ** (tries - 1)) * random.SystemRandom().uniform(0.75, 1)


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that the server asks for. A date is taken against its own, since the clocks may differ."""
    for name, per_second in ("retry-after-ms", 1000), ("retry-after", 1):
        if re.fullmatch(r"\d+(\.\d+)?", headers.get(name, "")):
            return float(headers[name]) / per_second
    until = _timestamp(headers.get("retry-after", ""))
    return None if until is None else max(0.0, until - (_timestamp(headers.get("date", "")) or time.time()))


def _timestamp(date: str) -> float | None:
    try:
        parsed = email.utils.parsedate_to_datetime(date)
    except (ValueError, OverflowError):
        return None
    return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()
