"""The spans that show what the guard did. They hold no argument or result."""

from opentelemetry import trace

from loopwatch.guard.orders import OrderedRun
from loopwatch.sdk import private
from loopwatch.sdk.guarded_runs import running_span
from loopwatch.sdk.integrations.hidden_spans import is_hidden
from loopwatch.sdk.integrations.outlets import current_outlet
from loopwatch_collector.extract.dialects import recognise
from loopwatch_collector.extract.dialects.common import ARGS_HASH, GUARDED_RUN, OBEYED, OBSERVED, PREVENTED, STOPPED

NOTICE = "loopwatch.guard.notice"
SCOPE = "loopwatch.guard"
_tracer = trace.get_tracer(SCOPE)


def _mark(name: str, attributes: dict[str, str]) -> None:
    _tracer.start_span(name, trace.set_span_in_context(running_span()), attributes=attributes).end()


def _mark_in_call(name: str, attributes: dict[str, str]) -> None:
    """Adds the mark inside the tool's span, which would otherwise count as an execution. Only the outlet's tracer can
    start a span inside a hidden one."""
    span = running_span()
    found = is_hidden(span) and span.is_recording() and recognise(private.live_attributes(span))
    if found and found[1] == "tool" and (outlet := current_outlet()):
        inside = trace.set_span_in_context(trace.NonRecordingSpan(span.get_span_context()))
        outlet.tracer(SCOPE, None).start_span(name, inside, attributes=attributes).end()
    else:
        _mark(name, attributes)


def _mark_in_run(name: str, attributes: dict[str, str], run: OrderedRun) -> None:
    """Adds the mark to the trace of the run's last call. The server can't join a trace with no call to the run."""
    parent, outlet, place = running_span(), run.source or current_outlet(), run.last_place
    if place and place.trace_id != parent.get_span_context().trace_id:
        parent = trace.NonRecordingSpan(place)
    tracer = outlet.applications_tracer(SCOPE) if outlet else _tracer
    tracer.start_span(name, trace.set_span_in_context(parent), attributes=attributes).end()


def mark_call(tool: str, call_id: str, args_hash: str | None, reason: str, enforced: bool) -> None:
    if not enforced:
        _mark(f"guard would refuse {tool}", {OBSERVED: reason})
        return
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": tool,
        "gen_ai.tool.call.id": call_id,
        ARGS_HASH: args_hash,
        PREVENTED: reason,
    }
    _mark_in_call(f"execute_tool {tool}", {key: value for key, value in attributes.items() if value})


def mark_notice(cause: str, enforced: bool, run: OrderedRun) -> None:
    name = "guard told the model" if enforced else "guard would tell the model"
    _mark_in_run(name, {NOTICE if enforced else OBSERVED: cause}, run)


def mark_stop(why: str, enforced: bool, run: OrderedRun, order_id: str = "") -> None:
    name = "guard told the run to stop" if enforced else "guard would stop the run"
    attributes = {STOPPED if enforced else OBSERVED: why, GUARDED_RUN: run.id}
    _mark_in_run(name, attributes | {OBEYED: order_id} if order_id else attributes, run)


def mark_model_call_skipped() -> None:
    """For a framework that has already opened the span of the model call that the guard then answers."""
    span = trace.get_current_span()
    if getattr(span, "attributes", {}).get("gen_ai.operation.name") == "chat":
        span.set_attribute(PREVENTED, "run_stopped")
