"""What all guarded clients share: whose call this is, and whether another guard has judged it already."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from loopwatch.guard.clients.run import Caller
from loopwatch.guard.clients.runs import ClientGuard, ClientTurn
from loopwatch.guard.ending import RunStopped
from loopwatch.sdk import guarded_runs
from loopwatch.sdk.integrations.callers import calling_span

in_force: ClientGuard | None = None
# LiteLLM calls the OpenAI client, which must not judge the same request again. A list, which is emptied afterwards,
# since a task that is started meanwhile keeps a copy of the context.
_sending: ContextVar[list[ClientTurn | None] | None] = ContextVar("loopwatch_client_call", default=None)


def is_outermost() -> bool:
    """Whether clients are guarded, and no other is at work on this request."""
    return in_force is not None and not _sending.get()


def guard_for_call() -> ClientGuard | None:
    """None where an adapter or `before_model_call` guards this call."""
    return None if guarded_runs.expected_model_call() else in_force


def caller() -> Caller:
    worker = threading.get_ident()
    with suppress(RuntimeError):
        worker = id(asyncio.current_task())
    span = calling_span() or guarded_runs.running_span()
    return Caller(span.get_span_context().trace_id, worker)


def current_turn() -> ClientTurn | None:
    """The turn that wants the reply to the HTTP request that is being made."""
    return (_sending.get() or [None])[0]


@contextmanager
def sending(turn: ClientTurn | None, *, reads_reply: bool = True) -> Iterator[None]:
    """Wraps the client's own work on a request. Raises RunStopped where the caller can't take a final answer."""
    _sending.set(sent := [turn if reads_reply else None])
    expected = guarded_runs.expected_model_call()
    try:
        if turn:
            expected = turn.guard.orders.expect("model", is_prevented=turn.answer is not None)
            guarded_runs.hand_back(expected, calling_span())
        if turn and turn.must_raise:
            raise RunStopped(turn.answer)
        yield
        if turn:
            turn.read(None)
        if expected:
            expected.close()
    except BaseException:
        if turn:
            turn.fail()
        if turn and expected:  # another guard's call stays expected, since its framework may try again
            expected.close()
        raise
    finally:
        sent.clear()
