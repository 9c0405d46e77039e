"""OpenInference's span of an OpenAI Agents hand-off names the next agent, and not the tool that was called."""

import re
from collections.abc import Sequence

from loopwatch_collector.model.facts import ToolCall
from loopwatch_collector.model.run import Call

_SPAN_NAME = re.compile(r"handoff(?: to .+)?")  # one that failed names no agent


def is_hand_off_span(name: str, call_id: str) -> bool:
    return not call_id and _SPAN_NAME.fullmatch(name) is not None


def request_behind(tool: ToolCall, asked: Sequence[Call]) -> Call | None:
    """The SDK runs a response's other tools first, and then the first of its hand-offs, which can have any name."""
    if any(call.name == tool.name for call in asked):
        return None  # an ordinary tool of that name
    usual_name = re.sub(r"[^a-zA-Z0-9]", "_", tool.name.replace("handoff", "transfer", 1)).lower()
    waiting = [call for call in asked if call.requested and not (call.executions or call.blocked)]
    return min(waiting, key=lambda call: call.name != usual_name, default=None)
