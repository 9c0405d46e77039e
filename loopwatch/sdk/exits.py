"""Flushes where a process ends without running `atexit`: in a forked worker, and on SIGTERM."""

import atexit
import functools
import os
import signal
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any, Protocol

from loopwatch.sdk.sigterm import SigtermDeferral
from loopwatch_collector.internal_errors import report_internal_error


class SpanSource(Protocol):
    """Something that holds spans which must be sent before the process ends."""

    def has_unsent_spans(self) -> bool: ...

    def send_last_spans(self) -> None:
        """May be called more than once."""


_sources: list["weakref.ref[SpanSource]"] = []


def before_exit(source: SpanSource) -> None:
    _sources[:] = [*(reference for reference in _sources if reference()), weakref.ref(source)]
    _watch_calls()


@functools.cache
def _watch_calls() -> None:
    atexit.register(_at_exit)
    _flush_before(os, "_exit", lambda *_, **__: True)  # how multiprocessing, Celery and RQ end a worker
    # A handler such as uvicorn's puts the default back when it is done, and sends the signal again.
    _flush_before(signal, "raise_signal", _is_fatal)
    _flush_before(os, "kill", lambda pid, number: pid == os.getpid() and _is_fatal(number))


def _is_fatal(number: int) -> bool:
    return number == signal.SIGTERM and signal.getsignal(number) is signal.SIG_DFL


def _flush_before(module: ModuleType, name: str, ends_process: Callable[..., bool]) -> None:
    original = getattr(module, name)

    @functools.wraps(original)
    def flushing(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as ending:
            try:
                if ends_process(*args, **kwargs):
                    _flush()
                    sigterm.deliver_pending()
                    ending.enter_context(sigterm.suspended())
            finally:
                result = original(*args, **kwargs)
        return result

    flushing.__module__, flushing.__qualname__ = module.__name__, name  # so that it can still be pickled
    setattr(module, name, flushing)


def _at_exit() -> None:
    _flush()
    sigterm.deliver_pending()
    sigterm.suspend()  # its thread is about to stop


def _flush() -> None:
    for source in _live_sources():
        try:
            source.send_last_spans()
        except Exception:
            report_internal_error("send the last spans")


def _live_sources() -> list[SpanSource]:
    return [source for reference in _sources if (source := reference())]


sigterm = SigtermDeferral(lambda: any(source.has_unsent_spans() for source in _live_sources()), _flush)
