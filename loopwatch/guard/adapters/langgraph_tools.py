"""Wraps a LangChain tool's own code, inside whatever catches its exceptions or retries it."""

from langgraph.prebuilt.tool_node import ToolCallRequest

from loopwatch.guard.attempt import Attempt
from loopwatch.sdk import private


def watched(request: ToolCallRequest, attempt: Attempt) -> ToolCallRequest:
    """For a write, the request with a copy of its tool that reports to the attempt."""
    tool = request.tool
    if tool is None or not attempt.writes:
        return request

    def note_invalid_arguments() -> None:
        attempt.has_begun = False

    return request.override(tool=private.wrap_langchain_tool(tool, attempt.in_tool, note_invalid_arguments) or tool)
