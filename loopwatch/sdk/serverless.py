"""Platforms that freeze a process, or take away its CPU, as soon as its handler has returned."""

import math
import os
import time
from functools import cache

from opentelemetry.sdk.trace import ReadableSpan

from loopwatch.sdk import open_calls
from loopwatch.sdk.sender import Sender
from loopwatch.sdk.variables import is_on

# AWS Lambda and Netlify, Cloud Run, Cloud Run functions, Azure Functions and Vercel.
PLATFORM_VARIABLES = ("AWS_LAMBDA_FUNCTION_NAME", "K_SERVICE", "FUNCTION_TARGET", "FUNCTIONS_WORKER_RUNTIME", "VERCEL")
# All in seconds.
FLUSH_TIMEOUT = 2.0
FLUSH_TIMEOUT_WHILE_DOWN = 0.05
FLUSH_INTERVAL_WHILE_BUSY = 5.0


def is_root(span: ReadableSpan) -> bool:
    return not span.parent or span.parent.is_remote


class ServerlessFlusher:
    """Flushes when a root span ends, which is the last moment that the process is sure to run."""

    def __init__(self) -> None:
        self.count = 0  # the process may have been frozen after each
        self._last_flush = self._last_timeout = -math.inf

    def after(self, span: ReadableSpan, sender: Sender) -> None:
        if not is_root(span):
            return
        self.count += 1
        # While another request runs, nothing is frozen and a flush would delay it. In case that request never
        # ends, flush now and then anyway.
        if time.monotonic() - self._last_flush < FLUSH_INTERVAL_WHILE_BUSY and open_calls.has_other_root(span):
            return
        is_down = sender.is_failing or self._last_timeout > sender.last_success
        if not sender.flush(FLUSH_TIMEOUT_WHILE_DOWN if is_down else FLUSH_TIMEOUT):
            self._last_timeout = time.monotonic()
        self._last_flush = time.monotonic()


@cache
def handler_ends() -> ServerlessFlusher | None:
    """None for a process that is not serverless."""
    is_chosen = bool(os.environ.get("LOOPWATCH_SERVERLESS", "").strip())
    is_serverless = is_on("LOOPWATCH_SERVERLESS") if is_chosen else any(map(os.environ.get, PLATFORM_VARIABLES))
    return ServerlessFlusher() if is_serverless else None
