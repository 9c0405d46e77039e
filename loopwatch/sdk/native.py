"""Threads, locks and queues that gevent can't turn into greenlets, and signal handlers as the system sees them."""

import ctypes
import functools
import importlib.util
import signal
import sys
import threading
from _queue import Empty, SimpleQueue  # gevent patches the ones in `queue`
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import BuiltinImporter, ModuleSpec
from typing import Any, cast

from loopwatch_collector.internal_errors import report_internal_error


@functools.cache
def _unpatched_threads() -> Any:
    """A second copy of `_thread`, since gevent patches the first, before or after Loopwatch starts."""
    module = importlib.util.module_from_spec(cast(ModuleSpec, BuiltinImporter.find_spec("_thread")))
    BuiltinImporter.exec_module(module)
    return module


def start_thread(work: Callable[..., None], *arguments: Any) -> None:
    """Starts a daemon thread. A greenlet would stand still while the application computes, and outlive a fork."""
    with _sigterm_blocked():
        _unpatched_threads().start_new_thread(work, arguments)


@contextmanager
def _sigterm_blocked() -> Iterator[None]:
    """A new thread inherits this mask. The handler in `sigterm.py` would lose a signal that reached a thread before
    Python had registered it."""
    if sys.platform == "win32":
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def new_lock() -> "threading.RLock":
    return cast("threading.RLock", _unpatched_threads().RLock())


class Wakeup:
    """Lets one thread cut another's sleep short. Unlike `threading.Event`, it can be set from a signal handler."""

    def __init__(self) -> None:
        self._requests: SimpleQueue[None] = SimpleQueue()

    def set(self) -> None:
        if self._requests.empty():
            self._requests.put(None)

    def wait(self, timeout: float) -> None:
        """Returns at once if `set` was called since the last wait."""
        with suppress(Empty):
            self._requests.get(timeout=timeout)


@functools.cache
def _getsig() -> Any:
    return ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))


def handler_address(number: int) -> int:
    """The handler that the system would run, or -1. `signal.getsignal` knows only those that Python has set."""
    try:
        return int(_getsig()(number))
    except Exception:
        report_internal_error("read a signal's handler")
        return -1
