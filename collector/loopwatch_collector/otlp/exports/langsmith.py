"""LangSmith's runs, from its API, its SDKs or its command line."""

from collections.abc import Iterator

from loopwatch_collector.extract.replies import read_reply
from loopwatch_collector.extract.values import dict_of, first_of, list_of
from loopwatch_collector.model.span import STATUS_ERROR, Span
from loopwatch_collector.otlp.exports.reader import (
    KIND,
    Object,
    Reader,
    as_text,
    attributes_of,
    span_id,
    structure,
    tool_definitions,
    trace_id,
    unix_ns,
)

KINDS = {"llm": "LLM", "embedding": "EMBEDDING", "tool": "TOOL", "retriever": "RETRIEVER"}


class Runs(Reader):
    def knows(self, record: Object) -> bool:
        return "run_type" in record and "start_time" in record

    def read(self, record: Object) -> Iterator[Span]:
        yield _span(record)
        for child in list_of(structure(record.get("child_runs"))):
            yield from self.read(child)


def _span(run: Object) -> Span:
    extra, name = dict_of(structure(run.get("extra"))), as_text(run.get("name"))
    metadata = dict_of(extra.get("metadata") or structure(run.get("custom_metadata")))
    # LangSmith has no type for agents. OpenInference's instrumentor of LangChain goes by the name too.
    kind = KINDS.get(run["run_type"], "AGENT" if "agent" in name.lower() else "CHAIN")
    inputs, outputs = structure(run.get("inputs")), structure(run.get("outputs"))
    if not outputs:  # the SDK sends {} for what it hides, and then all calls would seem alike
        inputs, outputs = inputs or None, None
    elif dict_of(outputs).keys() == {"output"}:  # how the SDK wraps a value that is no dict
        outputs = outputs["output"]
    fields = {
        KIND: kind,
        "input.value": inputs,
        "output.value": outputs,
        "metadata": metadata or None,
        # The run's own `session_id` is its project.
        "session.id": first_of(metadata, "thread_id", "session_id", "conversation_id"),
        "user.id": metadata.get("user_id"),
    }
    if kind == "TOOL":
        fields |= {"tool.name": name, "tool.id": extra.get("tool_call_id")}
    elif kind in ("LLM", "EMBEDDING"):
        fields |= _model_fields(run, metadata, dict_of(extra.get("invocation_params")), outputs)
    own_id, parent = first_of(run, "id", "run_id"), run.get("parent_run_id")
    resource = {
        "service.name": run.get("session_name") or "langsmith",
        "service.version": metadata.get("revision_id"),
    }
    return Span(
        trace_id(run.get("trace_id") or (None if parent else own_id)),
        span_id(own_id or run["id"]),
        span_id(parent),
        name,
        unix_ns(run["start_time"]),
        unix_ns(run.get("end_time") or run["start_time"]),
        attributes_of(fields),
        attributes_of(resource),
        "langsmith",
        status=STATUS_ERROR if run.get("error") else 0,
        status_message=as_text(run.get("error")),
    )


def _model_fields(run: Object, metadata: Object, parameters: Object, outputs: object) -> Object:
    asked_for = metadata.get("ls_model_name") or first_of(parameters, "model", "model_name")
    counted = dict_of(structure(run.get("token_usage"))) or run
    usage = dict_of(dict_of(outputs).get("usage_metadata") or metadata.get("usage_metadata"))
    details = dict_of(usage.get("input_token_details") or structure(run.get("prompt_token_details")))
    return tool_definitions(list_of(parameters.get("tools"))) | {
        "llm.model_name": read_reply(outputs).model or asked_for,
        "llm.provider": metadata.get("ls_provider"),
        "llm.token_count.prompt": usage.get("input_tokens") or counted.get("prompt_tokens"),
        "llm.token_count.completion": usage.get("output_tokens") or counted.get("completion_tokens"),
        "llm.token_count.prompt_details.cache_read": details.get("cache_read"),
        "llm.token_count.prompt_details.cache_write": details.get("cache_creation"),
    }
