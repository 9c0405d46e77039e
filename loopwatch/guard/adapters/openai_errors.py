"""Passes a tool's own exception, which the OpenAI Agents invoker catches, to the attempt that runs the tool."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

from agents import FunctionTool, ModelBehaviorError
from agents.tool import ToolOriginType, get_function_tool_origin

from loopwatch.guard.attempt import Attempt
from loopwatch.sdk import private

_running: ContextVar[tuple[Attempt, FunctionTool]] = ContextVar("loopwatch_openai_agents_attempt")


def listen_to(invoker: object, tool: FunctionTool) -> None:
    private.on_openai_agents_tool_error(invoker, partial(_note, tool))


@contextmanager
def reporting_to(attempt: Attempt, tool: FunctionTool) -> Iterator[None]:
    """The SDK's own retries would hide the first error of a `once` write, and send it again."""
    if attempt.is_once:
        private.suspend_openai_agents_mcp_retries(_is_in_once_write)
    outer = _running.set((attempt, tool))
    try:
        yield
    finally:
        _running.reset(outer)


def is_agent(tool: FunctionTool) -> bool:
    origin = get_function_tool_origin(tool)
    return origin is not None and origin.type == ToolOriginType.AGENT_AS_TOOL


def _is_in_once_write() -> bool:
    attempt, _ = _running.get((None, None))
    return attempt is not None and attempt.is_once


def _note(tool: FunctionTool, error: Exception) -> None:
    attempt, running = _running.get((None, None))
    if attempt and running is tool:
        are_arguments_wrong = isinstance(error, ModelBehaviorError) and str(error).startswith("Invalid JSON input")
        attempt.error, attempt.has_begun = error, not are_arguments_wrong or is_agent(tool)
