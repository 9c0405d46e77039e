"""Gemini CLI's log events. The events of one prompt are a trace.

It also sends a span for each call. Each is a trace of its own and lacks cached and thinking tokens, so none is read.
"""

from loopwatch_collector.extract.dialects.dialect import Attributes, Dialect, Kind, ModelContent, Stack, ToolContent
from loopwatch_collector.extract.dialects.events import has_failed, made_id, span_of_event
from loopwatch_collector.extract.messages import Message, read_message
from loopwatch_collector.extract.token_counts import count, counts_in, spellings, usage_from
from loopwatch_collector.extract.values import dict_of, list_of, text_of
from loopwatch_collector.identity.jsontext import parsed
from loopwatch_collector.model.span import Span

SCOPE = "gemini_cli.events"
KINDS: dict[str, Kind] = {
    "gemini_cli.api_response": "model",
    "gemini_cli.api_error": "model",
    "gemini_cli.tool_call": "tool",
}
TOKENS = spellings(
    input="input_token_count",
    output="output_token_count",
    cache_read="cached_content_token_count",
    thoughts="thoughts_token_count",
    tool_input="tool_token_count",
)
LOG_PROMPTS = "Set GEMINI_TELEMETRY_LOG_PROMPTS=true. Without it, Gemini CLI sends no arguments."


def kind(attributes: Attributes) -> Kind | None:
    event = attributes.get("event.name")
    return KINDS.get(event) if isinstance(event, str) else None


def output(attributes: Attributes) -> list[Message] | None:
    """A utility call, such as one that picks a model, is no turn of the agent's, and may well repeat its answer."""
    chunks = parsed(attributes.get("response_text"))
    if text_of(attributes.get("role")).startswith("utility") or not isinstance(chunks, list | dict):
        return None
    candidates = (each for chunk in list_of(chunks) or [chunks] for each in list_of(dict_of(chunk).get("candidates")))
    parts = [part for each in candidates for part in list_of(dict_of(dict_of(each).get("content")).get("parts"))]
    return [read_message({"role": "model", "parts": parts})]


def model(attributes: Attributes, span: Span) -> ModelContent:
    name = text_of(attributes.get("model"))
    return ModelContent(
        name, "google", usage=usage_from(counts_in(attributes, TOKENS), name), output=output(attributes)
    )


def tool(attributes: Attributes) -> ToolContent:
    result = attributes.get("error")
    if result is None and attributes.get("content_length") is not None:
        # A size that changes shows progress, so that paging with one command is not taken for a loop.
        result = f"(Gemini CLI sent only the size: {count(attributes['content_length'])} characters)"
    name = text_of(attributes.get("function_name"))
    return ToolContent(name, "", attributes.get("function_args"), result, has_failed(attributes))


def span_of_log(log: Span) -> Span | None:
    get = log.attributes.get
    if not kind(log.attributes):
        return None
    # Calls that ran together are logged in one millisecond, with no id, and only their arguments tell them apart.
    # One byte of a checksum is too little to guess them from.
    call = [get(key) for key in ("function_name", "duration_ms", "content_length", "input_token_count")]
    call.append(made_id(2, get("function_args")))
    trace_id = made_id(32, get("session.id"), get("prompt_id"))
    return span_of_event(log, trace_id, call, SCOPE, log.attributes, text_of(get("error")))


DIALECT = Dialect(
    kind=kind,
    output=output,
    model=model,
    tool=tool,
    agent=lambda attributes: "gemini_cli",
    span_of_log=span_of_log,
    repeats_a_log=lambda attributes: attributes.get("gen_ai.agent.name") == "gemini-cli",
    stacks=(Stack("gemini-cli", r"^gemini_cli\.events$", {"arguments_unseen": LOG_PROMPTS}),),
)
