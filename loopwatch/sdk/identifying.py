"""`identify()`, and the processor that puts what it was given on spans.

The names are kept in OpenTelemetry's context. So they go wherever the current span goes, and end with its block.
"""

import logging
import weakref
from collections.abc import Mapping
from enum import Enum
from typing import Any, Self

from opentelemetry import context
from opentelemetry.sdk.trace import Span, SpanProcessor

from loopwatch.sdk import private
from loopwatch_collector.extract.dialects.common import label
from loopwatch_collector.internal_errors import report_internal_error

logger = logging.getLogger("loopwatch")
USER, CONVERSATION = "user.id", "gen_ai.conversation.id"
Names = Mapping[str, str | int | float]
_KEY = context.create_key("loopwatch.identity")
_pool_jobs: weakref.WeakSet[object] = weakref.WeakSet()  # those that will clear the names when they end


class Identity:
    """What one call of `identify()` named. As a context manager, it takes the names back when the block ends."""

    def __init__(self, given: Mapping[str, object]) -> None:
        self.names: Names = {}
        self._around: Identity | None = None
        self._is_block = False
        self._token: Any = None
        try:
            # An earlier plain call may be the last request's, so only the names of `with` blocks are kept.
            earlier = _current()
            self._around = earlier if earlier is None or earlier._is_block else earlier._around
            self.names = {**(self._around.names if self._around else {}), **_as_attributes(given)}
            self._token = context.attach(context.set_value(_KEY, self))
            if (job := private.running_pool_job()) and job not in _pool_jobs:
                _pool_jobs.add(job)
                job.add_done_callback(_forget)
        except Exception:
            report_internal_error("identify a run")

    def __enter__(self) -> Self:
        self._is_block = True
        if _current() is not self:  # it was made elsewhere, or is used again
            self._token = context.attach(context.set_value(_KEY, self))
        return self

    def __exit__(self, *details: object) -> None:
        token, self._token = self._token, None
        if token:
            context.detach(token)


def identify(user: object = None, conversation: object = None, **attributes: object) -> Identity:
    """Names whom the current run is for. It never raises an error.

    The names go on every span that this thread or task starts from now on, and budgets and guards go by them. They
    last until the end of the `with` block, or else of the current span's block, the task or the thread pool's job.

    Args:
        user: The id of the person or account. None names nobody.
        conversation: The id of the chat or job. Traces that share it are one run.
        attributes: More span attributes, such as `tenant="acme"`, for a budget's `spend_by`.
    """
    named = {key: value for key, value in ((USER, user), (CONVERSATION, conversation)) if value is not None}
    return Identity(attributes | named)


def identified() -> Names:
    """The span attributes that `identify()` has given here."""
    identity = _current()
    return identity.names if identity else {}


class IdentityProcessor(SpanProcessor):
    """Puts the names on each span as it starts, so that a run has them long before its root span ends."""

    def __init__(self) -> None:
        self._named: weakref.WeakKeyDictionary[Span, Names] = weakref.WeakKeyDictionary()

    def on_start(self, span: Span, parent_context: context.Context | None = None) -> None:
        try:
            if (identity := _current(parent_context) or _current()) and identity.names:
                self._named[span] = identity.names
                _stamp(span, identity.names)
        except Exception:
            report_internal_error("name a span's user")

    def _on_ending(self, span: Span) -> None:
        """The framework may have set ids of its own since, or the SDK's limit may have dropped ours."""
        try:
            if self._named and (names := self._named.pop(span, None)):
                _stamp(span, names)
        except Exception:
            report_internal_error("name a span's user")

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return True


def _current(place: context.Context | None = None) -> Identity | None:
    found = context.get_value(_KEY, place)
    return found if isinstance(found, Identity) else None


def _forget(_: object) -> None:
    """A pool's thread keeps its context from one job to the next."""
    if _current():
        context.attach(context.set_value(_KEY, None))


def _stamp(span: Span, names: Names) -> None:
    """Some frameworks draw a conversation id for each run, so the application's own replaces it."""
    attributes = private.live_attributes(span)
    for key, value in names.items():
        if key in (USER, CONVERSATION) or key not in attributes:
            attributes[key] = value


def _as_attributes(given: Mapping[str, object]) -> Names:
    """A value that can't be written as text is left out, and the others still count."""
    names: dict[str, str | int | float] = {}
    for key, value in given.items():
        try:
            value = value.value if isinstance(value, Enum) else value
            if isinstance(value, bool | float) and key not in (USER, CONVERSATION):
                names[key] = value
            elif value is not None and (text := label(str(value))):
                names[key] = text
        except Exception:
            logger.warning("Loopwatch: identify() can't write %s as text, and leaves it out", key)
    return names
