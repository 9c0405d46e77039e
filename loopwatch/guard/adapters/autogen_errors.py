"""Passes a tool's own exception, which the AutoGen workbench catches, to the attempt that runs the tool."""

import traceback
import weakref
from contextvars import ContextVar
from functools import partial

from autogen_core.tools import Workbench
from pydantic import ValidationError

from loopwatch.guard.attempt import Attempt
from loopwatch.sdk import private

_running: ContextVar[tuple[weakref.ref[Attempt], int] | None] = ContextVar("loopwatch_autogen_attempt", default=None)


def listen_to(workbench: Workbench) -> None:
    private.on_autogen_tool_error(workbench, partial(_note, id(workbench)))


def report_to(attempt: Attempt, workbench: Workbench) -> None:
    """A workbench serves many calls at once, and each has a context of its own."""
    _running.set((weakref.ref(attempt), id(workbench)))


def _note(workbench_id: int, error: Exception) -> None:
    running = _running.get()
    attempt = running[0]() if running and running[1] == workbench_id else None
    if attempt and attempt.error is None:  # a group comes before its members
        functions = {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
        are_arguments_wrong = isinstance(error, ValidationError) and functions.isdisjoint(("run", "run_stream"))
        attempt.error, attempt.has_begun = error, not are_arguments_wrong
