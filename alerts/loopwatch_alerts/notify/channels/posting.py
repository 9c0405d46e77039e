"""One HTTP POST, with its failures sorted into permanent and temporary."""

import logging
import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from functools import cache
from typing import TYPE_CHECKING

from loopwatch_alerts.notify.channels.channel import DeliveryError

if TYPE_CHECKING:
    import httpx

TIMEOUT = 10
TEMPORARY = {408, 409, 425, 429}
# These are about the address, the login or the load, and any other message would get them too.
ABOUT_THE_CHANNEL = {*range(300, 400), 401, 404, 405, 407, 410, 429, 503}
MAX_RETRY_AFTER = 3600


def check_url(url: str) -> str:
    import httpx

    try:
        parts = httpx.URL(url)
    except httpx.InvalidURL:
        parts = httpx.URL()
    if parts.scheme not in ("http", "https") or not parts.host:
        raise ValueError("the URL must begin with https:// or http:// and name a host")
    return url


@cache
def _client() -> "httpx.Client":
    import httpx

    for library in ("httpx", "httpcore"):  # these log each address, and a webhook's address is its secret
        logging.getLogger(library).setLevel(logging.CRITICAL)
    return httpx.Client(timeout=TIMEOUT, headers={"user-agent": "Loopwatch", "content-type": "application/json"})


def post(url: str, body: bytes, headers: Mapping[str, str] | None = None) -> None:
    import httpx

    try:
        with _client().stream("POST", url, content=body, headers=headers) as response:
            if response.is_success:
                return
            status = response.status_code
            # Slack names the fault in one word. Any other body might echo the address.
            word = re.fullmatch(rb"[a-z]{2,15}(?:_[a-z]{2,15}){1,4}", next(response.iter_raw(), b"").strip())
    except httpx.HTTPError as error:
        # Some servers hang up on a body that is too large, or take too long over it.
        was_sent = not isinstance(
            error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError | httpx.PoolTimeout
        )
        raise DeliveryError(f"no answer ({type(error).__name__})", may_be_the_message=was_sent) from None
    reason = word[0].decode() if word and word[0].decode() not in url else ""
    raise refusal(status, reason, retry_seconds(response.headers.get("retry-after")))


def refusal(status: int, reason: str = "", retry_after: float | None = None) -> DeliveryError:
    permanent = status < 500 and status not in TEMPORARY
    return DeliveryError(
        f"HTTP {status} {reason}".strip(),
        permanent=permanent,
        may_be_the_message=status not in ABOUT_THE_CHANNEL,
        retry_after=None if permanent else retry_after,
    )


def retry_seconds(retry_after: str | None) -> float | None:
    if not retry_after:
        return None
    try:
        is_number = re.fullmatch(r"[0-9]+(?:\.[0-9]+)?", retry_after)
        wait = float(retry_after) if is_number else parsedate_to_datetime(retry_after).timestamp() - time.time()
    except ValueError:
        return None
    return min(max(wait, 0), MAX_RETRY_AFTER)
