"""Logs and counts Loopwatch's own bugs, so that none reaches the agent or costs a batch."""

import logging
import sys
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")
Failure = tuple[str, str]  # the task, and the type of the exception; its text may quote a span

logger = logging.getLogger("loopwatch")
raise_errors = False  # Loopwatch's own tests set this, so that no bug hides in a log
_reported: set[str] = set()
# A server takes these every few seconds. A deque needs no lock, which a fork or a signal could leave held.
_failures: deque[Failure] = deque(maxlen=10_000)


def report_internal_error(task: str) -> None:
    """Call from an `except` block. Only a task's first failure is a warning, as it may recur on every span."""
    if raise_errors:
        raise
    _failures.append((task, type(sys.exc_info()[1]).__name__))
    level = logging.DEBUG if task in _reported else logging.WARNING
    _reported.add(task)
    logger.log(level, "Loopwatch could not %s", task, exc_info=True)


def take_failures() -> list[Failure]:
    """Those reported since the last call."""
    taken = []
    with suppress(IndexError):
        while True:
            taken.append(_failures.popleft())
    return taken


def with_failures(work: Callable[..., T], *arguments: object) -> tuple[T, list[Failure]]:
    """For a worker process, whose parent gives the failures to `add_failures`."""
    return work(*arguments), take_failures()


def add_failures(failures: Iterable[Failure]) -> None:
    _failures.extend(failures)
