"""Claude Code, and the Claude Agent SDK, which runs it.

By default it sends only log events, with no trace ids. Each event of a call becomes a span, under the attribute names
that its own spans share with the events. When both come, they are two reports of one call, and merge by its id.
"""

from collections.abc import Iterable
from typing import Any

from loopwatch_collector.extract.dialects.dialect import Attributes, Dialect, Kind, ModelContent, Stack, ToolContent
from loopwatch_collector.extract.dialects.events import has_failed, made_id, start_of
from loopwatch_collector.extract.token_counts import count, counts_in, spellings, tier_of, usage_from
from loopwatch_collector.extract.values import dict_of, first_of, text_of
from loopwatch_collector.identity.hashing import encoded
from loopwatch_collector.identity.jsontext import parsed
from loopwatch_collector.model.span import STATUS_ERROR, Span

PREFIX = "claude_code."
EVENTS_SCOPE = "com.anthropic.claude_code.events"
SPAN_TYPES = {"api_request": "llm_request", "api_error": "llm_request", "tool_result": "tool", "tool_decision": "tool"}
DENIED = {"success": "false", "error": "Permission denied"}
KINDS: dict[str, tuple[Kind, tuple[str, ...]]] = {  # `span.type` is a common key, so one of these must be beside it
    "llm_request": ("model", ("model",)),
    "tool": ("tool", ("tool_name",)),
    "interaction": ("agent", ("user_prompt", "interaction.sequence")),
}
TOKENS = spellings(
    input="input_tokens",
    output="output_tokens",
    cache_read="cache_read_tokens",
    cache_write="cache_creation_tokens",
    cache_write_1h="cache_creation_1h_tokens",
    web_searches="web_search_requests",
)
OUTPUT_EVENT = "tool.output"
EVENT_LAG = 2 * 10**6  # an event is stamped up to about this long after the span of its call has ended
SEND_LOGS = "Set OTEL_LOGS_EXPORTER=otlp and OTEL_LOG_TOOL_DETAILS=1. Claude Code cuts long arguments even so."


def kind(attributes: Attributes) -> Kind | None:
    named = attributes.get("span.type")
    if not isinstance(named, str) or named not in KINDS:
        return None
    found, signs = KINDS[named]
    return found if any(sign in attributes for sign in signs) else None


def model(attributes: Attributes, span: Span) -> ModelContent:
    name, tier = text_of(attributes.get("model")), tier_of(attributes.get("speed"))
    usage = usage_from(counts_in(attributes, TOKENS), name, tier, cache_apart=True)
    response_id = text_of(attributes.get("request_id"))
    if not response_id:  # a gateway may give none, and the event must still find its span
        tokens = usage and (usage.input, usage.output, usage.cache_read)
        response_id = made_id(24, attributes.get("session.id"), tokens)
    return ModelContent(name.removesuffix("[1m]"), "anthropic", response_id, usage)


def tool(attributes: Attributes) -> ToolContent:
    name = text_of(attributes.get("tool_name"))
    if name == "mcp_tool":
        about = dict_of(parsed(attributes.get("tool_parameters")))
        if "mcp_tool_name" in about:
            name = f"mcp__{about.get('mcp_server_name')}__{about['mcp_tool_name']}"
    result, failed = attributes.get(OUTPUT_EVENT), has_failed(attributes)
    if failed:
        result = attributes.get("error", result)
    elif result is None and "tool_result_size_bytes" in attributes:
        # A size that changes shows progress, so that paging with one command is not taken for a loop.
        result = f"(Claude Code sent only the size: {count(attributes['tool_result_size_bytes'])} bytes)"
    return ToolContent(name, text_of(attributes.get("tool_use_id")), _arguments(name, attributes), result, failed)


def _arguments(name: str, attributes: Attributes) -> Any:
    """A span's `file_path` is only a part of the arguments: under it, all edits of one file would be equal."""
    given = text_of(attributes.get("tool_input"))
    is_cut = len(encoded(given)) < count(attributes.get("tool_input_size_bytes"))
    if name != "Bash":
        return given if given and not is_cut else None
    # The model describes a command anew each time, so only the command counts.
    command = first_of(attributes, "full_command") or dict_of(parsed(attributes.get("tool_parameters"))).get(
        "full_command", None if is_cut else dict_of(parsed(given)).get("command")
    )
    return {"command": command} if command else None


def with_events(attributes: Attributes, events: Iterable[tuple[str, Attributes]]) -> Attributes:
    for name, fields in events:
        if name == OUTPUT_EVENT:
            return attributes | {OUTPUT_EVENT: first_of(fields, "output", "content", "diff")}
    return attributes


def span_of_log(log: Span) -> Span | None:
    """Without trace ids, the events of one prompt are a trace. Ids are digests of ids and times, never of text."""
    named = log.name if log.name.startswith(PREFIX) else text_of(log.body)
    event, get = named.removeprefix(PREFIX), log.attributes.get
    if event == named or event not in SPAN_TYPES:
        return None
    is_denied = "reject" in (get("decision"), get("decision_type"))
    # A denied call may have no other event. Without its arguments, it would only be a blind spot that has no fix.
    if event == "tool_decision" and not (is_denied and _arguments(text_of(get("tool_name")), log.attributes)):
        return None
    session, span_type, call_id = get("session.id"), SPAN_TYPES[event], get("tool_use_id")
    trace_id = log.trace_id or made_id(32, session, get("prompt.id"))
    # A decision and a result on one denied call are one span.
    which = (call_id,) if is_denied and call_id else (event, log.end, get("event.sequence"), call_id)
    failed, end = event == "api_error", max(0, log.end - EVENT_LAG)
    return Span(
        trace_id,
        made_id(16, session, *which),
        # No root ever comes, since no event says that the work on a prompt has ended.
        log.parent_id or made_id(16, trace_id, get("agent_id")),
        PREFIX + span_type,
        start_of(log, end),
        end,
        (DENIED if is_denied else {}) | log.attributes | {"span.type": span_type},
        log.resource,
        EVENTS_SCOPE,
        status=STATUS_ERROR if failed else 0,
        status_message=text_of(get("error")) if failed else "",
    )


DIALECT = Dialect(
    kind=kind,
    output=lambda attributes: None,
    model=model,
    tool=tool,
    agent=lambda attributes: "claude_code",
    with_events=with_events,
    span_of_log=span_of_log,
    stacks=(Stack("claude-code", r"anthropic\.claude_code", {"arguments_unseen": SEND_LOGS}),),
)
