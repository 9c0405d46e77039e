"""Tells a person's next message, which begins a new run, from what a program says in the middle of one."""

import time

from loopwatch.guard.clients.formats import ModelRequest
from loopwatch.guard.clients.run import Caller, ClientRun

PERSON_PAUSE = 2  # seconds; a program answers sooner


def begins_a_task(request: ModelRequest, run: ClientRun | None, caller: Caller) -> bool:
    """For a request that has a history. `run` is the one that it continues, if that is known."""
    if not request.said:
        return False
    if run is None or run.reply is None:
        return not request.answers_calls
    is_quick = time.monotonic() - run.reply.ended < PERSON_PAUSE
    if run.refusals:  # the application may not have kept the final answer, or may have got an error in its place
        return not is_quick or request.said != run.said
    is_in_same_trace = bool(caller.trace_id) and caller.trace_id == run.caller.trace_id
    return not request.answers_calls and not (is_in_same_trace and (is_quick or request.is_from_teammate))
