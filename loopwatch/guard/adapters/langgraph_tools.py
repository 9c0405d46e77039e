"""Gets around a LangChain tool's own code, inside whatever catches its exceptions or tries it again."""

import functools
from typing import Any

from langgraph.prebuilt.tool_node import ToolCallRequest

from loopwatch.guard.attempt import Attempt


def watched(request: ToolCallRequest, attempt: Attempt) -> ToolCallRequest:
    """The request for a write gets a copy of its tool, which parses and runs by the original's methods."""
    tool = request.tool
    if tool is None or not attempt.writes:
        return request

    @functools.wraps(tool._run)
    def run(*args: Any, **kwargs: Any) -> Any:
        with attempt.in_tool():
            return tool._run(*args, **kwargs)

    @functools.wraps(tool._arun)
    async def run_async(*args: Any, **kwargs: Any) -> Any:
        with attempt.in_tool():
            return await tool._arun(*args, **kwargs)

    def parse_input(*args: Any, **kwargs: Any) -> Any:
        try:
            return tool._parse_input(*args, **kwargs)
        except Exception:
            attempt.has_begun = False
            raise

    twin = tool.model_copy()
    vars(twin).update(_run=run, _arun=run_async, _parse_input=parse_input)
    return request.override(tool=twin)
