"""Turns the guard of the model clients on and off."""

import functools

from loopwatch.guard.clients import calling
from loopwatch.guard.clients.litellm import watch_litellm
from loopwatch.guard.clients.providers import watch_providers
from loopwatch.guard.clients.runs import ClientGuard
from loopwatch.guard.guard import Guard
from loopwatch.sdk.variables import is_on
from loopwatch_collector.internal_errors import report_internal_error

_given: bool | Guard | None = None


def guard_clients(guard: bool | Guard | None) -> None:
    """None leaves an earlier choice as it is. Giving the same again keeps the runs that are under way."""
    global _given
    if guard is None:
        guard = is_on("LOOPWATCH_GUARD", default=False) if _given is None else _given
    try:
        if guard is not _given:
            _given, calling.in_force = guard, None
            if guard:
                calling.in_force = ClientGuard(guard if isinstance(guard, Guard) else Guard())
                _watch_imports()
    except Exception:
        report_internal_error("guard the model clients")


@functools.cache
def _watch_imports() -> None:
    watch_providers()
    watch_litellm()
