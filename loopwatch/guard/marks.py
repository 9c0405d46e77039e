"""The spans that show what the guard did. They hold no argument or result."""

import sys

from opentelemetry import trace

from loopwatch_collector.extract.dialects.common import ARGS_HASH, OBSERVED, PREVENTED, STOPPED

NOTICE = "loopwatch.guard.notice"
_tracer = trace.get_tracer("loopwatch.guard")


def _mark(name: str, attributes: dict[str, str]) -> None:
    # OpenInference's LangChain tracer never makes its spans current, and the mark would get a trace of its own.
    langchain = sys.modules.get("openinference.instrumentation.langchain")
    parent = langchain.get_current_span() if langchain else None
    _tracer.start_span(name, trace.set_span_in_context(parent) if parent else None, attributes=attributes).end()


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
    _mark(f"execute_tool {tool}", {key: value for key, value in attributes.items() if value})


def mark_notice(cause: str, enforced: bool) -> None:
    name = "guard told the model" if enforced else "guard would tell the model"
    _mark(name, {NOTICE if enforced else OBSERVED: cause})


def mark_stop(why: str, enforced: bool) -> None:
    name = "guard stopped the run" if enforced else "guard would stop the run"
    _mark(name, {STOPPED if enforced else OBSERVED: why})


def mark_model_call_skipped() -> None:
    """For a framework that has already opened the span of the model call that the guard then answers."""
    span = trace.get_current_span()
    if getattr(span, "attributes", {}).get("gen_ai.operation.name") == "chat":
        span.set_attribute(PREVENTED, "run_stopped")
