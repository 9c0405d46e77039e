"""The provider's own token counts. AutoGen's result leaves out the cached ones, but its events have them."""

import functools
import sys
from contextvars import ContextVar
from typing import Any

from autogen_core.logging import LLMCallEvent, LLMStreamEndEvent
from autogen_core.models import RequestUsage

from loopwatch.sdk.private import autogen_stream_details
from loopwatch_collector.extract.replies import highest_usage, read_reply, read_usage, usage_of
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.model.facts import Usage

_reported: ContextVar[Usage | None] = ContextVar("loopwatch_autogen_usage", default=None)


def expect_usage() -> None:
    """Call it before a model call, and `usage_of_call` after."""
    _watch(LLMCallEvent)
    _watch(LLMStreamEndEvent)
    _reported.set(None)


def usage_of_call(counted: RequestUsage) -> Usage | None:
    return highest_usage([_reported.get(), usage_of(counted.prompt_tokens, counted.completion_tokens)])


@functools.cache
def _watch(kind: Any) -> None:
    """A log handler won't do: turning the events' logger on would send prompts to the application's logs."""
    build = kind.__init__

    @functools.wraps(build)
    def build_and_read(self: Any, *args: Any, **kwargs: Any) -> None:
        build(self, *args, **kwargs)
        try:
            streamed = autogen_stream_details(sys._getframe(1))[2] if kind is LLMStreamEndEvent else None
            _reported.set(read_usage(streamed) if streamed else read_reply(kwargs.get("response")).usage)
        except Exception:
            report_internal_error("read an AutoGen event")

    kind.__init__ = build_and_read
