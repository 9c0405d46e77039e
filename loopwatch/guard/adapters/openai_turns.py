"""Reads the OpenAI Agents SDK's responses for the guard, and keeps a stopped run from handing off.

The SDK lets a run end after a tool, and not after a hand-off. So a stopped run is offered its hand-offs as tools.
"""

import copy
import inspect
from collections.abc import Callable
from typing import Any

from agents import FunctionTool, Handoff, ItemHelpers, ModelResponse, RunContextWrapper, handoff

from loopwatch.guard.guard import Guard


def record_reply(guard: Guard, response: ModelResponse, agent: str) -> None:
    """A hosted tool's item has neither name nor arguments, and counts as progress."""
    text = "\n".join(filter(None, map(ItemHelpers.extract_last_text, response.output)))
    calls = [
        (
            getattr(item, "name", None) or item.type,
            getattr(item, "arguments", None),
            getattr(item, "call_id", None) or "",
        )
        for item in response.output
        if item.type not in ("message", "reasoning")
    ]
    guard.record_reply(text, calls, agent)


def closed_when(target: Any, is_stopped: Callable[[RunContextWrapper[Any]], bool]) -> Handoff[Any, Any]:
    closed = copy.copy(_as_handoff(target))
    own = closed.is_enabled

    async def is_enabled(context: RunContextWrapper[Any], agent: Any) -> bool:
        enabled = not is_stopped(context) and (own(context, agent) if callable(own) else own)
        return bool(await enabled if inspect.isawaitable(enabled) else enabled)

    closed.is_enabled = is_enabled
    return closed


def stand_in_for(target: Any) -> FunctionTool:
    async def decline(context: Any, arguments: str) -> str:
        return "Not handed off: the run has been stopped."

    as_handoff = _as_handoff(target)
    schema = as_handoff.input_json_schema or {"type": "object", "properties": {}}
    return FunctionTool(
        as_handoff.tool_name,
        as_handoff.tool_description,
        schema,
        decline,
        strict_json_schema=as_handoff.strict_json_schema,
    )


def _as_handoff(target: Any) -> Handoff[Any, Any]:
    return target if isinstance(target, Handoff) else handoff(target)
