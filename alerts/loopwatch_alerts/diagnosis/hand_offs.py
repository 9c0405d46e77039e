"""Tells a call that passes the work to another agent from a tool that does some."""

from loopwatch_alerts.patterns.tool_names import is_hand_off
from loopwatch_collector.model.run import Call
from loopwatch_collector.runs.hand_offs import is_hand_off_span


def has_hand_off_span(call: Call) -> bool:
    """By the span's own name, since its facts have taken those of the call."""
    return any(ran.span.tool and is_hand_off_span(ran.span.tool.name, ran.span.tool.call_id) for ran in call.executions)


def may_hand_off(call: Call) -> bool:
    """A name is only a sign: `transfer_to_human` may be an ordinary tool."""
    return is_hand_off(call.name, call.arguments) or has_hand_off_span(call)
