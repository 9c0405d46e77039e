"""Flushes where a process ends without running `atexit`: in a forked worker, and on SIGTERM."""

import atexit
import functools
import os
import signal
import threading
import weakref
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from loopwatch_collector.internal_errors import report_internal_error

_flushes: list["weakref.WeakMethod[Callable[[], None]]"] = []


def before_exit(flush: Callable[[], None]) -> None:
    """`flush` is a method, and may be called more than once."""
    _flushes[:] = [*(each for each in _flushes if each()), weakref.WeakMethod(flush)]
    _watch_calls()
    # An application that handles SIGTERM goes on to end in one of the other ways.
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _on_sigterm)


@functools.cache
def _watch_calls() -> None:
    atexit.register(_flush)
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
        try:
            if ends_process(*args, **kwargs):
                _flush()
        finally:
            result = original(*args, **kwargs)
        return result

    flushing.__module__, flushing.__qualname__ = module.__name__, name  # so that it can still be pickled
    setattr(module, name, flushing)


def _flush() -> None:
    for flush in filter(None, [each() for each in _flushes]):
        try:
            flush()
        except Exception:
            report_internal_error("send the last spans")


def _on_sigterm(number: int, frame: FrameType | None) -> None:
    if signal.getsignal(number) is not _on_sigterm:
        return  # the application's own handler calls the one that it replaced, and decides for itself
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)  # it flushes first, and the exit status is the signal's own
    signal.signal(number, _on_sigterm)  # a container's first process outlives that
