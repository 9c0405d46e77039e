"""Alerts on AI agents that loop on a tool, run a call twice or burn money."""

from loopwatch.instrumenting import instrument
from loopwatch_collector.agent.processor import ToolCallProcessor

__all__ = ["ToolCallProcessor", "instrument"]
