"""Detects that an exception comes from a retry inside the tool, which hides how the earlier attempts ended."""

import traceback
from collections.abc import Mapping
from types import FrameType
from typing import Any

# The variable in which a retry loop counts, and its value during the first attempt.
_COUNTERS = {
    "retry_state.attempt_number": 1,  # tenacity and stamina
    "tries": 1,  # backoff
    "attempts": 1,  # botocore
    "retries_taken": 0,  # the OpenAI and Anthropic clients, and others that Stainless generates
    "num_retries": 0,  # Stripe
    "attempt": 0,  # for attempt in range(3)
}
# Where an exception keeps urllib3's earlier attempts, and a frame those that it is about to give up on.
_HISTORIES = ("response.raw.retries.history", "retries.history")
_REDIRECTS_AFTER_SUCCESS = (302, 303)


def follows_another_attempt(error: BaseException) -> bool:
    """A 302 or 303 redirect counts too, since a server answers so once it has done the work."""
    redirects = _at(error, "response.history") or ()
    if any(_at(redirect, "status_code") in _REDIRECTS_AFTER_SUCCESS for redirect in redirects):
        return True
    scopes = [error, *(frame.f_locals for frame in _frames_inside_the_guard(error))]
    return any(_has_retried(scope) for scope in scopes)


def _has_retried(scope: object) -> bool:
    counts = ((_at(scope, path), first) for path, first in _COUNTERS.items())
    if any(type(count) is int and count > first for count, first in counts):
        return True
    return any(_at(scope, path) for path in _HISTORIES)


def _frames_inside_the_guard(error: BaseException) -> list[FrameType]:
    """The frames of the tool itself. A retry loop outside the guard has each of its attempts checked separately."""
    frames: list[FrameType] = []
    for frame, _ in traceback.walk_tb(error.__traceback__):
        frames = [] if frame.f_globals.get("__name__", "").startswith("loopwatch.") else [*frames, frame]
    return frames


def _at(holder: Any, path: str) -> Any:
    for name in path.split("."):
        holder = holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)
    return holder
