"""Delays a SIGTERM that would kill the process, until the waiting spans are sent.

A Python handler would not work: the application would see it, only the main thread can set one, and it doesn't run
during a long C call. `faulthandler` has a handler in C that writes to a pipe, which wakes a thread of ours.
"""

import faulthandler
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from loopwatch.sdk import native
from loopwatch_collector.internal_errors import report_internal_error

_kill = os.kill  # before it is made to flush


class SigtermDeferral:
    """A SIGTERM handler that is installed only while there are unsent spans."""

    def __init__(self, has_unsent_spans: Callable[[], bool], flush: Callable[[], None]) -> None:
        self._has_unsent_spans, self._flush = has_unsent_spans, flush
        self._handler: int | None = None  # its address, once it has been put in place
        self._reset()
        if hasattr(os, "register_at_fork"):  # or a signal to a new child could wake its parent's thread
            os.register_at_fork(before=self.suspend, after_in_parent=self.resume, after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = native.new_lock()
        self._pipe: int | None = None
        self._suspensions = 0 if hasattr(faulthandler, "register") else 1  # Windows has no such signal
        self._has_arrived = False

    def arm(self) -> None:
        """Installs the handler, unless the application has one of its own, in Python or in C."""
        with self._lock:
            if self._suspensions or native.handler_address(signal.SIGTERM) != signal.SIG_DFL:
                return
            try:
                self._install()
            except Exception:
                self._suspensions += 1
                report_internal_error("watch for SIGTERM")

    def _install(self) -> None:
        if self._pipe is None:
            reading, self._pipe = os.pipe()
            os.set_blocking(self._pipe, False)
            native.start_thread(self._watch, reading)
        if self._handler:  # it was replaced, and `faulthandler` doesn't know
            faulthandler.unregister(signal.SIGTERM)
        faulthandler.register(signal.SIGTERM, self._pipe, all_threads=False)
        self._handler = native.handler_address(signal.SIGTERM)

    def update(self) -> None:
        with self._lock:
            if self._has_unsent_spans():
                self.arm()
            else:
                self._uninstall()

    def deliver_pending(self) -> None:
        """Kills the process with a signal that was delayed. The application has run on meanwhile, and may be
        exiting."""
        if self._has_arrived:
            with self.suspended():
                _kill(os.getpid(), signal.SIGTERM)
            self._has_arrived = False  # a container's first process outlives that

    def suspend(self) -> None:
        with self._lock:
            self._suspensions += 1
            self._uninstall()

    def resume(self) -> None:
        with self._lock:
            self._suspensions -= 1
            self.update()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        self.suspend()
        try:
            yield
        finally:
            self.resume()

    def _uninstall(self) -> None:
        if self._handler and native.handler_address(signal.SIGTERM) == self._handler:
            faulthandler.unregister(signal.SIGTERM)
            self._handler = None

    def _watch(self, reading: int) -> None:
        with suppress(OSError), open(reading, "rb", buffering=0, closefd=False) as pipe:
            while pipe.read(2**16):
                # Otherwise a handler in C has called the one that it replaced, and decides for itself.
                if native.handler_address(signal.SIGTERM) in (self._handler, signal.SIG_DFL):
                    self._has_arrived = True
                    self._flush()
                    self.deliver_pending()
        self.suspend()  # the application has closed every file, as a daemon does
